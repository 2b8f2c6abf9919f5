"""The `raise-loops` pass. It tries each nest as a whole, and then the loops inside it."""

from collections.abc import Collection, Sequence
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import (
    Control,
    DeviceClass,
    Graph,
    Loop,
    Size,
    Stage,
    Update,
    Value,
    View,
    fixed_values,
    nested_nodes,
    sizes_in,
    staged,
)
from treadle.pipeline import Context, GraphPass
from treadle.plugins.loops._dependence._solver import Facts
from treadle.plugins.loops._raising._builder import StaysError, fresh_inputs
from treadle.plugins.loops._raising._costs import Estimates, check_memory, steps_of
from treadle.plugins.loops._raising._flags import with_masks
from treadle.plugins.loops._raising._products import with_products
from treadle.plugins.loops._raising._straight import Region
from treadle.plugins.loops._raising._trips import Raiser

_LEAST_ELEMENTS = 16  # fewer do not repay the masks and the last step of a reduction in vectors
_MOST_CARRIED = 1 << 15  # elements of a batch that an inner loop carries through the cache


@attrs.frozen
class RaiseLoops(GraphPass):
    """Replace each loop whose trips are independent by ops on whole arrays."""

    name: ClassVar[str] = "raise-loops"
    before: ClassVar[tuple[str, ...]] = ("treadle/fuse",)
    enters_bodies: ClassVar[bool] = True

    def run(self, graph: Graph, context: Context) -> Graph:
        raised = _Walk(context).graph(graph, _Place())
        return graph if raised is graph else staged(raised)  # which marks what no trip changes


@attrs.frozen
class _Place:
    """What the regions around a graph say about it."""

    facts: Facts = ()
    estimates: Estimates = attrs.Factory(Estimates)
    regular: frozenset[Size] | None = None
    """Inside a loop that stays, the sizes that its data does not decide. None outside any loop."""

    def inside(self, node: Control, sizes: Sequence[Size]) -> "_Place":
        if isinstance(node, Stage):
            return attrs.evolve(self, facts=(*self.facts, *(r.index for r in node.requirements)))
        if not isinstance(node, Loop):
            return self
        regular = frozenset(sizes) if self.regular is None else self.regular
        if node.trips is None:
            return attrs.evolve(self, regular=regular)
        counters = dict(self.estimates.counters)
        if sizes_in(node.trips) <= counters.keys():
            counters[node.counter] = self.estimates.extent(node.trips) // 2
        if sizes_in(node.trips) <= regular:
            regular |= {node.counter}
        return _Place((*self.facts, node.trips - 1 - node.counter), Estimates(counters), regular)


class _Walk:
    def __init__(self, context: Context) -> None:
        self._context, self._raiser = context, Raiser()

    def graph(self, graph: Graph, place: _Place) -> Graph:
        if not any(isinstance(node, Control) and node.bodies for node in graph.nodes):
            return graph
        fixed, new = fixed_values(graph), {value: value for value in graph.inputs}
        for node in graph.nodes:
            operands, reason = [new[value] for value in node.inputs], None
            if isinstance(node, Loop):
                try:
                    region = self._raised(node, place, fixed)
                except StaysError as refusal:
                    reason = str(refusal)
                else:
                    results = _placed(region, operands, graph.sizes)
                    new.update(zip(node.outputs, results, strict=True))
                    continue
            made = node.with_inputs(operands)
            if isinstance(made, Control) and made.bodies:
                inside = place.inside(made, graph.sizes)
                bodies = tuple(self.graph(body, inside) for body in made.bodies)
                made = made if bodies == made.bodies else made.with_bodies(bodies)
            if reason:
                self._context.note(f"a loop stays, since {reason}")
            new.update(zip(node.outputs, made.outputs, strict=True))
        outputs = tuple(new[value] for value in graph.outputs)
        return graph if outputs == graph.outputs else attrs.evolve(graph, outputs=outputs)

    def _raised(self, loop: Loop, place: _Place, fixed: Collection[Value]) -> Region:
        """The loop as whole-array ops, if that is both right and better."""
        estimates, in_loop = place.estimates, place.regular is not None
        if place.regular is not None and not sizes_in(loop.trips or 0) <= place.regular:
            raise StaysError("the data decides its trips anew in each trip of the loop around it")
        region = self._raiser.raised(loop, place.facts, may_split=not _has_loops(loop.body))
        graph = region.graph.rewrite(lambda _: None, fresh_inputs(loop.operands, fixed))
        graph = with_products(with_masks(graph), estimates)
        on_gpu = self._context.traits.device_class is DeviceClass.GPU
        has_product = any(isinstance(node, ops.MatMul) for node in graph.nodes)
        if region.is_padded and not (has_product or on_gpu):
            raise StaysError("an extent follows the counter, and padding pays only in a product")
        if in_loop and estimates.largest_op(graph) < _LEAST_ELEMENTS:
            raise StaysError("it is too short for vectors")
        if region.requirements and set(graph.outputs) <= set(graph.inputs):
            raise StaysError("it only tests its requirements")
        check_memory(graph, estimates)
        for node in nested_nodes(graph):
            if isinstance(node, Loop):
                check_memory(node.body, estimates)
                _check_batch(loop, node, estimates)
        return attrs.evolve(region, graph=graph)


def _has_loops(graph: Graph) -> bool:
    return any(isinstance(node, Loop) for node in nested_nodes(graph))


def _check_batch(outer: Loop, inner: Loop, estimates: Estimates) -> None:
    """An inner loop gains from a batch if it then writes rows for columns, within the cache.

    Otherwise it is better to give each thread whole trips, whose scalars stay in registers.
    """
    if not any(isinstance(node, Update) for node in nested_nodes(inner.body)):
        raise StaysError("an inner loop must stay, and writes no columns that could be rows")
    accesses = (node for node in nested_nodes(outer.body) if isinstance(node, View | Update))
    if any(steps_of(node, outer.counter)[0] > 1 for node in accesses):
        raise StaysError("an inner loop must stay, and neighbouring trips lie far apart in memory")
    if not _LEAST_ELEMENTS <= estimates.largest_op(inner.body) <= _MOST_CARRIED:
        raise StaysError("an inner loop must stay, and a batch would not suit the cache")


def _placed(region: Region, operands: Sequence[Value], sizes: Sequence[Size]) -> Sequence[Value]:
    """The region's results from these operands. A stage tests its requirements first."""
    graph = region.graph
    if not region.requirements:
        return graph.rewrite(lambda _: None, operands).outputs
    results = dict(zip(graph.inputs, operands, strict=True))
    made = tuple(dict.fromkeys(value for value in graph.outputs if value not in results))
    stage = Stage(Graph(graph.inputs, made, tuple(sizes)), tuple(operands), region.requirements)
    results.update(zip(made, stage.outputs, strict=True))
    return [results[value] for value in graph.outputs]
