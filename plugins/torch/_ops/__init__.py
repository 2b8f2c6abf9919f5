"""A converter for each ATen op. Nothing here imports torch."""
