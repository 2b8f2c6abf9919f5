"""`np.apply_along_axis`, as a `for` loop over the slices."""

from typing import Any

import numpy as np

from treadle import ops
from treadle.ir import product
from treadle.plugins.numpy._control._statements import Flow, iterator
from treadle.plugins.numpy._functions._operands import array_of, need_at_most, one_axis
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._sizes import from_index


def apply_along_axis(
    trace: Trace, func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any
) -> Any:
    """As in NumPy, the result for the first slice decides the dtype and the shape."""
    k = one_axis(trace.value(arr), axis)
    slices: Any = np.moveaxis(arr, k, -1)
    others = trace.value(slices).shape[:-1]
    need_at_most(1, count := product(others), "apply_along_axis needs at least one slice")

    def place_of(number: Any) -> tuple[Any, ...]:
        coordinates = []
        for extent in reversed(others[1:]):
            coordinates.append(number % from_index(trace, extent))
            number = number // from_index(trace, extent)
        return (number, *reversed(coordinates)) if others else ()

    first = trace.value(func1d(slices[place_of(0)], *args, **kwargs))
    results = array_of(trace, ops.broadcast_to(first, (*others, *first.shape)))

    def trip(number: Any) -> None:
        results[place_of(number)] = func1d(slices[place_of(number)], *args, **kwargs)

    Flow(frozenset()).each(iterator(range, 1, from_index(trace, count)), trip, frozenset())
    rank = len(first.shape)
    return np.moveaxis(results, tuple(range(-rank, 0)), tuple(range(k, k + rank)))
