"""Reducers, and the reductions and scans that are built from them."""
