"""NumPy's functions that reverse, reorder and pick from the axes of one array."""

import functools
from typing import Any

from treadle import InputError, ops
from treadle.ir import (
    Gather,
    Value,
    expect_at_most,
    is_less,
    is_run_time,
    maximum,
    minimum,
    product,
)
from treadle.plugins.numpy._functions._elementwise._pointwise import bounded
from treadle.plugins.numpy._functions._operands import (
    Converters,
    along,
    chosen_axes,
    counts,
    extent,
    need_option,
    need_rank,
    one_axis,
    whole,
    whole_numbers,
    with_rank,
    without_point,
)
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._sizes import from_index


def _flip(trace: Trace, m: Any, axis: Any = None) -> Value:
    value = trace.value(m)
    return ops.flip(value, chosen_axes(value, axis))


def _rot90(trace: Trace, m: Any, k: int = 1, axes: Any = (0, 1)) -> Value:
    value = trace.value(m)
    if len(plane := chosen_axes(value, axes)) != 2:
        raise InputError("a rotation takes two axes")
    for _ in range(whole(without_point(k), "k") % 4):
        value = ops.swap_axes(ops.flip(value, plane[1:]), *plane)
    return value


def _moveaxis(trace: Trace, a: Any, source: Any, destination: Any) -> Value:
    value = trace.value(a)
    old, new = (chosen_axes(value, whole_numbers(axes)) for axes in (source, destination))
    if len(old) != len(new):
        raise InputError(f"{len(old)} axes cannot move to {len(new)} places")
    rest = (axis for axis in range(len(value.shape)) if axis not in old)
    order = [old[new.index(k)] if k in new else next(rest) for k in range(len(value.shape))]
    return ops.transpose(value, order)


def _rollaxis(trace: Trace, a: Any, axis: int, start: int = 0) -> Value:
    rank, k = len(trace.value(a).shape), one_axis(trace.value(a), axis)
    if not -rank <= (place := whole(start, "start")) <= rank:
        raise InputError(f"start {place} is out of range for an array of rank {rank}")
    place += rank if place < 0 else 0
    return _moveaxis(trace, a, k, place - 1 if k < place else place)


def _diagonal(trace: Trace, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    value, above = _moveaxis(trace, a, (axis1, axis2), (-2, -1)), extent(offset, "the offset")
    value = ops.slice_axis(value, -1, maximum(above, 0), None)
    value = ops.slice_axis(value, -2, maximum(-above, 0), None)
    *rest, rows, columns = value.shape
    if is_run_time(rows - columns):
        length = minimum(rows, columns)
    else:
        length = rows if is_less(rows, columns) else columns
    return ops.view(value, [*rest, length], lambda out: (*out, out[-1]))


def _windows(
    trace: Trace, x: Any, window_shape: Any, axis: Any = None, *, writeable: bool = False
) -> Value:
    need_option("writeable", writeable, False)
    value, sizes = trace.value(x), counts(window_shape, "a window")
    rank = len(value.shape)
    axes = range(rank) if axis is None else [one_axis(value, k) for k in whole_numbers(axis)]
    if len(axes) != len(sizes):
        raise InputError(f"a window of {len(sizes)} axes cannot slide along {len(axes)}")
    places = list(value.shape)
    for k, size in zip(axes, sizes, strict=True):
        if not expect_at_most(size, places[k], "a window exceeds the array"):
            raise InputError(
                f"a window of {ops.describe_shape(sizes)} exceeds {ops.describe_shape(value.shape)}"
            )
        places[k] -= size - 1
    return ops.view(
        value,
        places + sizes,
        lambda out: [
            out[k] + sum(out[rank + n] for n, own in enumerate(axes) if own == k)
            for k in range(rank)
        ],
    )


def _take(trace: Trace, a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    table, k = along(with_rank(trace.value(a), 1), axis)
    if mode == "raise" and (given := trace.value(indices)).dtype.kind == "u":
        return Gather(table, given, k).output()  # as int64, the greatest would count from the end
    places = bounded(trace, indices, from_index(trace, table.shape[k]), mode)
    return Gather(table, places, k).output()


def _take_along_axis(trace: Trace, arr: Any, indices: Any, axis: Any = -1) -> Value:
    (table, k), places = along(trace.value(arr), axis), trace.value(indices)
    if len(table.shape) != len(places.shape):
        raise InputError(
            f"indices {ops.describe_shape(places.shape)} do not fit"
            f" {ops.describe_shape(table.shape)}"
        )
    rest = ops.broadcast_shapes(*((*v.shape[:k], 1, *v.shape[k + 1 :]) for v in (table, places)))
    table, places = (
        ops.broadcast_to(v, (*rest[:k], v.shape[k], *rest[k + 1 :])) for v in (table, places)
    )
    return ops.take_along_axis(table, places, k)


def _size(trace: Trace, a: Any, axis: Any = None) -> Any:
    value = trace.value(a)
    return from_index(trace, product(value.shape[k] for k in chosen_axes(value, axis)))


def _flip_one(axis: int, trace: Trace, m: Any) -> Value:
    return ops.flip(need_rank(trace.value(m), "this flip", axis + 1), [axis])


CONVERTERS: Converters = {
    "flip": _flip,
    "flipud": functools.partial(_flip_one, 0),
    "fliplr": functools.partial(_flip_one, 1),
    "rot90": _rot90,
    "moveaxis": _moveaxis,
    "rollaxis": _rollaxis,
    **dict.fromkeys(
        ("matrix_transpose", "linalg.matrix_transpose"),
        lambda trace, x, /: _moveaxis(trace, x, -1, -2),
    ),
    "diagonal": _diagonal,
    "linalg.diagonal": lambda trace, x, /, *, offset=0: _diagonal(trace, x, offset, -2, -1),
    "lib.stride_tricks.sliding_window_view": _windows,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "size": _size,
}
