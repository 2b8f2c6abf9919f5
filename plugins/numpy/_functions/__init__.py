"""A converter for each NumPy function."""
