"""Integer expressions for extents, addresses and masks."""
