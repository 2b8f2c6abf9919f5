"""A sequence of tensors whose length may be known only as the program runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

import attrs

from treadle import ops
from treadle.ir import DType, Gather, Index, Op, Value, below, holds, maximum

Pattern: TypeAlias = Sequence[Index | None]
"""The shape of a sequence's items, with None for an extent that may differ between them."""


def zeros(dtype: DType, shape: Sequence[Index]) -> Value:
    return ops.broadcast_to(ops.constant(0, dtype), shape)


def vector_of(extents: Sequence[Index]) -> Value:
    """Extents as an int64 array."""
    if all(isinstance(extent, int) for extent in extents):
        return ops.constant(extents, DType.INT64)
    return ops.stack([ops.size_value(extent) for extent in extents], 0)


def corner(source: Value, shape: Sequence[Index]) -> Value:
    """The part of this shape that starts at the first element. It must lie inside the source."""
    return ops.view(source, shape, lambda axes: axes)


def _padded(source: Value, shape: Sequence[Index]) -> Value:
    def inside(axes: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(part for pair in zip(axes, source.shape, strict=True) for part in below(*pair))

    return ops.view(source, shape, lambda axes: axes, inside)


@attrs.frozen(eq=False)
class Packed:
    """Item `k` is in `rows[k]`, for `k` below `count`. Any further rows are spare room.

    On a `ragged` axis an item may be shorter than its row. If there is such an axis, `extents[k]`
    holds the shape of item `k`.
    """

    rows: Value
    count: Index
    ragged: tuple[bool, ...]
    extents: Value | None = None

    @classmethod
    def of(cls, items: Sequence[Value], dtype: DType, pattern: Pattern) -> Self:
        room = [0 if extent is None else extent for extent in pattern]
        for item in items:
            sides = zip(room, item.shape, pattern, strict=True)
            room = [maximum(most, own) if shared is None else most for most, own, shared in sides]
        padded = [_padded(item, room) for item in items]
        rows = ops.stack(padded, 0) if items else zeros(dtype, [0, *room])
        ragged, extents = tuple(extent is None for extent in pattern), None
        if any(ragged):
            listed = vector_of([extent for item in items for extent in item.shape])
            extents = ops.reshape(listed, [len(items), len(pattern)])
        return cls(rows, len(items), ragged, extents)

    @property
    def pattern(self) -> Pattern:
        pairs = zip(self.rows.shape[1:], self.ragged, strict=True)
        return [None if is_ragged else extent for extent, is_ragged in pairs]

    def loosened(self, pattern: Pattern) -> "Packed":
        """The same sequence, able to hold any item of a pattern that covers its own."""
        ragged, extents = tuple(extent is None for extent in pattern), self.extents
        if any(ragged) and extents is None:
            capacity, *room = self.rows.shape
            extents = ops.broadcast_to(vector_of(room), [capacity, len(room)])
        return Packed(self.rows, self.count, ragged, extents)

    def item(self, place: Index) -> Value:
        """The caller sees to it that the place is in range, here and below."""
        shape = [
            self._extent(place, axis) if extent is None else extent
            for axis, extent in enumerate(self.pattern)
        ]
        return ops.view(self.rows, shape, lambda axes: (place, *axes))

    def _extent(self, place: Index, axis: int) -> Index:
        assert self.extents
        return ops.run_time_size(ops.view(self.extents, [], lambda _: (place, axis)), "item")

    def shapes(self) -> Value:
        """A matrix with a row for the shape of each item."""
        shape = self.count, len(self.ragged)
        if self.extents:
            return corner(self.extents, shape)
        return ops.broadcast_to(vector_of(self.rows.shape[1:]), shape)

    def inserted(self, place: Index, item: Value) -> "Packed":
        """The item must fit the pattern. At the end it costs what it writes, on average."""
        extents = self.extents and _appended(self.extents, self.count, vector_of(item.shape))
        rows = _appended(self.rows, self.count, item)
        longer = Packed(rows, self.count + 1, self.ragged, extents)
        if place == self.count:
            return longer
        order, at = ops.arange(longer.count), ops.size_value(place)
        shifted = ops.where(ops.less(order, at), order, ops.subtract(order, 1))
        return longer._picked(ops.where(ops.equal(order, at), ops.size_value(self.count), shifted))

    def erased(self, place: Index) -> "Packed":
        if place == self.count - 1:
            return attrs.evolve(self, count=place)
        order = ops.arange(self.count - 1)
        is_before = ops.less(order, ops.size_value(place))
        return self._picked(ops.where(is_before, order, ops.add(order, 1)))

    def _picked(self, order: Value) -> "Packed":
        extents = self.extents and Gather(self.extents, order, 0).output()
        return Packed(Gather(self.rows, order, 0).output(), order.shape[0], self.ragged, extents)

    def stacked(self, axis: int) -> Value:
        """The items along a new axis. There must be at least one."""
        shape = [self._shared_extent(k) for k in range(len(self.ragged))]
        return moved_from_front(corner(self.rows, [self.count, *shape]), axis)

    def concatenated(self, axis: int) -> Value:
        """The items joined along one of their axes. There must be at least one."""
        if not self.ragged[axis]:
            apart = self.stacked(axis)
            before, (count, each, *after) = apart.shape[:axis], apart.shape[axis:]
            return ops.reshape(apart, [*before, count * each, *after])
        total = ops.run_time_size(_fold(Op.ADD, ops.take_one(self.shapes(), 1, axis), 0), "joined")
        shape = [total if k == axis else self._shared_extent(k) for k in range(len(self.ragged))]

        def piece(place: Index) -> Value:
            own = [*shape[:axis], self._extent(place, axis), *shape[axis + 1 :]]
            return ops.view(self.rows, own, lambda axes: (place, *axes))

        return self._joined(piece, shape, axis)

    def elements(self) -> Value:
        """The elements of all items, in one vector."""
        if not self.extents:
            return flat(corner(self.rows, [self.count, *self.rows.shape[1:]]))
        total = ops.run_time_size(_fold(Op.ADD, _fold(Op.MUL, self.shapes(), 1), 0), "elements")
        return self._joined(lambda place: flat(self.item(place)), [total], 0)

    def _shared_extent(self, axis: int) -> Index:
        if not self.ragged[axis]:
            return self.rows.shape[axis + 1]
        column = ops.take_one(self.shapes(), 1, axis)
        least, most = _fold(Op.MIN, column, 0), _fold(Op.MAX, column, 0)
        message = f"the items of a sequence differ on axis {axis}, so they cannot be joined"
        return ops.run_time_size(ops.check(most, ops.equal(least, most), message), "item")

    def _joined(self, piece: Callable[[Index], Value], shape: Sequence[Index], axis: int) -> Value:
        def place_one(place: Index, whole: Value, used: Value) -> list[Value]:
            part, start = piece(place), ops.run_time_size(used, "start")
            whole = ops.update(
                whole, part, lambda at: (*at[:axis], start + at[axis], *at[axis + 1 :])
            )
            return [whole, ops.add(used, ops.size_value(part.shape[axis]))]

        initial = zeros(self.rows.dtype, shape), ops.size_value(0)
        return ops.loop(place_one, initial, trips=self.count)[0]


def flat(source: Value) -> Value:
    return ops.reshape(source, [source.type.size])


def moved_from_front(source: Value, axis: int) -> Value:
    """The source with its first axis moved to this place."""
    order = list(range(1, len(source.shape)))
    order.insert(ops.normalise_axis(axis, len(source.shape)), 0)
    return ops.transpose(source, order)


def _fold(op: Op, source: Value, axis: int) -> Value:
    return ops.reduce(ops.Fold(op), source, [axis])


def _appended(rows: Value, count: Index, item: Value) -> Value:
    """The rows with the item at `count`. If they lack room, they first get twice what is needed."""
    pairs = list(zip(rows.shape, (count + 1, *item.shape), strict=True))
    doubtful = [pair for pair in pairs if not holds(pair[0] - pair[1])]

    def grown() -> list[Value]:
        room = [maximum(h, 2 * n) if (h, n) in doubtful else h for h, n in pairs]
        return [_padded(rows, room)]

    roomy = rows
    if any(holds(needed - have - 1) for have, needed in doubtful):
        (roomy,) = grown()
    elif doubtful:
        short = (ops.less(*map(ops.size_value, pair)) for pair in doubtful)
        (roomy,) = ops.cond(functools.reduce(ops.bitwise_or, short), grown, lambda: [rows])
    return ops.update(roomy, item, lambda axes: (count, *axes))
