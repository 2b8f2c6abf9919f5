"""`np.unique`, and NumPy's functions on sets."""

from typing import Any, NamedTuple

import numpy as np

from treadle import ops
from treadle.plugins.numpy._functions._operands import Converters, array_of, whole
from treadle.plugins.numpy._tracer._base import Trace


def _unique(
    trace: Trace,
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,  # without it any order will do
) -> Any:
    value = trace.value(ar)
    if axis is None or len(value.shape) == 1:
        found = ops.unique(value, axis and whole(axis), equal_nan=equal_nan)
        inverse = ops.reshape(found.inverse, value.shape)
    else:  # slices with a NaN are never equal
        found = ops.unique(value, whole(axis), equal_nan=False)
        inverse = found.inverse
    options = (
        (found.indices, return_index),
        (inverse, return_inverse),
        (found.counts, return_counts),
    )
    extras = [extra for extra, is_wanted in options if is_wanted]
    return (found.values, *extras) if extras else found.values


def _unique_with_names(function: Any) -> Any:
    """`np.unique_all` and the like, which give named tuples."""
    kind: type[NamedTuple] = type(function(np.zeros(0)))

    def convert(trace: Trace, x: Any, /) -> Any:
        wanted = (name in kind._fields for name in ("indices", "inverse_indices", "counts"))
        return kind._make(_unique(trace, x, *wanted, equal_nan=False))

    return convert


def _distinct(trace: Trace, ar: Any, assume_unique: bool) -> Any:
    return np.ravel(array_of(trace, ar if assume_unique else _unique(trace, ar)))


def _intersect(
    trace: Trace, ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    first, second = (_distinct(trace, ar, assume_unique) for ar in (ar1, ar2))
    both = np.concatenate([first, second])
    ordered = np.sort(both)
    is_twice = ordered[1:] == ordered[:-1]
    if not return_indices:
        return ordered[:-1][is_twice]
    order = np.argsort(both, stable=True)
    places = [order[:-1][is_twice], order[1:][is_twice] - first.size]
    if not assume_unique:
        firsts = (array_of(trace, _unique(trace, ar, True)[1]) for ar in (ar1, ar2))
        places = [first[place] for first, place in zip(firsts, places, strict=True)]
    return ordered[:-1][is_twice], *places


def _union(trace: Trace, ar1: Any, ar2: Any) -> Any:
    return _unique(trace, np.concatenate([array_of(trace, ar) for ar in (ar1, ar2)], axis=None))


def _difference(trace: Trace, ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    first = _distinct(trace, ar1, assume_unique)
    return first[np.isin(first, ar2, invert=True)]


def _exclusive(trace: Trace, ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    both = np.sort(np.concatenate([_distinct(trace, ar, assume_unique) for ar in (ar1, ar2)]))
    places, value = array_of(trace, ops.arange(trace.value(both).shape[0])), trace.value(both)
    before, after = (array_of(trace, ops.pad(value, [widths])) for widths in ((1, -1), (-1, 1)))
    is_first, is_last = places == 0, places == both.size - 1
    return both[((both != before) | is_first) & ((both != after) | is_last)]


CONVERTERS: Converters = {
    "unique": _unique,
    "unique_values": lambda trace, x, /: _unique(trace, x, equal_nan=False),
    "unique_all": _unique_with_names(np.unique_all),
    "unique_counts": _unique_with_names(np.unique_counts),
    "unique_inverse": _unique_with_names(np.unique_inverse),
    "intersect1d": _intersect,
    "union1d": _union,
    "setdiff1d": _difference,
    "setxor1d": _exclusive,
}
