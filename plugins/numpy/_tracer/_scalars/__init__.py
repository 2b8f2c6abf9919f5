"""The Python numbers that the program holds and computes with, and those of mixed types."""
