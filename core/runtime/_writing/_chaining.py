"""Let the readers of an argument's new contents read them from the argument.

In `m = 0.9 * m + g; p -= m`, the new `m` has two readers, its store and the new `p`. It would need
an array of its own, and a copy from there. If `p` reads the stored `m`, both are computed in place.
"""

from collections.abc import Mapping

from treadle.ir import Graph, Map, Node, Update, Value


def read_after_writing(graph: Graph, count: int) -> Graph:
    """The graph, whose last `count` outputs are the final contents of arguments."""
    readers: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for value in node.inputs:
            readers.setdefault(value, []).append(node)
    stores: dict[Value, Update] = {}
    for output in graph.outputs[len(graph.outputs) - count :]:
        if isinstance(store := output.node, Update) and _can_go_first(store, graph, readers):
            stores.setdefault(store.value, store)
    if not stores:
        return graph
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        if node.outputs and node.outputs[0] not in new:
            copy = node.with_inputs([new.get(value, value) for value in node.inputs])
            new.update(zip(node.outputs, copy.outputs, strict=True))
        if node.outputs and (update := stores.get(value := node.outputs[0])):
            stored = update.with_inputs([update.base, new[value]]).output()
            new[value] = new[update.output()] = stored
    return Graph(graph.inputs, tuple(new.get(v, v) for v in graph.outputs), graph.sizes)


def _can_go_first(store: Update, graph: Graph, readers: Mapping[Value, list[Node]]) -> bool:
    """Whether it replaces a whole argument, whose old contents serve only to compute the new."""
    old, new = store.base, store.value
    if not isinstance(new.node, Map) or len(readers[new]) < 2 or new in graph.outputs:
        return False
    is_whole = old.shape == new.shape and store.indices == tuple(a + 0 for a in store.axes)
    if old not in graph.inputs or not is_whole:
        return False
    pending, seen = [old], {old, new}
    while pending:
        for node in readers.get(pending.pop(), ()):
            if node is store:
                continue
            if not isinstance(node, Map) or node.output() in graph.outputs:
                return False
            if node.output() not in seen:
                seen.add(node.output())
                pending.append(node.output())
    return True
