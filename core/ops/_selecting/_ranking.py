"""Sort, or find the greatest or least elements in order."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle._errors import InputError, IRError
from treadle.ir import (
    Array,
    Composite,
    DType,
    Index,
    Op,
    Size,
    TensorType,
    Value,
    ceil_div,
    expect_at_most,
    is_run_time,
    specialise,
)
from treadle.ir._indices._run_time import is_in_region
from treadle.ops._control import cond, loop
from treadle.ops._elementwise import arange, cast, constant, elementwise, size_value
from treadle.ops._indexing import pad, put_along_axis, take_along_axis
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._selecting._radix_sort import radix_order, refuse_complex, sort_keys
from treadle.ops._views import (
    broadcast_to,
    describe_extent,
    expand_dims,
    flip,
    normalise_axis,
    reshape,
    slice_axis,
    swap_axes,
    transpose,
    view,
)

_SHRINK = 4  # a round keeps at most one element in this many
_LEAST_BLOCK = 64


def top_k(
    source: Value, count: Index, axis: int = -1, *, largest: bool = True
) -> tuple[Value, Value]:
    """The `count` best elements along an axis and their positions, the best first.

    Of equal elements the earlier comes first, and NaN is greater than any number. Blocks of the
    axis are ranked and their winners meet in the next round, which takes `O(length * count)`.
    If the length is symbolic and the count is not small, the axis is sorted instead.
    """
    refuse_complex(source)
    axis = normalise_axis(axis, len(source.shape))
    length, problem = source.shape[axis], "cannot take more elements than an axis has"
    if not (expect_at_most(0, count, problem) and expect_at_most(count, length, problem)):
        raise InputError(
            f"cannot take {describe_extent(count)} elements from an axis of length"
            f" {describe_extent(length)}"
        )
    if not isinstance(count, int) or (count > _LEAST_BLOCK and not isinstance(length, int)):
        return _first_by_radix(source, count, axis, largest)
    values = swap_axes(source, axis, -1)
    places = broadcast_to(arange(length), values.shape)
    size = max(_LEAST_BLOCK, _SHRINK * count)
    if count and isinstance(length, int):
        blocks = 0
        while blocks != 1:
            blocks = ceil_div(length, size)
            values, places = _winners(values, places, count, min(length, size), largest)
            length = blocks * count
    elif count:

        def next_round(_: Index, __: Value, values: Value, places: Value) -> list[Value]:
            has_blocks = elementwise(Op.LT, size, size_value(values.shape[-1]))
            return [has_blocks, *_winners(values, places, count, size, largest)]

        _, values, places = loop(next_round, [constant(True), values, places], tested=True)
    return _leading(values, count, axis), _leading(places, count, axis)


def _leading(rows: Value, count: Index, axis: int) -> Value:
    """The first elements of each row, with the last axis swapped back to its place."""
    return swap_axes(view(rows, (*rows.shape[:-1], count), lambda out: out), axis, -1)


def _winners(
    values: Value, places: Value, count: int, size: int, largest: bool
) -> tuple[Value, Value]:
    """The `count` best of each block of `size` elements along the last axis."""
    *rows, length = values.shape
    blocks = ceil_div(length, size)
    # The padding comes last, so it loses its ties.
    widths = [*((0, 0) for _ in rows), (0, blocks * size - length)]
    padded = pad(values, widths, fill=_worst(values.dtype, largest)), pad(places, widths)
    split = [reshape(part, (*rows, blocks, size)) for part in padded]
    winners = slice_axis(_sorting_order(split[0], largest), -1, 0, count)
    shape = (*rows, blocks * count)
    values, places = (reshape(take_along_axis(part, winners, -1), shape) for part in split)
    return values, places


def _first_by_radix(source: Value, count: Index, axis: int, largest: bool) -> tuple[Value, Value]:
    keys = sort_keys(swap_axes(source, axis, -1))
    places = _leading(radix_order(elementwise(Op.NOT, keys) if largest else keys), count, axis)
    return take_along_axis(source, places, axis), places


def _worst(dtype: DType, largest: bool) -> Value:
    if dtype.kind == "f":
        return constant(-math.inf if largest else math.nan, dtype)
    limits = np.iinfo(dtype.numpy)
    return constant(limits.min if largest else limits.max, dtype)


@attrs.frozen
class Sort(Composite):
    """A stable sort along an axis, with NaN last: the elements, or the `positions` that they had.

    Its definition for an axis of constant length is a bitonic network, which takes
    `O(length * log(length)**2)`. For any other axis it is a radix sort.
    """

    name: ClassVar[str] = "sort"

    source: Value
    axis: int
    positions: bool

    def infer(self) -> tuple[TensorType, ...]:
        refuse_complex(self.source)
        if not 0 <= self.axis < len(self.source.shape):
            raise IRError(f"cannot sort axis {self.axis} of {self.source.type}")
        return (TensorType(DType.INT64, self.source.shape) if self.positions else self.source.type,)

    def decompose(self) -> Sequence[Value]:
        values, places = _sorted(self.source, self.axis)
        return [places if self.positions else values]

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        (source,) = operands
        keys = source.astype(self.source.dtype.accumulator.numpy)  # bfloat16 misplaces its NaN
        places = np.argsort(keys, self.axis, kind="stable")
        return [places if self.positions else np.take_along_axis(source, places, self.axis)]


def sort(source: Value, axis: int = -1) -> tuple[Value, Value]:
    """A stable sort along an axis, with NaN last: the elements, and where they were."""
    refuse_complex(source)
    axis = normalise_axis(axis, len(source.shape))
    if not is_run_time(length := source.shape[axis]):
        length = specialise(length)
        source = broadcast_to(source, (*source.shape[:axis], length, *source.shape[axis + 1 :]))
        if length <= _LEAST_BLOCK:
            return _sorted(source, axis)
    elif is_in_region():  # as for a moving median, where a host call would cost more than the work
        is_short = elementwise(Op.LE, size_value(length), _LEAST_BLOCK)
        values, places = (_short_or_long(source, axis, is_short, flag) for flag in (False, True))
        return values, places
    return Sort(source, axis, False).output(), Sort(source, axis, True).output()


def _short_or_long(source: Value, axis: int, is_short: Value, positions: bool) -> Value:
    def by_ranks() -> list[Value]:
        rows = swap_axes(source, axis, -1)
        keys = cast(rows, DType.UINT8) if rows.dtype is DType.BOOL else rows
        order = cast(_sorting_order(keys, descending=False), DType.INT64)
        return [swap_axes(order if positions else take_along_axis(rows, order, -1), axis, -1)]

    return cond(is_short, by_ranks, lambda: Sort(source, axis, positions).outputs)[0]


def _sorted(source: Value, axis: int) -> tuple[Value, Value]:
    rank, length = len(source.shape), source.shape[axis]
    if not isinstance(length, int):
        return _first_by_radix(source, length, axis, largest=False)
    if source.dtype is DType.BOOL:
        values, places = _sorted(cast(source, DType.UINT8), axis)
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
