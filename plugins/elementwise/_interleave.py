"""Schedule the storing of complex numbers: one iteration computes both parts of an element."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import Interleave, KernelBuilder, Traits, flatten
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.elementwise._nest import Nest
from treadle.schedule import Elements, Group


@attrs.frozen
class Interleaved(Scheduler):
    """Two arrays stored side by side, with the producers of both fused."""

    name: ClassVar[str] = "interleave"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or [type(node) for node in group.opaque] != [Interleave]:
            return "it is not one interleave with elementwise producers"
        pairs = group.opaque[0].output()
        if any(pairs in node.inputs for node in group.graph.nodes):
            return "an interleave takes no epilogue"
        if any(y is not pairs and y.shape != pairs.shape[:-1] for y in group.graph.outputs):
            return "its outputs differ in shape"
        return None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        if node.types[0].size == 0:
            yield []
            return
        others = [value for value in group.graph.outputs if value.node is not node]
        builder, domain = KernelBuilder("interleave"), group.domain_of((*node.inputs, *others))
        offset = flatten(domain.dimensions, node.inputs[0].shape)
        with Nest(builder, group, traits, may_repeat=True).each_element(domain, [offset]) as at:
            elements = Elements(builder, group.sources)
            parts = [elements.get(plane, at) for plane in node.inputs]
            for value in others:
                builder.store(group.results[value][at], elements.get(value, at))
            for position, part in enumerate(parts):
                builder.store(group.results[node.output()][(*at, position)], part)
        yield [builder.finish()]
