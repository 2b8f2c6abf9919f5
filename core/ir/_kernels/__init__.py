"""Kernel IR: the loops, loads and stores that one launch runs."""
