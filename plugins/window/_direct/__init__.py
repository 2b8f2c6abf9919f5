"""Convolutions and their gradients on a CPU, by register tiles that slide over a staged box."""
