"""Find the values and sizes that a graph's outputs depend on, through all its regions at once.

Marks spread backwards from the outputs, into bodies and out of them again. Each value is marked
once, so the work is linear however deep the regions nest, and a carried value that feeds only
itself is never reached.
"""

from collections.abc import Iterable

import attrs

from treadle.ir import (
    Cond,
    Control,
    Graph,
    Index,
    Loop,
    Node,
    Size,
    Stage,
    Value,
    sizes_in,
    sizes_of,
)


@attrs.define(eq=False)
class Uses:
    """What is used in one graph. A body that two regions share has one of these for each."""

    graph: Graph
    region: Control | None = None
    outer: "Uses | None" = None
    values: set[Value] = attrs.Factory(set)
    sizes: set[Size] = attrs.Factory(set)
    nodes: set[Node] = attrs.Factory(set)
    bodies: dict[Node, list["Uses"]] = attrs.Factory(dict)
    positions: dict[Value, int] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.positions = {value: k for k, value in enumerate(self.graph.inputs)}


def find_uses(graph: Graph) -> Uses:
    uses = Uses(graph)
    _Marker().spread(uses)
    return uses


def is_witness(value: Value, graph: Graph) -> bool:
    """Whether a value has an extent that only a stage of the graph can know."""
    return any(not sizes_in(extent).issubset(graph.sizes) for extent in value.shape)


class _Marker:
    def __init__(self) -> None:
        self._pending: list[tuple[Uses, Value]] = []
        self._choices: list[tuple[Uses, list[Value]]] = []  # one value of each list must stay

    def spread(self, uses: Uses) -> None:
        self._pending += [(uses, value) for value in uses.graph.outputs]
        while self._pending or self._choices:
            if self._pending:
                self._mark(*self._pending.pop())
                continue
            body, choices = self._choices.pop()
            if body.values.isdisjoint(choices):
                self._mark(body, min(choices, key=lambda value: value.type.size != 0))

    def _mark(self, uses: Uses, value: Value) -> None:
        if value in uses.values:
            return
        uses.values.add(value)
        self._mark_indices(uses, value.shape)
        if value in uses.positions:
            self._mark_operand(uses, uses.positions[value])
            return
        node = value.node
        if node not in uses.nodes:
            uses.nodes.add(node)
            self._mark_node(uses, node)
        for body in uses.bodies.get(node, ()):
            side = body.graph.inputs if isinstance(node, Loop) else body.graph.outputs
            self._pending.append((body, side[value.index]))

    def _mark_operand(self, body: Uses, position: int) -> None:
        if body.region and body.outer:
            self._pending.append((body.outer, body.region.arguments[position]))
        if isinstance(body.region, Loop) and position < len(body.graph.outputs):
            self._pending.append((body, body.graph.outputs[position]))

    def _mark_node(self, uses: Uses, node: Node) -> None:
        """What the node needs for any of its results."""
        if not isinstance(node, Loop | Cond | Stage):
            self._pending += [(uses, operand) for operand in node.inputs]
            self._mark_indices(uses, node.needs if isinstance(node, Control) else sizes_of(node))
            return
        bodies = uses.bodies[node] = [Uses(body, node, uses) for body in node.bodies]
        if isinstance(node, Cond):
            self._pending.append((uses, node.condition))
        elif isinstance(node, Loop):
            self._mark_indices(uses, [node.trips or 0])
            if node.tested:
                self._pending.append((bodies[0], node.body.inputs[0]))
        else:
            self._mark_indices(bodies[0], [one.index for one in node.requirements])
            self._keep_order(bodies[0], node, uses.graph)

    def _keep_order(self, body: Uses, stage: Stage, outer: Graph) -> None:
        """A stage relies on the requirements of the stages before it, so it must still follow."""
        links: dict[Node, list[Value]] = {}
        for inner, operand in zip(stage.body.inputs, stage.operands, strict=True):
            if isinstance(operand.node, Stage) and is_witness(operand, outer):
                links.setdefault(operand.node, []).append(inner)
        self._choices += [(body, inputs) for inputs in links.values()]

    def _mark_indices(self, uses: Uses, indices: Iterable[Index]) -> None:
        found = {size for index in indices for size in sizes_in(index)} - uses.sizes
        for size in uses.graph.sizes if found else ():
            if size in found:
                self._mark_size(uses, size)

    def _mark_size(self, uses: Uses, size: Size) -> None:
        uses.sizes.add(size)
        if uses.outer is None:
            return
        if size in uses.outer.graph.sizes:
            self._mark_indices(uses.outer, [size])
        elif givers := [value for value in uses.graph.inputs if size in value.shape]:
            self._choices.append((uses, givers))
