"""Take away the slack of a plan with control flow, which would hide an access out of bounds."""

from unittest import mock

from treadle.runtime import Arena


def exact_allocations():
    """In this context each `Allocate` step gets a new block of just its size."""
    real = Arena.allocate

    def allocate(arena, slot, nbytes):
        real(arena, slot, nbytes)
        arena.capacities[slot] = -1

    return mock.patch.object(Arena, "allocate", allocate)
