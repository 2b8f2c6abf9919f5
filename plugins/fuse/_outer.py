"""Prepare outer ops such as `a[:, None] - b`, which are far larger than their operands."""

import attrs

from treadle import ops
from treadle.ir import (
    Fused,
    Graph,
    Index,
    Map,
    Node,
    Op,
    Reduce,
    Value,
    View,
    fixed_values,
    variables,
)

_CHEAP = (Op.ADD, Op.SUB, Op.MUL)
_SHORT = 4  # an operand that is repeated no more often than this is about as large as the result
_MANY = 32  # points on each side of a table, to repay a transposed copy and to fill vectors
_MOST_SEARCHED = 64  # ops before a reduction, as many as a group may have


def _is_long_broadcast(node: Node) -> bool:
    axes = node.broadcast_axes if isinstance(node, View) else ()
    return any(not isinstance(axis.extent, int) or axis.extent > _SHORT for axis in axes)


def copy_outer_ops(graph: Graph) -> Graph:
    """Give each reader its own copy of a cheap one, which costs less than to store it."""
    readers: dict[Value, set[Node]] = {}
    for node in graph.nodes:
        for value in node.inputs:
            readers.setdefault(value, set()).add(node)
    copied = {
        value
        for value, nodes in readers.items()
        if len(nodes) > 1
        and all(isinstance(reader, Map | Reduce) for reader in nodes)
        and isinstance(value.node, Map)
        and value.node.op in _CHEAP
        and all(_is_long_broadcast(operand.node) for operand in value.node.operands)
    }
    if not copied:
        return graph
    copied -= {*graph.outputs, *fixed_values(graph)}
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        own = {v: attrs.evolve(new[v].node).output() for v in copied.intersection(node.inputs)}
        rebuilt = node.with_inputs([own.get(v) or new.get(v, v) for v in node.inputs])
        new.update(zip(node.outputs, rebuilt.outputs, strict=True))
    return attrs.evolve(graph, outputs=tuple(new.get(v, v) for v in graph.outputs))


def transpose_outer_operands(graph: Graph) -> Graph:
    """In `((p[:, None] - q) ** 2).sum(-1)`, read a transposed copy of `q`.

    Neighbouring results then come from neighbouring elements, so each lane or thread takes one.
    """
    views = {v for node in graph.nodes if isinstance(node, Reduce) for v in _strided_points(node)}
    if not views:
        return graph
    fixed, originals = fixed_values(graph), iter(graph.nodes)
    copies: dict[tuple[Value, int], Value] = {}

    def rewrite(node: Node) -> Value | None:
        original = next(originals)
        if original not in views or not isinstance(node, View):
            return None
        points, axis = node.source, node.indices.index(node.axes[-2])
        order = [*(k for k in range(len(points.shape)) if k != axis), axis]
        if (points, axis) not in copies:
            copy = Graph((points,), (ops.transpose(points, order),))
            is_fixed = original.inputs[0] in fixed
            copies[points, axis] = Fused.cut(copy, frozenset([points] if is_fixed else [])).output()
        indices = tuple(node.indices[k] for k in order)
        return View(copies[points, axis], node.axes, indices).output()

    return graph.rewrite(rewrite)


def _strided_points(node: Reduce) -> list[View]:
    """If it reduces the coordinates of all pairs of points, the views of the second points."""
    shape = node.operands[0].shape
    if len(shape) < 3 or node.axes != (len(shape) - 1,) or not all(map(_are_many, shape[-3:-1])):
        return []
    values, found = list(node.operands), []
    for value in values:
        match value.node:
            case Map(_, operands) if len(values) < _MOST_SEARCHED:
                values += [operand for operand in operands if operand not in values]
            case View(_, (*_, first, second, coordinate), indices, ()) as view:
                used = {var for index in indices for var in variables(index)}
                if {first, second} <= used:
                    return []
                if second in indices and indices[-1] == coordinate:
                    found.append(view)
            case _:
                return []
    return found


def _are_many(extent: Index) -> bool:
    return not isinstance(extent, int) or extent >= _MANY
