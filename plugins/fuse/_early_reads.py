"""Copy the part of an array that is still needed after the array is updated.

In `row = x[0].copy(); x[0] = x[1]; x[1] = row`, the second update would read `row` from the old
`x`, since views are fused into their readers. The first would then have to copy all of `x`.
"""

import collections

import attrs

from treadle.ir import (
    Check,
    Constant,
    Fused,
    Gather,
    Graph,
    Iota,
    Map,
    Node,
    Scatter,
    Update,
    Value,
    View,
    fixed_values,
    nonnegative,
)

_MOST_SEARCHED = 64  # ops before an update, as many as a group may have


def copy_early_reads(graph: Graph) -> Graph:
    if not (late := _late_reads(graph)):
        return graph
    fixed, new = fixed_values(graph), dict[Value, Value]()
    for node in graph.nodes:
        made = node
        if node in late:
            made = Fused.cut(Graph(_arrays_read(node), node.outputs), fixed)
        made = made.with_inputs([new.get(value, value) for value in made.inputs])
        new.update(zip(node.outputs, made.outputs, strict=True))
    return attrs.evolve(graph, outputs=tuple(new.get(value, value) for value in graph.outputs))


def _late_reads(graph: Graph) -> set[Node]:
    """The small reads that might fuse with something that needs an update of their array."""
    # Sets of updates are the bits of an int, which keeps a long chain of them cheap.
    updates_of = collections.defaultdict[Value, int](int)
    updates = [node for node in graph.nodes if isinstance(node, Update | Scatter)]
    updates = [node for node in updates if not _is_stencil(node)]
    bits: dict[Node, int] = {node: 1 << number for number, node in enumerate(updates)}
    for update in updates:
        if not isinstance((base := _storage(update.base)).node, View | Iota | Constant):
            updates_of[base] |= bits[update]
    if not updates_of:
        return set()
    needed = collections.defaultdict[Node, int](int)  # the updates that must come before a node
    for node in graph.nodes:
        for value in node.inputs:
            needed[node] |= needed[value.node] | bits.get(value.node, 0)
    late, awaited = set[Node](), collections.defaultdict[Node, int](int)  # by a node's readers
    for node in reversed(graph.nodes):
        if isinstance(node, View | Gather):
            array = node.inputs[0]
            is_late = awaited[node] & updates_of[_storage(array)]
            if is_late and not nonnegative(node.types[0].size - array.type.size):
                late.add(node)
        can_fuse = isinstance(node, Map | View | Gather | Check) and node not in late
        for value in node.inputs:
            awaited[value.node] |= needed[node] | (awaited[node] if can_fuse else 0)
    return late


def _is_stencil(node: Update | Scatter) -> bool:
    """Whether it makes most of its base from other elements of that. The base then stays intact."""
    if not isinstance(node, Update):
        return False
    if not nonnegative(2 * node.value.type.size - node.base.type.size):
        return False
    pending, seen = [node.value.node], set[Node]()
    while pending and len(seen) < _MOST_SEARCHED:
        part = pending.pop()
        if isinstance(part, View) and part.source is node.base and part.indices != node.indices:
            return True
        if isinstance(part, Map) and part not in seen:
            seen.add(part)
            pending += [value.node for value in part.inputs]
    return False


def _storage(value: Value) -> Value:
    while isinstance(value.node, View) and value.node.is_reshape:
        value = value.node.source
    return value


def _arrays_read(node: Node) -> tuple[Value, ...]:
    """The node's operands, without the views and iotas that have no memory of their own."""
    found = []
    for value in node.inputs:
        while isinstance(value.node, View):
            value = value.node.source
        if not isinstance(value.node, Iota):
            found.append(value)
    return tuple(dict.fromkeys(found))
