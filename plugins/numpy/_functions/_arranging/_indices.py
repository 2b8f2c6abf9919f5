"""NumPy's functions that make indices, and that convert between flat ones and coordinates."""

import functools
from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import Value, product
from treadle.plugins.numpy._functions._operands import (
    Converters,
    array_of,
    checked,
    counts,
    is_float,
    listed,
    need_equal,
    need_option,
    need_rank,
)
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._sizes import from_index


def _integers(trace: Trace, given: Any) -> Any:
    if is_float(numbers := array_of(trace, given)):
        raise InputError(f"an index must be an integer, not {numbers.dtype}")
    return array_of(trace, numbers, np.int64)


def _unravel_index(trace: Trace, indices: Any, shape: Any, order: str = "C") -> tuple[Value, ...]:
    need_option("order", order, "C", "F")
    fastest_first = slice(None, None, -1 if order == "C" else 1)
    extents, rest = counts(shape, "an extent"), _integers(trace, indices)
    is_inside = (rest >= 0) & (rest < from_index(trace, product(extents)))
    rest, coordinates = checked(rest, is_inside, "an index to unravel is out of range"), []
    for extent in extents[fastest_first]:
        rest, coordinate = np.divmod(rest, from_index(trace, extent))
        coordinates.append(trace.value(coordinate))
    return tuple(coordinates[fastest_first])


def _ravel_multi_index(
    trace: Trace, multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C"
) -> Value:
    need_option("order", order, "C", "F")
    extents, coordinates = counts(dims, "an extent"), list(multi_index)
    modes = [mode] * len(extents) if isinstance(mode, str) else listed(mode)
    if not len(coordinates) == len(modes) == len(extents):
        raise InputError(f"{len(extents)} axes need as many coordinates, and as many modes")
    offset = array_of(trace, 0)
    axes = list(zip(coordinates, extents, modes, strict=True))
    for given, extent, own_mode in axes if order == "C" else axes[::-1]:
        need_option("mode", own_mode, "raise", "wrap", "clip")
        place, length = _integers(trace, given), from_index(trace, extent)
        if own_mode != "raise":
            place = place % length if own_mode == "wrap" else np.clip(place, 0, length - 1)
        is_inside = (place >= 0) & (place < length)
        offset = offset * length + checked(place, is_inside, "a coordinate is out of range")
    return trace.value(offset)


def _open_mesh(trace: Trace, *args: Any) -> tuple[Any, ...]:
    vectors = []
    for given in args:
        vector = array_of(trace, need_rank(trace.value(given), "ix_", 1, 1))
        if trace.value(vector).type.size == 0 and not isinstance(given, np.ndarray):
            vector = vector.astype(np.intp)
        vectors.append(np.flatnonzero(vector) if vector.dtype == np.bool_ else vector)
    return tuple(np.meshgrid(*vectors, sparse=True, indexing="ij"))


def _diagonal_indices(trace: Trace, arr: Any) -> tuple[Value, ...]:
    first, *others = need_rank(trace.value(arr), "diag_indices_from", 2).shape
    for extent in others:
        need_equal(first, extent, "diag_indices_from takes axes that have one length")
    return (ops.arange(first),) * (1 + len(others))


def triangle_indices(upper: bool, trace: Trace, n: Any, k: Any = 0, m: Any = None) -> Any:
    shape = counts((n, n if m is None else m), "an extent")
    if all(type(number) is int for number in (*shape, k)):
        places = (np.triu_indices if upper else np.tril_indices)(n, k, m)
        return tuple(array_of(trace, each) for each in places)
    numbers = array_of(trace, ops.diagonal_numbers(shape))
    return np.nonzero(numbers >= k if upper else numbers <= k)


def _triangle_indices_from(upper: bool, trace: Trace, arr: Any, k: Any = 0) -> Any:
    shape = need_rank(trace.value(arr), "the indices of a triangle", 2, 2).shape
    rows, columns = (from_index(trace, extent) for extent in shape)
    return triangle_indices(upper, trace, rows, k, columns)


CONVERTERS: Converters = {
    "unravel_index": _unravel_index,
    "ravel_multi_index": _ravel_multi_index,
    "ix_": _open_mesh,
    "diag_indices_from": _diagonal_indices,
    "tril_indices_from": functools.partial(_triangle_indices_from, False),
    "triu_indices_from": functools.partial(_triangle_indices_from, True),
}
