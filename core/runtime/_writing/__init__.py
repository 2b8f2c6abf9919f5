"""Write results to the arrays of the caller, so that a call that fails changes none of them."""
