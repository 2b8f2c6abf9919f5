"""Converters for ufuncs, and for the other functions that work element by element."""
