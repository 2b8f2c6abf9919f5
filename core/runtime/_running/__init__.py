"""Run a compiled program on its device."""
