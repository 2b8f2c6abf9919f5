"""Ops that pick, order and count elements by their values."""
