"""The programs of `scientific` for Numba and for JAX. Importing this imports neither."""

# No loop of these has independent trips, and no array is large enough to share among threads.
ONLY_SERIAL = frozenset(
    """
    adaptive_filter back_substitute biquad_cascade checksum deposit_charge driven_pendulum
    edit_distance first_drawdown ising kalman lennard_jones over_relaxation radix_two
    spanning_tree sparse_forward_solve time_warp
    """.split()
)
