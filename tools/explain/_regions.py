"""Find the launched nodes of a graph inside its loops, branches and stages, and what they read."""

from collections.abc import Container, Iterator

import attrs

from treadle.ir import BindSize, Control, Graph, HostCall, Node, Value, View
from treadle.pipeline import Context, decompose_unaccepted
from treadle.pipeline._planning._lowering import is_scheduled_whole
from treadle.pipeline._planning._order import readers_first


def as_planned(graph: Graph, context: Context) -> Graph:
    """The graph with the very nodes that the planner will launch, each in only one body."""
    seen: set[Graph] = set()

    def visit(body: Graph) -> Graph:
        if body in seen:
            body = body.rewrite(lambda _: None, [_twin(value) for value in body.inputs])
        seen.add(body)
        return decompose_unaccepted(body, context).rewrite(enter)

    def enter(node: Node) -> tuple[Value, ...] | None:
        if not isinstance(node, Control) or is_scheduled_whole(node, context):
            return None
        return node.with_bodies([visit(body) for body in node.bodies]).outputs

    return visit(graph)


def _twin(value: Value) -> Value:
    return attrs.evolve(value.node).output()


def walk_planned(graph: Graph, placed: Container[Node]) -> Iterator[tuple[Node, Graph]]:
    """Each node with its graph, in the planner's order. A region that is one kernel stays shut."""
    for node in readers_first(graph):
        yield node, graph
        if isinstance(node, Control) and node not in placed:
            for body in node.bodies:
                yield from walk_planned(body, placed)


class Sources:
    """Follows a value through reshapes and regions, to the launches and inputs that it is from.

    A loop's carried value counts as its first one, so that every edge points forward.
    """

    def __init__(self, graph: Graph, launched: Container[Node]) -> None:
        self._launched = launched
        self._outer = {
            inner: outer
            for node, _ in walk_planned(graph, launched)
            if isinstance(node, Control)
            for body in node.bodies
            for inner, outer in zip(body.inputs, node.arguments, strict=True)
        }

    def of(self, *values: Value) -> list[Value]:
        found: dict[Value, bool] = {}
        pending = [*reversed(values)]
        while pending:
            if (value := pending.pop()) not in found:
                earlier = self._behind(value)
                found[value] = not earlier
                pending += reversed(earlier)
        return [value for value, is_source in found.items() if is_source]

    def _behind(self, value: Value) -> list[Value]:
        node = value.node
        if value in self._outer:
            return [self._outer[value]]
        if node in self._launched or isinstance(node, HostCall):
            return []
        if isinstance(node, View | BindSize):
            return [*node.inputs]
        bodies = node.bodies if isinstance(node, Control) else ()
        return [body.outputs[value.index] for body in bodies]
