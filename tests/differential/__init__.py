"""Random NumPy programs, and what NumPy says that they must give. `__main__` is the long mode."""
