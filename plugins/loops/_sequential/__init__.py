"""Turn a loop or a branch whose trips are small into one kernel of one thread.

`_regions` walks the graphs and decides where each value lives, `_nests` writes the loops of one op,
`_code` holds the statements so far, and `_limits` says what is too large for one thread.
"""
