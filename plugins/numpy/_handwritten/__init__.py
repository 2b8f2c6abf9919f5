"""Ops, reducers, kernels and intrinsics that users write in IR and call from NumPy code."""
