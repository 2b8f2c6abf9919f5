"""Special functions, as formulas of elementwise ops."""
