"""Select elements by a mask, or the distinct ones. The data decides how many there are."""

from typing import NamedTuple

from treadle._errors import InputError
from treadle.ir import DType, Gather, Index, Op, Value, expect_equal, product
from treadle.ops._arithmetic import bitwise_or, equal, isnan, subtract, where
from treadle.ops._control import loop
from treadle.ops._elementwise import arange, cast, constant, elementwise, size_value
from treadle.ops._indexing import pad, put_along_axis, put_points
from treadle.ops._radix_sort import radix_order, sort_keys
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce, scan
from treadle.ops._sizes import run_time_size
from treadle.ops._views import (
    broadcast_to,
    describe_shape,
    expand_dims,
    normalise_axis,
    reshape,
    swap_axes,
    take_one,
    view,
)

_MISFIT = "a mask does not have the shape of the axes that it selects from"


def _offsets(mask: Value) -> Value:
    """The row-major offsets of the elements that are not zero."""
    length = mask.type.size
    mask = reshape(cast(mask, DType.BOOL), [length])
    ones = cast(mask, DType.INT64)
    count = run_time_size(reduce(Fold(Op.ADD), ones, [0]), at_most=length)
    # The other elements all go to one spare place at the end.
    places = where(mask, subtract(scan(Fold(Op.ADD), ones, 0), 1), size_value(count))
    room = broadcast_to(constant(0, DType.INT64), [count + 1])
    return view(put_points(room, [places], arange(length)), [count], lambda axes: axes)


def nonzero(source: Value) -> tuple[Value, ...]:
    """`numpy.nonzero`: for each axis, the int64 coordinates of the elements that are not zero.

    Their length is a run-time size, which equal masks share. The work is linear.
    """
    if not source.shape:
        raise InputError("nonzero takes an array of rank 1 or more")
    offsets, coordinates = _offsets(source), []
    for extent in reversed(source.shape[1:]):
        coordinates.append(elementwise(Op.FLOOR_MOD, offsets, size_value(extent)))
        offsets = elementwise(Op.FLOOR_DIV, offsets, size_value(extent))
    return offsets, *reversed(coordinates)


def _masked_axes_merged(source: Value, mask: Value, axis: int) -> Value:
    end = axis + len(mask.shape)
    if end > len(source.shape) or not all(
        expect_equal(extent, own, _MISFIT)
        for extent, own in zip(source.shape[axis:end], mask.shape, strict=True)
    ):
        raise InputError(
            f"a mask of {describe_shape(mask.shape)} does not fit"
            f" {describe_shape(source.shape)} from axis {axis} on"
        )
    shape = source.shape
    return reshape(source, (*shape[:axis], product(shape[axis:end]), *shape[end:]))


def _first_axis(source: Value, mask: Value, axis: int) -> int:
    return normalise_axis(axis, len(source.shape) + (0 if mask.shape else 1))


def compress(source: Value, mask: Value, axis: int = 0) -> Value:
    """`source[mask]`, where the mask covers the axes from `axis` on. They become one axis."""
    axis = _first_axis(source, mask, axis)
    return Gather(_masked_axes_merged(source, mask, axis), _offsets(mask), axis).output()


def put_compressed(base: Value, mask: Value, updates: Value, axis: int = 0) -> Value:
    """A copy of `base` after `base[mask] = updates`. It is the inverse of `compress`.

    The updates broadcast. If all selected places get the same ones, no run-time size is needed.
    """
    if updates.dtype is not base.dtype:
        raise InputError(f"cannot put {updates.dtype} into an array of {base.dtype}")
    axis = _first_axis(base, mask, axis)
    merged = _masked_axes_merged(base, mask, axis)
    before, length, after = merged.shape[:axis], merged.shape[axis], merged.shape[axis + 1 :]
    if len(updates.shape) <= len(after) or updates.shape[-1 - len(after)] == 1:
        chosen = expand_dims(reshape(cast(mask, DType.BOOL), [length]), range(1, len(after) + 1))
        return reshape(where(chosen, broadcast_to(updates, merged.shape), merged), base.shape)
    offsets = _offsets(mask)
    updates = broadcast_to(updates, (*before, *offsets.shape, *after))
    result = put_points(swap_axes(merged, 0, axis), [offsets], swap_axes(updates, 0, axis))
    return reshape(swap_axes(result, 0, axis), base.shape)


class Unique(NamedTuple):
    """What `unique` finds. All but `values` are int64 vectors."""

    values: Value
    indices: Value
    """Where each value occurs first."""
    inverse: Value
    """For each element of the source, the place of its value."""
    counts: Value


def unique(
    source: Value, axis: int | None = None, *, by_value: bool = True, equal_nan: bool = True
) -> Unique:
    """`numpy.unique`: the distinct elements, or the distinct slices along an axis, in linear work.

    They are sorted, or without `by_value` in the order in which they first occur.
    """
    if axis is None:
        source, axis = reshape(source, [source.type.size]), 0
    axis = normalise_axis(axis, len(source.shape))
    length, others = source.shape[axis], source.shape[:axis] + source.shape[axis + 1 :]
    moved = view(source, (length, *others), lambda at: (*at[1 : axis + 1], at[0], *at[axis + 1 :]))
    rows = reshape(moved, [length, product(others)])
    order = _lexical_order(rows)
    in_order = Gather(rows, order, 0).output()
    keys = sort_keys(in_order)
    differs = elementwise(Op.NE, keys, pad(keys, [(1, -1), (0, 0)]))
    if not equal_nan:
        differs = bitwise_or(differs, isnan(in_order))
    is_first = bitwise_or(reduce(Fold(Op.OR), differs, [1]), equal(arange(length), 0))

    starts = _offsets(is_first)
    counts = subtract(pad(starts, [(-1, 1)], fill=size_value(length)), starts)
    indices = Gather(order, starts, 0).output()  # the sort is stable
    runs = subtract(scan(Fold(Op.ADD), cast(is_first, DType.INT64), 0), 1)
    inverse = put_points(order, [order], runs)
    if not by_value:
        by_occurrence = radix_order(sort_keys(indices))
        indices, counts = (Gather(part, by_occurrence, 0).output() for part in (indices, counts))
        places = put_along_axis(by_occurrence, by_occurrence, arange(starts.shape[0]), 0)
        inverse = Gather(places, inverse, 0).output()
    return Unique(Gather(source, indices, axis).output(), indices, inverse, counts)


def _lexical_order(rows: Value) -> Value:
    """A stable argsort of the rows of a matrix: by the last column first, and the first last."""
    length, width = rows.shape
    if width == 1:
        return radix_order(sort_keys(take_one(rows, 1, 0)))

    def by_column(trip: Index, order: Value) -> list[Value]:
        column = view(rows, [length], lambda at: (at[0], width - 1 - trip))
        moves = radix_order(sort_keys(Gather(column, order, 0).output()))
        return [Gather(order, moves, 0).output()]

    return loop(by_column, [arange(length)], trips=width)[0]
