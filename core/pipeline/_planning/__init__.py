"""From a graph to kernels and the plan that launches them."""
