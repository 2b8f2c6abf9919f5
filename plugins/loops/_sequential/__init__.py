"""Turn a loop or a branch whose trips are small into one kernel.

`_regions` walks the graphs and decides where each value lives, `_loops` writes their loops, and
`_nests` the loops of one op. `_code` holds the statements so far, and `_limits` says what is too
large for one thread. `_kernels` puts it all together: if the trips are independent, `_spreading`
gives them to threads, and `_lanes` to the lanes of vectors.
"""
