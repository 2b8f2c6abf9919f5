"""Accept attention with its epilogue, and choose the kernel for the device."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import Constant, DeviceClass, Graph, Iota, Map, Op, Traits, Value, View
from treadle.ops import Attention
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.attention._cpu import cpu_choices
from treadle.plugins.attention._gpu import gpu_choices, tilings
from treadle.plugins.attention._problem import Problem
from treadle.schedule import Group

_WIDEST = 512  # of a head. Beyond it a tile of queries no longer stays in cache
_SCALINGS = (Op.MUL, Op.DIV, Op.CAST)


def _is_costly(group: Group, values: tuple[Value, ...], cheap: tuple[Op, ...]) -> bool:
    """Whether reading an element takes more than loads, cheap ops, and ops on scalars."""
    return not all(
        isinstance(node, View | Iota | Constant)
        or (isinstance(node, Map) and (node.op in cheap or not node.types[0].shape))
        for node in Graph(group.graph.inputs, values).nodes
    )


@attrs.frozen
class TiledAttention(Scheduler):
    """A tile of queries takes the keys a block at a time, so no buffer holds all the scores."""

    name: ClassVar[str] = "attention"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or [type(node) for node in group.opaque] != [Attention]:
            return "it is not one attention with elementwise ops"
        (node,) = group.opaque
        assert isinstance(node, Attention)
        for extent in (node.queries.shape[-1], node.values.shape[-1]):
            if not isinstance(extent, int) or not 0 < extent <= _WIDEST:
                return f"its heads must have a constant size from 1 to {_WIDEST}"
        if traits.device_class is DeviceClass.GPU and not tilings(Problem(group, node), traits):
            return "its heads do not fit in local memory"
        if _is_costly(group, node.inputs[:3], _SCALINGS) or _is_costly(group, node.extras, ()):
            return "an operand would be computed again for each tile"
        return group.epilogue_refusal(node)

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        assert isinstance(node, Attention)
        choices = cpu_choices if traits.device_class is DeviceClass.CPU else gpu_choices
        yield from choices(Problem(group, node), traits)
