"""Run each op of a straight body for all trips at once, with the counter as one more axis.

A value that is the same in every trip stays as it is. An extent that follows the counter is padded
to its greatest value: at the end if it grows, and at the start if it shrinks, which turns both
`a[:i]` and `a[i:]` into plain rows of `a`. The padding holds garbage, and is never written.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import attrs

from treadle import ops
from treadle.ir import (
    Check,
    Gather,
    Graph,
    Index,
    Input,
    Iota,
    Loop,
    Map,
    Mask,
    Node,
    Op,
    Reduce,
    Scan,
    Shape,
    Size,
    Update,
    Value,
    Var,
    View,
    axes_of,
    minimum,
    sizes_in,
    sizes_of,
    stride,
    unflatten,
    variables,
)
from treadle.plugins.loops._dependence._accumulators import Accumulation
from treadle.plugins.loops._dependence._solver import Facts, follows, simplified
from treadle.plugins.loops._raising._builder import (
    Builder,
    Places,
    StaysError,
    identity_of,
    moved,
    unproved_bounds,
)

T = TypeVar("T")


@attrs.frozen
class Trips:
    """`count` trips from `start` on, and where their axis goes."""

    counter: Size
    start: Index
    count: Index
    known: Facts
    """What holds outside the loop."""
    required: Facts
    """What holds in each trip."""
    is_last_axis: bool
    sizes: tuple[Size, ...]
    """Those that the graph around the loop knows."""


@attrs.frozen
class _Frame:
    """How the elements of a batched value stand for those of one trip's value."""

    shape: Shape
    trip: Index
    """The place along the trips' axis."""
    places: Places
    """The counter and the old axes, in terms of the new axes."""
    valid: Mask
    """Where an element is no padding."""


class Batch:
    """`writes` are the updates of carried arrays. One with an accumulation sums over the trips."""

    def __init__(self, trips: Trips, writes: Mapping[Node, Accumulation | None]) -> None:
        self._trips, self._writes, self.build = trips, writes, Builder()
        self._has_trips = follows(trips.count - 1, trips.known)
        self._paddings: dict[Index, tuple[Index, Index, Index]] = {}
        self._identities: set[Value] = set()
        self.new: dict[Value, Value] = {}
        """What stands for each value of the body. A batched one has a greater rank."""

    @property
    def is_padded(self) -> bool:
        return bool(self._paddings)

    def run(self, graph: Graph, outputs: Sequence[Value]) -> None:
        """Make the outputs from what `new` has, which must include the graph's inputs."""
        for write, how in self._writes.items():
            if how and isinstance(write, Update):
                olds = (n for n in graph.nodes if isinstance(n, View) and n.source is write.base)
                for old in olds:
                    if (old.axes, old.indices, old.mask) == (write.axes, write.indices, ()):
                        self.start_empty(old.output(), how)
        for node in Graph(tuple(self.new), tuple(outputs)).nodes:
            self.new.update(zip(node.outputs, self._node(node), strict=True))

    def start_empty(self, old: Value, how: Accumulation) -> None:
        """With the identity for its old value, an accumulator's new one is just the trip's term."""
        if any(self._trips.counter in sizes_in(extent) for extent in old.shape):
            raise StaysError("it accumulates into a part whose extent follows the counter")
        self.new[old] = self.build.spread(identity_of(how.op or Op.AND, old.dtype), old.shape)
        self._identities.add(self.new[old])

    def accumulated(self, old: Value, term: Value, how: Accumulation) -> Value:
        """The old value after each trip's term."""
        op, terms = how.op or Op.AND, self.batched(term)
        if old.dtype.kind not in "biuf" or old.dtype.accumulator is not old.dtype:
            raise StaysError(f"each trip rounds its accumulator to {old.dtype}")
        total = Reduce(ops.Fold(op), (terms,), (self._axis(len(term.shape)),)).output()
        if not how.compares:
            return self.build.map(op, old, total)
        wins = self.build.map(Op.LT, *((total, old) if op is Op.MIN else (old, total)))
        return self.build.map(Op.SELECT, wins, total, old)

    def is_batched(self, value: Value) -> bool:
        return len(self.new[value].shape) > len(value.shape)

    def batched(self, value: Value) -> Value:
        if self.is_batched(value):
            return self.new[value]
        frame = self._frame(value.shape)
        return self.build.view(self.new[value], frame.shape, self._own(axes_of(frame.shape)))

    def _joined(self, trip: T, own: Sequence[T]) -> tuple[T, ...]:
        return (*own, trip) if self._trips.is_last_axis else (trip, *own)

    def _own(self, joined: Sequence[T]) -> Sequence[T]:
        return joined[:-1] if self._trips.is_last_axis else joined[1:]

    def _axis(self, rank: int) -> int:
        """That of the trips, beside so many others."""
        return rank if self._trips.is_last_axis else 0

    def _padding(self, extent: Index) -> tuple[Index, Index, Index]:
        """The padded extent, and the first place and the end of the trip's own elements in it."""
        trips = self._trips
        if trips.counter not in sizes_in(extent):
            return extent, 0, extent
        if extent not in self._paddings:
            own, trip = simplified(extent, trips.known + trips.required), Var(2)
            slope = stride(moved([own], {trips.counter: trip})[0], trip)
            if slope == 0:
                return own, 0, own
            if not isinstance(slope, int) or not self._has_trips:
                raise StaysError("an extent follows the counter in a way that cannot be padded")
            end = trips.start + (trips.count - 1 if slope > 0 else 0)
            (most,) = moved([own], {trips.counter: end})
            if not follows(most, trips.known):
                raise StaysError("an extent could be negative in one of its trips")
            self._paddings[extent] = (most, 0, own) if slope > 0 else (most, most - own, most)
        return self._paddings[extent]

    def _frame(self, shape: Shape) -> _Frame:
        paddings = [self._padding(extent) for extent in shape]
        padded = self._joined(self._trips.count, [most for most, _, _ in paddings])
        axes = axes_of(padded)
        trip = axes[self._axis(len(shape))] + 0
        places: dict[Var | Size, Index] = {self._trips.counter: self._trips.start + trip}
        valid: list[Index] = []
        for old, axis, (most, *ends) in zip(axes_of(shape), self._own(axes), paddings, strict=True):
            first, end = moved(ends, places)
            places[old] = axis - first
            if (first, end) != (0, most):
                valid.append(end - 1 - axis if first == 0 else axis - first)
        return _Frame(padded, trip, places, tuple(valid))

    def _located(self, value: Value, indices: Sequence[Index], frame: _Frame) -> tuple[Index, ...]:
        """Where an element of one trip's value lies in the batched value."""
        firsts = (self._padding(extent)[1] for extent in value.shape)
        shifted = [index + first for index, first in zip(indices, firsts, strict=True)]
        return self._joined(frame.trip, moved(shifted, frame.places))

    def _facts(self, frame: _Frame) -> Facts:
        return self._trips.known + moved(self._trips.required, frame.places)

    def _node(self, node: Node) -> Sequence[Value]:
        operands = [self.new[value] for value in node.inputs]
        if isinstance(node, Loop):
            return self._loop(node)
        if node in self._writes:
            assert isinstance(node, Update)
            return [self._write(node, self._writes[node])]
        if isinstance(node, Map) and (term := self._without_identity(node)):
            return [term]
        may_fail = not self._has_trips and isinstance(node, Gather | Check | Update)
        varies = any(map(self.is_batched, node.inputs)) or self._trips.counter in sizes_of(node)
        if varies or may_fail:
            return self._batch(node)
        if isinstance(node, View):
            mask = node.mask
            if not (self._has_trips or node.is_reshape) and self._may_leave(node, mask):
                mask += (self._trips.count - 1,)
            return [self.build.view(operands[0], node.types[0].shape, node.indices, mask)]
        return self.build.shared(node.with_inputs(operands))

    def _may_leave(self, node: View | Update, mask: Mask = ()) -> bool:
        """Whether indices that do not follow the counter may be out of range, with no trip."""
        return bool(unproved_bounds(node.indices, node.inputs[0].shape, self._trips.known + mask))

    def _without_identity(self, node: Map) -> Value | None:
        others = [self.new[v] for v in node.operands if self.new[v] not in self._identities]
        if len(node.operands) != 2 or len(others) != 1 or node.op in (Op.LT, Op.LE):
            return None
        return self.build.map(Op.NEG, others[0]) if node.op is Op.SUB else others[0]

    def _batch(self, node: Node) -> Sequence[Value]:
        frame, first = self._frame(node.types[0].shape), 1 - self._trips.is_last_axis
        match node:
            case Iota():
                return [self.build.iota(frame.shape, *moved([node.index], frame.places))]
            case View():
                return [self._view(node, frame)]
            case ops.MatMul():
                (result,) = node.decompose()
                self.run(Graph((), ()), [result])
                return [self.new[result]]
            case Map():
                return self.build.shared(node.with_inputs([*map(self.batched, node.inputs)]))
            case Reduce():
                extents = tuple(node.operands[0].shape[axis] for axis in node.axes)
                if not self._frame(extents).valid:
                    axes = tuple(first + axis for axis in node.axes)
                    return Reduce(node.reducer, (*map(self.batched, node.inputs),), axes).outputs
        if any(self._frame(value.shape).valid for value in node.inputs):
            raise StaysError(f"the extent of a {node.name} follows the counter")
        match node:
            case Gather():
                return [self._gather(node, frame)]
            case Update():
                at = self._located(node.base, node.indices, self._frame(node.value.shape))
                return [self.build.update(self.batched(node.base), self.batched(node.value), at)]
            case ops.Fourier():
                real, imag = map(self.batched, node.inputs)
                return ops.Fourier(real, imag, first + node.axis).outputs
            case Scan():
                operands = tuple(map(self.batched, node.inputs))
                return Scan(node.reducer, operands, first + node.axis).outputs
        assert isinstance(node, Check)
        return self.build.shared(node.with_inputs([*map(self.batched, node.inputs)]))

    def _view(self, node: View, frame: _Frame) -> Value:
        source, mask = self.new[node.source], moved(node.mask, frame.places)
        if self.is_batched(node.source):
            indices = self._located(node.source, node.indices, frame)
        else:
            indices = moved(node.indices, frame.places)
        if frame.valid:
            mask += unproved_bounds(indices, source.shape, self._facts(frame) + mask)
        return self.build.view(source, frame.shape, indices, mask)

    def _gather(self, node: Gather, frame: _Frame) -> Value:
        build, axis, rank = self.build, node.axis, len(node.indices.shape)
        own, indices = self._own(axes_of(frame.shape)), self.batched(node.indices)
        before, picked, after = own[:axis], own[axis : axis + rank], own[axis + rank :]
        picks = self._joined(frame.trip, picked)
        if not self.is_batched(node.table):
            result = Gather(self.new[node.table], indices, axis, place=node.place).output()
            return build.view(result, frame.shape, (*before, *picks, *after))
        # Each trip has its own table, so the tables are laid end to end along the axis.
        others = [*self._own(self.new[node.table].shape)]
        length, count = others.pop(axis), self._trips.count
        shape = (count * length, *others)
        place, *rest = axes_of(shape)
        trip, within = unflatten(place, (count, length))
        at = self._joined(trip, (*rest[:axis], within, *rest[axis:]))
        table = build.view(self.new[node.table], shape, at)
        positions = build.iota((length,), axes_of((length,))[0] + 0)
        checked = Gather(positions, indices, 0, place=node.place).output()
        starts = build.iota(indices.shape, self._frame(node.indices.shape).trip * length)
        result = Gather(table, build.map(Op.ADD, starts, checked), 0).output()
        return build.view(result, frame.shape, (*picks, *before, *after))

    def _write(self, node: Update, how: Accumulation | None) -> Value:
        build, base = self.build, self.new[node.base]
        if how:
            return self._accumulating_write(node, how)
        frame, value = self._frame(node.value.shape), self.batched(node.value)
        indices = moved(node.indices, frame.places)
        if frame.valid:
            axes = {axis for axis in axes_of(frame.shape) if axis.extent != 1}
            alone = {
                v for i in indices for v in axes if variables(i) == {v} and stride(i, v) in (1, -1)
            }
            if alone != axes or unproved_bounds(indices, base.shape, self._facts(frame)):
                raise StaysError("the padding of a write would overlap, or leave its array")
            old = build.view(base, frame.shape, indices)
            value = build.where(frame.shape, frame.valid, value, old)
        return build.update(base, value, indices)

    def _accumulating_write(self, node: Update, how: Accumulation) -> Value:
        build, base, shape = self.build, self.new[node.base], node.value.shape
        if self._has_trips or not self._may_leave(node):
            total = self.accumulated(build.view(base, shape, node.indices), node.value, how)
            return build.update(base, total, node.indices)
        # One more axis, which is empty if there is no trip, keeps the write inside its array.
        old = build.view(base, shape, node.indices, (self._trips.count - 1,))
        once = (minimum(self._trips.count, 1), *shape)
        own = axes_of(once)[1:]
        total = build.view(self.accumulated(old, node.value, how), once, own)
        return build.update(
            base, total, moved(node.indices, dict(zip(node.axes, own, strict=True)))
        )

    def _loop(self, node: Loop) -> Sequence[Value]:
        """An inner loop that stays carries a batch, or else the array that all trips write."""
        count, body, counter = len(node.types), node.body, self._trips.counter
        extents = [node.trips or 0, *(extent for value in node.inputs for extent in value.shape)]
        if any(counter in sizes_in(extent) for extent in extents):
            raise StaysError("an inner loop must stay, and differs from trip to trip")
        is_shared = [_is_written(result, self._writes) for result in body.outputs]
        operands = [
            self.batched(value) if k < count and not is_shared[k] else self.new[value]
            for k, value in enumerate(node.operands)
        ]
        inputs = tuple(Input(value.type).output() for value in operands)
        assert node.trips is not None
        known = (*self._trips.known, node.trips - 1 - node.counter)
        inner = Batch(attrs.evolve(self._trips, known=known), self._writes)
        inner.new.update(zip(body.inputs, inputs, strict=True))
        inner.run(body, body.outputs)
        if inner.is_padded:
            raise StaysError("an extent in an inner loop follows the counter")
        outputs = tuple(
            inner.new[value] if shared else inner.batched(value)
            for value, shared in zip(body.outputs, is_shared, strict=True)
        )
        sizes = (*body.sizes, *self._trips.sizes)
        batched = Graph(inputs, outputs, tuple(s for s in dict.fromkeys(sizes) if s != counter))
        return attrs.evolve(node, body=batched, operands=tuple(operands)).outputs


def _is_written(value: Value, writes: Collection[Node]) -> bool:
    """Whether a value is a state of a carried array that the trips write in parts."""
    match node := value.node:
        case Loop():
            return _is_written(node.body.outputs[value.index], writes)
        case View():
            return node.is_reshape and _is_written(node.source, writes)
    return node in writes
