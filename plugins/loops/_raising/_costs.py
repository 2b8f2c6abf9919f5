"""Judge whether a raised loop is better than the loop: by its memory, its size and its strides."""

import collections
import math
from collections.abc import Mapping, Sequence

import attrs

from treadle import ops
from treadle.ir import (
    Check,
    Constant,
    Control,
    Gather,
    Graph,
    Index,
    Iota,
    Map,
    Node,
    Op,
    Reduce,
    Shape,
    Size,
    Update,
    Value,
    Var,
    View,
    evaluate_index,
    fixed_values,
    flatten,
    format_shape,
    interval,
    sizes_in,
    stride,
    terms,
    variables,
)
from treadle.plugins.loops._raising._builder import StaysError, moved

_UNKNOWN_EXTENT = 1024
_CACHED_ELEMENTS = 1 << 17  # a megabyte of float64, which a second-level cache holds
# Stored elements for each one of the operands. A batch of products or transforms gains the most.
_RATIO, _HEAVY_RATIO = 2, 8
_MOST_FUSED_OPS, _MOST_FUSED_INPUTS = 56, 28  # with a margin under the limits of `fuse`

SHORT = 4
"""An axis this short cannot fill a vector."""
MOST_GUARDED_COST = 64
"""In additions. In vectors they take about as long as one branch that is guessed wrong."""
_COSTS = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.FMA, Op.MIN, Op.MAX, Op.NEG, Op.ABS), 1),
    **dict.fromkeys((Op.EQ, Op.NE, Op.LT, Op.LE, Op.AND, Op.OR, Op.XOR, Op.NOT), 1),
    **dict.fromkeys((Op.SHL, Op.SHR, Op.SELECT, Op.CAST, Op.BITCAST), 1),
    **dict.fromkeys((Op.FLOOR, Op.CEIL, Op.RINT), 1),
    **dict.fromkeys((Op.DIV, Op.SQRT), 8),
}
_OTHER_COST = 40  # an elementary function, or a division of integers


def is_costly(node: Map) -> bool:
    """Whether it takes as long as a division. A small whole power is multiplied out."""
    exponent = Constant.behind(node.operands[1]) if node.op is Op.POW else None
    if exponent and exponent.array.size == 1 and exponent.array.item() in (2, 3):
        return False
    return _COSTS.get(node.op, _OTHER_COST) > 1


def guarded_cost(node: Node) -> int:
    """What it costs to run an op of a branch where the branch is not taken."""
    if isinstance(node, Constant | Iota | View | Control):
        return 0
    each = _COSTS.get(node.op, _OTHER_COST) if isinstance(node, Map) else 1
    if isinstance(node, Map) and node.op is Op.POW and Constant.behind(node.operands[1]):
        each = _COSTS[Op.SQRT] if is_costly(node) else 1  # the usual powers become roots
    values = (node.value,) if isinstance(node, Update) else (*node.outputs, *node.inputs[-1:])
    return each * max(Estimates().elements(value.shape) for value in values)


@attrs.frozen
class Estimates:
    """Guesses at extents. Only a counter's typical value is known."""

    counters: Mapping[Size, int] = attrs.Factory(dict)

    def extent(self, index: Index) -> int:
        if sizes_in(index) <= self.counters.keys():
            return max(0, int(evaluate_index(index, self.counters)))
        return int(min(_UNKNOWN_EXTENT, max(interval(index)[1], 0)))

    def elements(self, shape: Sequence[Index]) -> int:
        return math.prod(map(self.extent, shape))

    def largest_op(self, graph: Graph) -> int:
        values = (
            value
            for node in graph.nodes
            for value in node.inputs[isinstance(node, Update | View | Gather) :]
        )
        return max((self.elements(value.shape) for value in values), default=0)


def steps_of(node: View | Update, counter: Size) -> tuple[float, list[float]]:
    """How far in memory an access moves with the counter, and with each of its own axes."""
    trip = Var(2)
    offset = flatten(moved(node.indices, {counter: trip}), node.inputs[0].shape)

    def step(var: Var) -> float:
        found = stride(offset, var)
        if isinstance(found, int):
            return abs(found)
        return (
            math.inf if found is None else _UNKNOWN_EXTENT ** max(len(a) for a, _ in terms(found))
        )

    return step(trip), [step(axis) for axis in node.axes]


def check_memory(graph: Graph, estimates: Estimates) -> None:
    """Refuse a graph whose intermediate results would dwarf its operands and miss the cache."""
    values = stored_values(graph, estimates)
    written = (node.value for node in graph.nodes if isinstance(node, Update))
    arrays = [value.shape for value in (*graph.inputs, *graph.outputs, *written)]
    arrays += (
        _part_read(node) for node in graph.nodes if node.inputs and node.inputs[0] in graph.inputs
    )
    for value in values:
        if not any(_grows_with(value.shape, shape, estimates) for shape in arrays):
            raise StaysError(f"it would store an array of shape {format_shape(value.shape)}")
    stored = sum(estimates.elements(value.shape) for value in values)
    given = sum(estimates.elements(value.shape) for value in graph.inputs)
    is_heavy = any(isinstance(node, ops.MatMul | ops.Fourier) for node in graph.nodes)
    if stored > max(_CACHED_ELEMENTS, (_HEAVY_RATIO if is_heavy else _RATIO) * given):
        raise StaysError(f"it would store about {stored:,} intermediate elements")


def _part_read(node: Node) -> Shape:
    """Extents of a view that together cover no more than its source."""
    if not isinstance(node, View) or any(map(variables, node.mask)):
        return ()
    return tuple(axis.extent for axis in node.axes if axis in node.indices)


def _grows_with(shape: Shape, other: Shape, estimates: Estimates) -> bool:
    """Whether each axis of unknown extent has its own in the other shape, with a size in common."""
    unmatched = [sizes_in(extent) for extent in other]
    for extent in shape:
        if not sizes_in(extent) <= estimates.counters.keys() and math.isinf(interval(extent)[1]):
            match = next((sizes for sizes in unmatched if sizes & sizes_in(extent)), None)
            if match is None:
                return False
            unmatched.remove(match)
    return True


def stored_values(graph: Graph, estimates: Estimates) -> list[Value]:
    """The intermediate values that are not sure to be computed inside their readers.

    Fusion computes no element twice. So an op is fused if one loop nest reads it, through at most
    one view that repeats nothing, and if it is not hoisted away from that nest for being fixed.
    """
    fixed, stored = fixed_values(graph), list[Value]()
    # How each value is read: by which nest and through which view. None means from memory.
    paths = collections.defaultdict[Value, set[tuple[Node, Node | None] | None]](set)
    members = collections.defaultdict[Node, list[Node]](list)
    for value in graph.outputs:
        paths[value].add(None)
    for node in reversed(graph.nodes):
        value, reads = node.output(), paths[node.output()]
        if isinstance(node, View):
            repeats = estimates.elements(value.shape) > estimates.elements(node.source.shape)
            paths[node.source] |= {None} if repeats else {p and (p[0], node) for p in reads}
            continue
        nests = [path[0] for path in reads if path]
        if isinstance(node, Map | Check | Gather) and len(nests) == len(reads):
            is_apart = any((nest.output() in fixed) != (value in fixed) for nest in nests)
            is_copied = (
                _is_outer_op(node) and value not in fixed and not any(p[1] for p in reads if p)
            )
            if (len(reads) == 1 or is_copied) and not is_apart:
                for nest in nests:
                    members[nest].append(node)
                _read(paths, node, reads)
                continue
        _read(paths, node, {(node, None)})
        if not isinstance(node, Constant | Iota) and not _is_in_place(node, graph):
            stored += (result for result in node.outputs if result not in graph.outputs)
    for nodes in members.values():
        leaves = {
            _array(value) for node in nodes for value in node.inputs if value.node not in nodes
        }
        arrays = [value for value in leaves if not isinstance(value.node, Constant | Iota)]
        if len(nodes) > _MOST_FUSED_OPS or len(arrays) > _MOST_FUSED_INPUTS:
            stored += [
                max((node.output() for node in nodes), key=lambda v: estimates.elements(v.shape))
            ] * 2
    return stored


def _read(
    paths: Mapping[Value, set[tuple[Node, Node | None] | None]],
    node: Node,
    reads: set[tuple[Node, Node | None] | None],
) -> None:
    for position, value in enumerate(node.inputs):
        is_table = isinstance(node, Gather | Update) and position == 0
        is_fused = isinstance(node, Map | Check | Gather | Reduce | Update) and not is_table
        paths[value].update(reads if is_fused else [None])


def _array(value: Value) -> Value:
    while isinstance(value.node, View):
        value = value.node.source
    return value


def _is_outer_op(node: Node) -> bool:
    """`fuse` gives each reader its own copy of an op such as `a[:, None] - b`."""
    views = (value.node for value in node.inputs)
    return (isinstance(node, Map) and node.op in (Op.ADD, Op.SUB, Op.MUL)) and all(
        isinstance(view, View)
        and any(axis.extent not in range(SHORT + 1) for axis in view.broadcast_axes)
        for view in views
    )


def _is_in_place(node: Node, graph: Graph) -> bool:
    """Whether it updates one of the graph's operands."""
    while isinstance(node, Update):
        if node.base in graph.inputs:
            return True
        node = node.base.node
    return False
