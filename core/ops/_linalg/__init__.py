"""Linear algebra: generated code for small matrices, and LAPACK for all others."""
