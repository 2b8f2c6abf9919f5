"""Compute a large square a block of rows at a time, if only reductions and products read it.

    d = ((p[:, None] - q) ** 2).sum(-1)          for rows in blocks:
    nearest = d.argmin(1)                 ->         d = ((p[rows, None] - q) ** 2).sum(-1)
                                                     nearest[rows] = d.argmin(1)

A sink is a node that reads a square and gives something small. Sinks that take the same blocks
share a loop. Any other computes the square again, as `d.min(0)` would here.
"""

import collections
from collections.abc import Collection, Sequence

import attrs

from treadle import ops
from treadle.ir import (
    Check,
    DeviceClass,
    Graph,
    Index,
    Map,
    Node,
    Traits,
    Value,
    View,
    ceil_div,
    fixed_values,
    minimum,
    staged,
)
from treadle.plugins.fuse._slicing import Slice, operand_axes
from treadle.plugins.fuse._squares import bytes_of, can_slice, find_squares, nominal

_MOST_LOOPS = 3  # that compute one square. If more would, it is stored
_LEAST_ROWS = 32  # to fill vectors, if the rows lie side by side
_ROWS_OF_ANY_LENGTH = 256  # if their length is symbolic
_CPU_SHARE = 8  # a CPU's block is this much smaller than the limit, so that it stays in the cache
_LONG_ROWS_SHARE = 4  # a GPU's block, or one of very long rows, is this much larger

_Part = tuple[Node, int]  # a node, and the axis along which a loop computes slices of it


@attrs.frozen
class _Loop:
    sinks: tuple[_Part, ...]
    parts: frozenset[_Part]
    leaves: frozenset[Value]
    """What it reads from outside."""
    rows: int

    @property
    def extent(self) -> Index:
        sink, axis = self.sinks[0]
        return sink.types[0].shape[axis]


def compute_in_blocks(graph: Graph, stored: Collection[Value], traits: Traits, limit: int) -> Graph:
    """The graph with loops in place of the `stored` squares that exceed `limit` bytes."""
    if not (large := {value for value in stored if bytes_of(value) > limit}):
        return graph
    large -= fixed_values(graph)  # these are computed once, on load
    squares = find_squares(graph, limit)
    on_cpu = traits.device_class is DeviceClass.CPU
    while large := large & squares:
        planner = _Planner(graph, squares, large, limit, on_cpu)
        loops, unavoidable = planner.plan()
        if not unavoidable:
            return planner.rewrite(loops) if loops else graph
        squares -= unavoidable
    return graph


class _Planner:
    def __init__(
        self, graph: Graph, squares: set[Value], large: set[Value], limit: int, on_cpu: bool
    ) -> None:
        self._graph, self._large, self._limit, self._on_cpu = graph, large, limit, on_cpu
        self._sinks: set[Node] = set()
        self._inner = set(squares)  # what a loop may compute: also the sinks, and maps of those
        self._depth = collections.defaultdict[Value, int](int)  # the sinks on the longest path
        after_large, after_sink = set(large), set[Value]()
        for node in graph.nodes:
            if node.output() in squares:
                if not after_large.isdisjoint(node.inputs):
                    after_large.update(node.outputs)
            elif can_slice(node) and not after_large.isdisjoint(node.inputs):
                if not isinstance(node, Map | Check | View):
                    self._sinks.add(node)
                    after_sink.update(node.outputs)
                else:  # a large operand makes it no square, but it can be computed in blocks
                    after_large.update(node.outputs)
            elif isinstance(node, Map | Check | View) and not after_sink.isdisjoint(node.inputs):
                after_sink.update(node.outputs if can_slice(node) else ())
            depth = max((self._depth[value] for value in node.inputs), default=0)
            self._depth.update(dict.fromkeys(node.outputs, depth + (node in self._sinks)))
        self._inner |= after_large | after_sink

    def plan(self) -> tuple[list[_Loop], set[Value]]:
        """The loops, and the large squares that are better stored after all."""
        loops: list[_Loop] = []
        needed = set(self._graph.outputs)
        for node in reversed(self._graph.nodes):
            if needed.isdisjoint(node.outputs):
                continue
            loop = self._loop_for(node) if node in self._sinks else None
            needed.update(loop.leaves if loop else node.inputs)
            if loop:
                self._add(loop, loops)
        computed = collections.Counter(
            value for loop in loops for node, _ in loop.parts for value in node.outputs
        )
        return loops, {v for v in self._large if v in needed or computed[v] > _MOST_LOOPS}

    def _loop_for(self, sink: Node) -> _Loop | None:
        """A loop over the longest axis of the sink along which all its squares can be sliced."""
        shape = sink.types[0].shape
        for axis in sorted(range(len(shape)), key=lambda k: -nominal(shape[k])):
            parts, leaves = self._cone(sink, axis)
            squares = [v for node, _ in parts for v in node.outputs if v in self._large]
            if squares and self._large.isdisjoint(leaves):
                rows = self._rows(max(squares, key=bytes_of), shape[axis], _read_whole(parts))
                if nominal(shape[axis]) >= 2 * rows:
                    return _Loop(((sink, axis),), frozenset(parts), frozenset(leaves), rows)
        return None

    def _cone(self, sink: Node, axis: int) -> tuple[set[_Part], set[Value]]:
        """What goes into a slice of the sink: the parts to compute, and the values to read."""
        parts, leaves, pending = set[_Part](), set[Value](), [(sink.output(), axis)]
        while pending:
            value, along = pending.pop()
            node = value.node
            if value not in self._inner or (axes := operand_axes(node, along)) is None:
                leaves.add(value)
            elif (node, along) not in parts:
                parts.add((node, along))
                for operand, sliced in zip(node.inputs, axes, strict=True):
                    if sliced is None:
                        leaves.add(operand)
                    else:
                        pending.append((operand, sliced))
        return parts, leaves

    def _rows(self, square: Value, extent: Index, whole: int) -> int:
        """How many make a block. Each block also reads `whole` bytes, which it must repay."""
        if not isinstance(square.type.size // extent, int):
            return _ROWS_OF_ANY_LENGTH
        row = max(1, bytes_of(square) // nominal(extent))
        most = max(1, self._limit * _LONG_ROWS_SHARE // row)
        if not self._on_cpu:
            return most
        return min(most, max(_LEAST_ROWS, max(self._limit // _CPU_SHARE, 2 * whole) // row))

    def _add(self, new: _Loop, loops: list[_Loop]) -> None:
        """Join a loop that takes the same blocks, unless that could close a cycle.

        None can form while every loop's sinks lie deeper than all its leaves.
        """
        for position, old in enumerate(loops):
            sinks, leaves = old.sinks + new.sinks, old.leaves | new.leaves
            shares = any(node.output() in self._large for node, _ in old.parts & new.parts)
            deepest = max((self._depth[leaf] for leaf in leaves), default=0)
            if shares and all(self._depth[sink.output()] > deepest for sink, _ in sinks):
                rows = min(old.rows, new.rows)
                loops[position] = _Loop(sinks, old.parts | new.parts, leaves, rows)
                return
        loops.append(new)

    def rewrite(self, loops: Sequence[_Loop]) -> Graph:
        graph, by_sink = self._graph, {sink: loop for loop in loops for sink, _ in loop.sinks}
        new: dict[Value, Value] = {}
        for node in sorted(graph.nodes, key=lambda node: self._depth[node.output()]):
            if node.output() in new:
                continue
            if loop := by_sink.get(node):
                new.update(_build(loop, graph.nodes, new))
            else:
                rebuilt = node.with_inputs([new.get(value, value) for value in node.inputs])
                new.update(zip(node.outputs, rebuilt.outputs, strict=True))
        return staged(attrs.evolve(graph, outputs=tuple(new.get(v, v) for v in graph.outputs)))


def _read_whole(parts: Collection[_Part]) -> int:
    """The bytes of the largest operand that is not sliced."""
    pairs = (zip(node.inputs, operand_axes(node, axis) or (), strict=True) for node, axis in parts)
    return max((bytes_of(v) for pair in pairs for v, axis in pair if axis is None), default=0)


def _build(loop: _Loop, order: Sequence[Node], new: dict[Value, Value]) -> dict[Value, Value]:
    """What stands for each output of the loop's sinks. `new` has what stands for its leaves."""
    extent, trips = loop.extent, ceil_div(loop.extent, loop.rows)
    height = ceil_div(extent, trips) if isinstance(extent, int) else minimum(extent, loop.rows)
    results = [(value, axis) for sink, axis in loop.sinks for value in sink.outputs]

    def step(trip: Index, *arrays: Value) -> list[Value]:
        # The last block overlaps the one before it, so that all have one shape.
        block = Slice(minimum(trip * height, extent - height), height)
        made: dict[tuple[Value, int | None], Value] = {}

        def get(value: Value, axis: int | None) -> Value:
            if (value, axis) not in made:
                whole = new.get(value, value)
                made[value, axis] = whole if axis is None else block.read(whole, axis)
            return made[value, axis]

        for node in order:
            for axis in (k for k in range(len(node.types[0].shape)) if (node, k) in loop.parts):
                operands = list(map(get, node.inputs, operand_axes(node, axis) or ()))
                sliced = block.compute(node, axis, operands)
                made.update(zip(((value, axis) for value in node.outputs), sliced, strict=True))
        pairs = zip(arrays, results, strict=True)
        return [block.write(array, made[value, axis], axis) for array, (value, axis) in pairs]

    empty = [ops.broadcast_to(ops.constant(0, value.dtype), value.shape) for value, _ in results]
    return dict(zip((v for v, _ in results), ops.loop(step, empty, trips=trips), strict=True))
