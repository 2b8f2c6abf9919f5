"""A matrix times one or a few vectors on a CPU, from either side, and dot products."""
