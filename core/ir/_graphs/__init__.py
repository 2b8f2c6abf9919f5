"""Graph IR: nodes that compute whole arrays."""
