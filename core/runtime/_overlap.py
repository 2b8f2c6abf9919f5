"""Whether strided arrays share memory."""

import functools

import numpy as np

from treadle.ir import Array

_WORK = 1_000_000  # the exact problem is NP-complete; slices of one array take a few steps


def overlap(a: Array, b: Array) -> bool:
    """True also if they cannot be proved apart."""
    try:
        return np.shares_memory(a, b, max_work=_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(array: Array) -> bool:
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    reach = array.itemsize
    for stride, extent in axes if array.size else ():
        if stride < reach:  # axes that interleave, which only `as_strided` makes, may be apart
            steps = [np.arange(n) * s for s, n in axes]
            return not stride or bool(
                np.diff(np.sort(functools.reduce(np.add.outer, steps), None)).min() < array.itemsize
            )
        reach += stride * (extent - 1)
    return False
