"""What the body of a loop or a branch changes, and how the graph carries that."""
