"""Schedule the storing of complex numbers: one iteration computes both parts of an element."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import attrs

from treadle.ir import Interleave, KernelBuilder, Traits, Update, Value, flatten
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.elementwise._nest import Nest
from treadle.plugins.elementwise._update import is_whole, reading
from treadle.schedule import Elements, Group, Provider


@attrs.frozen
class Interleaved(Scheduler):
    """Two arrays stored side by side, with the producers of both fused.

    They may replace all of an array in place, as in `z *= w`.
    """

    name: ClassVar[str] = "interleave"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        kinds = [type(node) for node in group.opaque]
        if kinds == [Interleave, Update] and not group.reductions:
            return None if _replaced(group) else "its update cannot be done pair by pair in place"
        if group.reductions or kinds != [Interleave]:
            return "it is not one interleave with elementwise producers"
        pairs = group.opaque[0].output()
        if any(pairs in node.inputs for node in group.graph.nodes):
            return "an interleave takes no epilogue"
        if any(y is not pairs and y.shape != pairs.shape[:-1] for y in group.graph.outputs):
            return "its outputs differ in shape"
        return None

    def inherits(self, group: Group) -> Mapping[Value, Value]:
        base = _replaced(group)
        return {group.graph.outputs[0]: base} if base else {}

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        node, last = group.opaque[0], group.opaque[-1]
        if node.types[0].size == 0:
            yield []
            return
        others = [value for value in group.graph.outputs if value.node is not last]
        result = group.results[last.output()]
        providers: dict[Value, Provider] = {**group.sources}
        if base := _replaced(group):
            providers[base] = reading(result, base)
        builder, domain = KernelBuilder("interleave"), group.domain_of((*node.inputs, *others))
        offset = flatten(domain.dimensions, node.inputs[0].shape)
        nest = Nest(builder, group, traits, may_repeat=base is None)
        with nest.each_element(domain, [offset]) as at:
            elements = Elements(builder, providers)
            parts = [builder.let(elements.get(plane, at)) for plane in node.inputs]
            for value in others:
                builder.store(group.results[value][at], elements.get(value, at))
            for position, part in enumerate(parts):
                builder.store(result[(*at, position)], part)
        yield [builder.finish()]


def _replaced(group: Group) -> Value | None:
    """The input that the pairs replace whole, if each of them reads only its own pair of it."""
    node, update = group.opaque[0], group.opaque[-1]
    if not isinstance(update, Update) or group.graph.outputs != update.outputs:
        return None
    if update.value.node is not node or update.base not in group.sources or not is_whole(update):
        return None
    domain, shape = group.domain_of(node.inputs), node.inputs[0].shape
    own = flatten(domain.dimensions, shape)
    reads = (element for element in domain.elements if element.value is update.base)
    return update.base if all(flatten(read.indices[:-1], shape) == own for read in reads) else None
