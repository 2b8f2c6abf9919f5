"""Find the values that are far larger than what they are made from, such as a table of distances.

Such a value is called a square here, whatever its shape.
"""

import functools
from collections.abc import Sequence

from treadle import ops
from treadle.ir import (
    Graph,
    Index,
    Iota,
    Node,
    Op,
    Reduce,
    Reducer,
    Size,
    Value,
    View,
    axes_of,
    evaluate_index,
    is_run_time,
    maximum,
    product,
    sizes_in,
    sizes_of,
)
from treadle.plugins.fuse._slicing import SLICEABLE, Slice, operand_axes

_GROWTH = 8  # a network's hidden layer is up to 4 times its input, and is best computed whole
_ANY_SIZE = 1 << 20  # what a symbolic size counts as
_SYMBOLIC_GROWTH = 1 << 14  # so only one more symbolic axis makes a square of symbolic size
_STANDARD = ops.Fold | ops.LogSumExp | ops.ArgExtreme | ops.Welford
_FIRST = Slice(0, 1)
_DEEPEST = 64  # ops in a chain that is worth compiling again for one row


def nominal(extent: Index) -> int:
    """An extent as a number, with each symbolic size taken to be large."""
    if isinstance(extent, int):
        return extent
    sizes: dict[Size, int] = dict.fromkeys(sizes_in(extent), _ANY_SIZE)
    return int(evaluate_index(extent, sizes))


def bytes_of(value: Value) -> int:
    return nominal(value.type.size) * value.dtype.itemsize


def find_squares(graph: Graph, least_bytes: int) -> set[Value]:
    """The squares of any size, or none if no value has `least_bytes`."""
    if all(bytes_of(node.output()) < least_bytes for node in graph.nodes):
        return set()
    origins: dict[Value, int] = {}  # for each square, the largest other value that goes into it
    for node in graph.nodes:
        if not can_slice(node):
            continue
        origin = max((origins.get(v) or nominal(v.type.size) for v in node.inputs), default=1)
        size = node.types[0].size
        growth = _GROWTH if isinstance(size, int) else _SYMBOLIC_GROWTH
        if nominal(size) >= growth * origin > 0:
            origins.update(dict.fromkeys(node.outputs, origin))
    return set(origins)


def can_slice(node: Node) -> bool:
    return isinstance(node, SLICEABLE) and not any(map(is_run_time, sizes_of(node)))


def reduce_rows_first(graph: Graph, least_bytes: int) -> Graph:
    """Let a reduction of a whole large square keep its first axis, and reduce that afterwards.

    What reads only the first row of such a square computes that row for itself.
    """
    squares = {v for v in find_squares(graph, least_bytes) if bytes_of(v) >= least_bytes}
    chosen = {
        node
        for node in graph.nodes
        if isinstance(node, Reduce)
        and not squares.isdisjoint(node.operands)
        and len(node.axes) > 1
        and node.types[0].size == 1
        and all(isinstance(reducer, _STANDARD) for reducer in _parts(node))
    }
    if not chosen:
        return graph
    originals = iter(graph.nodes)
    depths: dict[Value, int] = {}  # for each rebuilt square, the longest chain of squares to it

    @functools.cache
    def first_slice(value: Value, axis: int) -> Value:
        node = value.node
        if value not in depths or (axes := operand_axes(node, axis)) is None:
            return _FIRST.read(value, axis)
        pairs = zip(node.inputs, axes, strict=True)
        operands = [operand if k is None else first_slice(operand, k) for operand, k in pairs]
        return _FIRST.compute(node, axis, operands)[node.outputs.index(value)]

    def rewrite(node: Node) -> Sequence[Value] | None:
        original = next(originals)
        if (
            isinstance(node, View)
            and 0 < depths.get(node.source, 0) <= _DEEPEST
            and _is_in_first_row(node)
        ):
            return View(first_slice(node.source, 0), node.axes, node.indices, node.mask).outputs
        if not squares.isdisjoint(original.outputs):
            depth = 1 + max((depths.get(value, 0) for value in node.inputs), default=0)
            depths.update(dict.fromkeys(node.outputs, depth))
        if original not in chosen or not isinstance(node, Reduce):
            return None
        pairs = zip(_parts(node), node.operands, strict=True)
        return [v for reducer, x in pairs for v in _in_two_steps(reducer, x, node.axes)]

    return graph.rewrite(rewrite)


def _is_in_first_row(view: View) -> bool:
    rows = view.source.shape[0]
    return view.indices[0] == 0 and isinstance(rows, int) and rows > 1


def _parts(node: Reduce) -> Sequence[Reducer]:
    return node.reducer.reducers if isinstance(node.reducer, ops.Together) else [node.reducer]


def _in_two_steps(reducer: Reducer, square: Value, axes: tuple[int, ...]) -> Sequence[Value]:
    if isinstance(reducer, ops.Welford):
        return _pooled_moments(reducer, square, axes)
    first, rest = axes[:1], axes[1:]
    by_row = Reduce(reducer, (square,), rest).output()
    if not isinstance(reducer, ops.ArgExtreme):
        return Reduce(reducer, (by_row,), first).outputs
    extremes = Reduce(ops.Fold(reducer.op), (square,), rest).output()
    best_row = ops.reduce(reducer, extremes, first, keepdims=True)
    at = axes_of(by_row.shape)
    row = Iota(at, at[axes[0]] + 0).output()
    start = Iota(at, at[axes[0]] * product(square.shape[axis] for axis in rest)).output()
    positions = ops.where(ops.equal(row, best_row), ops.add(start, by_row), 0)
    return [ops.reduce(ops.Fold(Op.ADD), positions, first)]


def _pooled_moments(reducer: ops.Welford, square: Value, axes: tuple[int, ...]) -> list[Value]:
    """The variance is the mean of those within the rows, plus that of the rows' means."""
    first, rest = axes[:1], axes[1:]
    means, within, _ = Reduce(ops.Welford(0, reducer.counts), (square,), rest).outputs
    mean, between, _ = Reduce(ops.Welford(), (means,), first).outputs
    count = product(square.shape[axis] for axis in axes)
    total, freedom = (
        ops.cast(ops.size_value(n), square.dtype) for n in (count, maximum(count - reducer.ddof, 0))
    )
    variance = ops.multiply(ops.add(ops.mean(within, first), between), ops.divide(total, freedom))
    return [mean, variance, ops.broadcast_to(ops.size_value(count), mean.shape)]
