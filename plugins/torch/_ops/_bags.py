"""ATen's `embedding_bag`, which combines runs of rows of a table, and its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from treadle import UnsupportedError, ops
from treadle.ir import DType, Gather, Index, Op, Value
from treadle.ops import add, divide, elementwise, equal, less, less_equal, multiply, subtract, where
from treadle.plugins.torch._ops._distances import norm
from treadle.plugins.torch._ops._formulas import Table, constant, filled, require, total, typed
from treadle.plugins.torch._steps import Call

converts = Table()
_SUM, _MEAN, _MAX = range(3)


def _rows(table: Value, numbers: Value) -> Value:
    return ops.widen(Gather(table, numbers, 0).output())


def _column(vector: Value) -> Value:
    return ops.expand_dims(vector, [1])


def _checked(indices: Value, rows: Index) -> Value:
    indices = ops.cast(indices, DType.INT64)
    inside = ops.bitwise_and(less_equal(0, indices), less(indices, typed(rows, DType.INT64)))
    return require(indices, inside, "an index of an embedding is out of range")


@attrs.frozen(eq=False)
class _Bags:
    """Bag k has the indices from `starts[k]` up to `ends[k]`, except those that are padding."""

    indices: Value
    starts: Value
    ends: Value
    padding: Index

    @classmethod
    def of(cls, indices: Value, offsets: Value, count: Index, padding: Index) -> "_Bags":
        """`offsets` may have one more entry than the `count` of bags, for the end of the last."""
        offsets, length = ops.cast(offsets, DType.INT64), typed(indices.shape[0], DType.INT64)
        limits = ops.pad(offsets, [(0, count + 1 - offsets.shape[0])], fill=length)
        starts, ends = ops.pad(limits, [(0, -1)]), ops.pad(limits, [(-1, 0)])
        is_valid = ops.bitwise_and(less_equal(starts, ends), less_equal(ends, length))
        is_valid = ops.bitwise_and(
            is_valid, ops.bitwise_or(less(0, ops.arange(count)), equal(starts, 0))
        )
        problem = "offsets must start at 0, never fall, and end within the indices"
        # Kernels go on after a failure, so the limits must be in range even then.
        starts, ends = (ops.clip(require(x, is_valid, problem), 0, length) for x in (starts, ends))
        return cls(indices, starts, elementwise(Op.MAX, starts, ends), padding)

    @property
    def owners(self) -> Value:
        """The bag of each index: how many bags after the first start at or before it."""
        later = ops.pad(self.starts, [(-1, 0)])
        marks = ops.bin_totals(later, self.indices.shape[0] + 1)
        return ops.scan(ops.Fold(Op.ADD), ops.pad(marks, [(0, -1)]), 0)

    def counts(self, indices: Value) -> Value:
        """Whether each of these indices is other than padding."""
        return elementwise(Op.NE, indices, typed(self.padding, indices.dtype))

    @property
    def sizes(self) -> Value:
        if self.padding == -1:
            return subtract(self.ends, self.starts)
        so_far = ops.scan(ops.Fold(Op.ADD), ops.cast(self.counts(self.indices), DType.INT64), 0)
        before = ops.pad(so_far, [(1, 0)])
        return subtract(_rows(before, self.ends), _rows(before, self.starts))

    def _fold(self, step: Callable[..., Sequence[Value]], initial: Sequence[Value]) -> list[Value]:
        """For each bag, what `step(place, *state)` makes of the state at each of its places."""

        def one(bag: Index) -> list[Value]:
            first, end = (ops.view(x, [], lambda _: [bag]) for x in (self.starts, self.ends))
            trips = ops.run_time_size(subtract(end, first))
            return ops.loop(
                lambda k, *state: step(add(first, ops.size_value(k)), *state), initial, trips=trips
            )

        return ops.loop(one, [], trips=self.starts.shape[0])

    def sums(self, table: Value, weights: Value | None) -> Value:
        def step(place: Value, so_far: Value) -> list[Value]:
            row = _rows(table, index := _rows(self.indices, place))
            if weights is not None:
                row = multiply(row, _rows(weights, place))
            return [add(so_far, row if self.padding == -1 else where(self.counts(index), row, 0))]

        return self._fold(step, [filled(table.shape[1:], 0, table.dtype.accumulator)])[0]

    def maxima(self, table: Value) -> Sequence[Value]:
        """With their indices. As in ATen, a NaN counts only in the first row of a bag."""

        def step(place: Value, best: Value, winner: Value, is_empty: Value) -> list[Value]:
            row = _rows(table, index := _rows(self.indices, place))
            counts = self.counts(index)
            wins = ops.bitwise_and(counts, ops.bitwise_or(is_empty, less(best, row)))
            is_empty = where(counts, False, is_empty)
            return [where(wins, row, best), where(wins, index, winner), is_empty]

        zeros = (filled(table.shape[1:], 0, d) for d in (table.dtype.accumulator, DType.INT64))
        return self._fold(step, [*zeros, ops.constant(True)])[:2]


@converts("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    call: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    has_last_offset: bool,
    padding: Index,
) -> list[Value]:
    """The combined rows, and for the gradient each index's bag, the bags' sizes and the winners."""
    count = offsets.shape[0] - has_last_offset
    if len(indices.shape) != 1 or count == 0 or table.type.size == 0:
        raise UnsupportedError("it has no bags, an empty table, or indices that are not a vector")
    bags = _Bags.of(_checked(indices, table.shape[0]), offsets, count, padding)
    sizes = winners = bags.sizes
    if indices.shape == (0,):
        result = filled([count, table.shape[1]], 0, table.dtype)
        winners = result if mode == _MAX else winners
    elif mode == _MAX:
        result, winners = bags.maxima(table)
    else:
        result = bags.sums(table, weights)
    if mode == _MEAN:
        result = divide(result, _column(ops.cast(elementwise(Op.MAX, sizes, 1), result.dtype)))
    # What torch traces for the rest depends on the device and the mode, and may be empty.
    extras = zip((bags.owners, sizes, winners), call.shapes[1:], strict=True)
    return [result, *(_resized(x, shape) for x, shape in extras)]


def _resized(x: Value, shape: Sequence[Index | None]) -> Value:
    pairs = zip(shape, x.shape, strict=True)
    return ops.pad(x, [(0, 0 if wanted is None else wanted - own) for wanted, own in pairs])


def _by_index(
    gradient: Value, indices: Value, offsets: Value, padding: Index
) -> tuple[Value, Value]:
    """The gradient of each index's bag, and whether the index took part in it."""
    bags = _Bags.of(indices, offsets, gradient.shape[0], padding)
    is_in_a_bag = less(ops.arange(indices.shape[0]), ops.take_one(bags.ends, 0, -1))
    return _rows(gradient, bags.owners), ops.bitwise_and(is_in_a_bag, bags.counts(indices))


@converts("_embedding_bag_backward")
def _table_gradient(
    call: Call,
    gradient: Value,
    indices: Value,
    offsets: Value,
    owners: Value,
    sizes: Value,
    winners: Value,
    rows: Index,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    padding: Index,
) -> Value:
    if scale_by_frequency:
        raise UnsupportedError("scale_grad_by_freq is not supported")
    gradient = ops.widen(gradient)
    zeros, sizes = (
        filled([rows, gradient.shape[1]], 0, gradient.dtype),
        _column(_resized(sizes, gradient.shape[:1])),
    )
    if mode == _MAX:
        return ops.put_along_axis(zeros, winners, where(less(0, sizes), gradient, 0), 0, Op.ADD)
    if mode == _MEAN:
        gradient = divide(gradient, ops.cast(elementwise(Op.MAX, sizes, 1), gradient.dtype))
    shares, counts = _by_index(gradient, indices, offsets, padding)
    if weights is not None:
        shares = multiply(shares, _column(ops.widen(weights)))
    return ops.put_points(zeros, [indices], where(_column(counts), shares, 0), Op.ADD)


@converts("_embedding_bag_per_sample_weights_backward")
def _weights_gradient(
    call: Call, gradient: Value, table: Value, indices: Value, offsets: Value, *rest: Any
) -> Value:
    shares, counts = _by_index(gradient, indices, offsets, rest[-1])
    return where(counts, total(multiply(shares, _rows(table, indices)), [1]), 0)


@converts("embedding_renorm")
def _limit_norms(call: Call, table: Value, indices: Value, most: float, power: float) -> Value:
    """Scale down each of these rows whose norm is above `most`. A negative index counts back."""
    indices = ops.reshape(indices, [indices.type.size])
    rows = _rows(table, indices)
    norms = _column(norm(rows, constant(power), [1]))
    limited = where(
        less(constant(most), norms), multiply(rows, divide(most, add(norms, 1e-7))), rows
    )
    return ops.put_points(table, [indices], ops.cast(limited, table.dtype))
