"""Arithmetic on complex numbers, written out in real ops."""
