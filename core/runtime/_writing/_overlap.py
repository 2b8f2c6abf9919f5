"""Whether arrays share memory, and whether an array can be written."""

import functools
import itertools
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from treadle._errors import InputError
from treadle.ir import Array
from treadle.runtime._memory._arrays import BorrowedArray

_FEW = 8  # finding the addresses of an array costs as much as comparing it with so many
_WORK = 1_000_000  # the exact problem is NP-complete; slices of one array take a few steps


def _phantom(array: BorrowedArray, origin: int) -> Array:
    """An array with the same addresses, counted from near `origin`. It must never be read."""
    interface = {
        "data": (array.address + array.offset - origin + (1 << 48), True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"V{array.dtype.itemsize}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def overlap(a: object, b: object) -> bool:
    """Whether two of `AdaptedArrays.arrays` share an element, or cannot be proved apart."""
    if isinstance(a, BorrowedArray) and isinstance(b, BorrowedArray):
        if not (a.size and b.size) or abs(a.address - b.address) >> 47:
            return False
        return overlap(_phantom(a, a.address), _phantom(b, a.address))
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return False
    try:
        return np.shares_memory(a, b, max_work=_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlapping(arrays: Sequence[object], targets: Collection[int]) -> tuple[int, int] | None:
    """The position of a target and of another array that overlaps it, if there are such."""
    pairs: Iterable[tuple[int, int]]
    if len(targets) > _FEW and all(type(array) is np.ndarray for array in arrays):
        pairs = (pair for pair in _neighbours(arrays) if pair[0] in targets)
    else:
        pairs = itertools.product(targets, range(len(arrays)))
    return next(((j, k) for j, k in pairs if j != k and overlap(arrays[j], arrays[k])), None)


def _neighbours(arrays: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The pairs of NumPy arrays whose ranges of addresses meet, each in both orders."""
    unfinished: list[tuple[int, int]] = []
    for start, end, position in sorted((*byte_bounds(x), k) for k, x in enumerate(arrays)):
        unfinished = [(stop, k) for stop, k in unfinished if stop > start]
        for _, other in unfinished:
            yield from ((position, other), (other, position))
        unfinished.append((end, position))


def require_writable(array: object, problem: str) -> None:
    """Refuse an array that cannot take new contents. The error's text starts with `problem`."""
    if isinstance(array, np.ndarray):
        flags = array.flags
        is_writable, is_plain = flags.writeable, flags.c_contiguous
    elif isinstance(array, BorrowedArray):
        is_writable, is_plain = array.writeable, array._is_plain
    else:
        raise InputError(f"{problem} is read-only; pass a copy")
    if not is_writable:
        raise InputError(f"{problem} is read-only; pass a copy")
    if not is_plain and overlaps_itself(array):
        raise InputError(f"{problem} has elements that share memory; pass a copy")


def overlaps_itself(array: Array | BorrowedArray) -> bool:
    """Whether two elements of the array share memory, as those of a broadcast do."""
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    reach = array.dtype.itemsize
    for stride, extent in axes if array.size else ():
        if stride < reach:  # axes that interleave, which only `as_strided` makes, may be apart
            steps = [np.arange(n) * s for s, n in axes]
            return not stride or bool(
                np.diff(np.sort(functools.reduce(np.add.outer, steps), None)).min()
                < array.dtype.itemsize
            )
        reach += stride * (extent - 1)
    return False
