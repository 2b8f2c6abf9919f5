"""The text form of graph IR and kernel IR."""
