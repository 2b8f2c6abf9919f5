"""Ops over the neighbourhoods of pixels: windows, convolutions, pooling and resizing."""
