"""Look inside loops, branches and stages: list their nodes, rewrite them, or watch them run."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from treadle.ir import Array, Control, Graph, Node, Size, Value

Sizes: TypeAlias = Mapping[Size, int]
Step: TypeAlias = Callable[[Node, Sequence[Array], Sizes], Sequence[Array]]
"""Gives a node's results, from its operands and the sizes that are known there."""
Watch: TypeAlias = Callable[[Node, Sequence[Array], Sizes], None]
"""Hears of a node each time before it runs. It may raise, to stop the evaluation."""


def bodies_of(node: Node) -> tuple[Graph, ...]:
    return node.bodies if isinstance(node, Control) else ()


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The graph's nodes, each followed by those of its bodies. A fusion group counts as one."""
    for node in graph.nodes:
        yield node
        for body in bodies_of(node):
            yield from all_nodes(body)


def rewrite_all(graph: Graph, rule: Callable[[Node], Sequence[Value] | None]) -> Graph:
    """`Graph.rewrite`, in the bodies too."""

    def enter(node: Node) -> Sequence[Value] | None:
        if isinstance(node, Control) and node.bodies:
            return node.with_bodies([rewrite_all(body, rule) for body in node.bodies]).outputs
        return rule(node)

    return graph.rewrite(enter)


def _evaluate(node: Node, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
    return node.evaluate(operands, sizes)


@attrs.frozen(eq=False, kw_only=True)
class _Stepped(Graph):
    step: Step
    watch: Watch | None
    shut: Container[Node]
    _regions: dict[Control, Control] = attrs.field(init=False, factory=dict)

    def evaluate(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        if self.watch and not self.nodes and self.inputs:  # or a loop of it could not be stopped
            self.watch(self.inputs[0].node, (), sizes)
        return self._walk(inputs, functools.partial(self._visit, sizes))

    def _visit(self, sizes: Sizes, node: Node, operands: list[Array]) -> Sequence[Array]:
        if self.watch:
            self.watch(node, operands, sizes)
        if not isinstance(node, Control) or node in self.shut:
            return self.step(node, operands, sizes)
        if node not in self._regions:
            bodies = [stepped(body, self.step, self.watch, self.shut) for body in node.bodies]
            self._regions[node] = node.with_bodies(bodies)
        return self._regions[node].evaluate(operands, sizes)


def stepped(
    graph: Graph, step: Step = _evaluate, watch: Watch | None = None, shut: Container[Node] = ()
) -> Graph:
    """The same graph, but its `evaluate` calls `watch` and `step`, in the bodies too.

    A region goes to `step` whole only if it is in `shut`.
    """
    return _Stepped(graph.inputs, graph.outputs, graph.sizes, step=step, watch=watch, shut=shut)


def spied(
    region: Control, hear: Callable[[Graph, Sequence[Array], Sizes], None], watch: Watch
) -> Control:
    """The same region, but `hear` gets a body with its inputs each time before that runs."""

    def spy(body: Graph) -> Graph:
        watched = stepped(body, watch=watch)

        class Spied(Graph):
            def evaluate(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
                hear(body, inputs, sizes)
                return watched.evaluate(inputs, sizes)

        return Spied(body.inputs, body.outputs, body.sizes)

    return region.with_bodies([spy(body) for body in region.bodies])
