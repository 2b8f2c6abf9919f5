"""Sort, or find the greatest or least elements in order, with a fixed set of comparisons."""

import math

import numpy as np

from treadle._errors import InputError
from treadle.ir import DType, Op, Value, ceil_div, specialise
from treadle.ops._elementwise import arange, cast, constant, elementwise
from treadle.ops._indexing import pad, put_along_axis, take_along_axis
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import (
    broadcast_to,
    expand_dims,
    flip,
    normalise_axis,
    reshape,
    slice_axis,
    transpose,
)

_SHRINK = 4  # a round keeps at most one element in this many
_LEAST_BLOCK = 64


def top_k(
    source: Value, count: int, axis: int = -1, *, largest: bool = True
) -> tuple[Value, Value]:
    """The `count` best elements along an axis and their positions, the best first.

    Of equal elements the earlier comes first, and NaN is greater than any number. Blocks of the
    axis are ranked and their winners meet in the next round, which takes `O(length * count)`.
    """
    rank = len(source.shape)
    axis = normalise_axis(axis, rank)
    length = specialise(source.shape[axis])
    if not 0 <= count <= length:
        raise InputError(f"cannot take {count} elements from an axis of length {length}")
    order = [*range(axis), *range(axis + 1, rank), axis]
    values = transpose(source, order)
    rows = values.shape[:-1]
    places = broadcast_to(arange(length), values.shape)
    blocks = 0
    while count and blocks != 1:
        size = min(length, max(_LEAST_BLOCK, _SHRINK * count))
        blocks = specialise(ceil_div(length, size))
        # The padding comes last, so it loses its ties.
        widths = [(0, 0)] * (rank - 1) + [(0, blocks * size - length)]
        padded = pad(values, widths, fill=_worst(source.dtype, largest)), pad(places, widths)
        split = [reshape(part, (*rows, blocks, size)) for part in padded]
        winners = slice_axis(_sorting_order(split[0], largest), -1, 0, count)
        length = blocks * count
        values, places = (reshape(take_along_axis(p, winners, -1), (*rows, length)) for p in split)
    back = [order.index(k) for k in range(rank)]
    values, places = (transpose(slice_axis(part, -1, 0, count), back) for part in (values, places))
    return values, places


def _worst(dtype: DType, largest: bool) -> Value:
    if dtype.kind == "f":
        return constant(-math.inf if largest else math.nan, dtype)
    limits = np.iinfo(dtype.numpy)
    return constant(limits.min if largest else limits.max, dtype)


def sort(source: Value, axis: int = -1) -> tuple[Value, Value]:
    """A stable sort along an axis, with NaN last: the elements, and where they were.

    A long axis goes through a bitonic network, which takes `O(length * log(length)**2)`.
    """
    rank = len(source.shape)
    axis = normalise_axis(axis, rank)
    length = specialise(source.shape[axis])
    if source.dtype is DType.BOOL:
        values, places = sort(cast(source, DType.UINT8), axis)
        return cast(values, DType.BOOL), places
    if length <= _LEAST_BLOCK:
        return top_k(source, length, axis, largest=False)
    order, levels = [*range(axis), *range(axis + 1, rank), axis], (length - 1).bit_length()
    widths = [(0, 0)] * (rank - 1) + [(0, 2**levels - length)]
    values = pad(transpose(source, order), widths, fill=_worst(source.dtype, largest=False))
    places = broadcast_to(arange(2**levels), values.shape)
    for level in range(levels):
        for step in reversed(range(level + 1)):
            values, places = _exchange(values, places, 2**step, mirrors=step == level)
    back = [order.index(k) for k in range(rank)]
    values, places = (transpose(slice_axis(part, -1, 0, length), back) for part in (values, places))
    return values, places


def _exchange(values: Value, places: Value, half: int, *, mirrors: bool) -> tuple[Value, Value]:
    """In each block of the last axis, order each element and its partner in the other half."""
    shape = values.shape
    blocks = (*shape[:-1], shape[-1] // (2 * half), 2, half)
    own, here = (reshape(part, blocks) for part in (values, places))
    other, there = (flip(part, [-2, -1] if mirrors else [-2]) for part in (own, here))
    before = _comes_first(other, own, elementwise(Op.LT, there, here))
    swaps = elementwise(Op.EQ, before, expand_dims(elementwise(Op.EQ, arange(2), 0), [1]))
    values, places = (elementwise(Op.SELECT, swaps, *p) for p in ((other, own), (there, here)))
    return reshape(values, shape), reshape(places, shape)


def _comes_first(a: Value, b: Value, wins_ties: Value) -> Value:
    """Whether `a` sorts before `b`."""

    def precedes(low: Value, high: Value) -> Value:
        below = elementwise(Op.LT, low, high)
        if low.dtype.kind != "f":
            return below
        nan = elementwise(Op.AND, elementwise(Op.EQ, low, low), elementwise(Op.NE, high, high))
        return elementwise(Op.OR, below, nan)

    return elementwise(Op.SELECT, wins_ties, elementwise(Op.NOT, precedes(b, a)), precedes(a, b))


def _sorting_order(values: Value, descending: bool) -> Value:
    """A stable argsort of the last axis: an element's rank is the number that come before it."""
    places = cast(arange(values.shape[-1]), DType.INT32)
    shape = (*values.shape, values.shape[-1])
    own, other = (broadcast_to(expand_dims(values, [axis]), shape) for axis in (-1, -2))
    earlier = elementwise(Op.LT, broadcast_to(places, shape), expand_dims(places, [1]))
    before = _comes_first(*((own, other) if descending else (other, own)), earlier)
    ranks = reduce(Fold(Op.ADD), cast(before, DType.INT32), [-1])
    return put_along_axis(broadcast_to(constant(0, DType.INT32), values.shape), ranks, places, -1)
