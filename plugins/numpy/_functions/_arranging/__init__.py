"""Converters for the functions that move, join and index elements, and compute nothing."""
