"""Give each reader its own copy of a cheap op such as `a[:, None] - b`.

Such an op is far larger than its operands, so computing it again costs less than storing it.
"""

import attrs

from treadle.ir import Graph, Map, Node, Op, Reduce, Value, View, fixed_values

_CHEAP = (Op.ADD, Op.SUB, Op.MUL)
_SHORT = 4  # an operand that is repeated no more often than this is about as large as the result


def _is_long_broadcast(node: Node) -> bool:
    axes = node.broadcast_axes if isinstance(node, View) else ()
    return any(not isinstance(axis.extent, int) or axis.extent > _SHORT for axis in axes)


def copy_outer_ops(graph: Graph) -> Graph:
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
