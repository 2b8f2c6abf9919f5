"""A whole function as one group, with the steps that its user chose."""

from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle.ir import Composite, Constant, Fused, Graph, Node, Value
from treadle.schedule._steps import Step


@attrs.frozen
class Scheduled(Fused):
    """A group that no pass changes and no scheduler sees."""

    name: ClassVar[str] = "scheduled"

    steps: tuple[Step, ...]


def _decompose(node: Node) -> Sequence[Value] | None:
    if not isinstance(node, Composite):
        return None
    inputs = tuple(dict.fromkeys(node.inputs))
    return Graph(inputs, tuple(node.decompose())).rewrite(_decompose).outputs


def as_one_group(graph: Graph, steps: Sequence[Step]) -> tuple[Graph, Fused]:
    """The graph in primitives, all inside one node that compiles by these steps; and that node.

    No graph pass changes the node, and no scheduler sees it.
    """
    graph = graph.rewrite(_decompose)
    tables = [n.output() for n in graph.nodes if isinstance(n, Constant) and n.types[0].size != 1]
    results = tuple(dict.fromkeys(graph.outputs))
    group = Fused.cut(Graph((*graph.inputs, *tables), results), frozenset())
    node = Scheduled(group.body, group.operands, tuple(steps))
    outputs = tuple(node.output(results.index(value)) for value in graph.outputs)
    return attrs.evolve(graph, outputs=outputs), node
