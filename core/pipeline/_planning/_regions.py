"""A graph as the planner will see it, inside its regions too, for the tools that report on it."""

from collections.abc import Container, Iterator

import attrs

from treadle.ir import Control, Graph, Node, Value
from treadle.pipeline._extensions import Context
from treadle.pipeline._planning._lowering import decompose_unaccepted, is_scheduled_whole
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
