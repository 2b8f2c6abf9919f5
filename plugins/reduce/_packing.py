"""Schedule `x[mask]` on a CPU as one pass, with no branch on the mask.

Every element is stored at the next free place, and only a selected one moves that place on. So a
mask that is true at random costs no more than any other.
"""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import (
    Assign,
    Constant,
    DeviceClass,
    DType,
    IndexValue,
    Iota,
    KernelBuilder,
    Let,
    Literal,
    Op,
    Temp,
    Traits,
    View,
    apply,
)
from treadle.ops import Compress
from treadle.pipeline import Candidate, Scheduler
from treadle.schedule import Elements, Group


@attrs.frozen
class Packing(Scheduler):
    """A selection of single elements by a mask, on one thread of a CPU."""

    name: ClassVar[str] = "compress"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        computing = [n for n in group.graph.nodes if not isinstance(n, View | Iota | Constant)]
        if len(computing) != 1 or not isinstance(node := computing[0], Compress):
            return "it is not one compress of views"  # its loop could not run a map in vectors
        if node.source.shape != node.mask.shape or group.graph.outputs != node.outputs:
            return "it selects whole slices, or has other outputs"
        return "one thread of a GPU is too slow" if traits.device_class is DeviceClass.GPU else None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,), builder = group.opaque, KernelBuilder("compress")
        assert isinstance(node, Compress)
        place, count = Temp(DType.INT64, 1), IndexValue(node.count)
        builder.emit(Let(place, Literal(0, DType.INT64)))
        with contextlib.ExitStack() as loops:
            at = tuple(loops.enter_context(builder.loop(extent)) for extent in node.mask.shape)
            elements = Elements(builder, group.sources)
            element, is_selected = elements.get(node.source, at), elements.get(node.mask, at)
            with builder.when(place < count):  # it holds until the last selected element
                target = group.results[node.output()][builder.index(place, node.count),]
                builder.store(target, element)
            builder.emit(Assign(place, apply(Op.ADD, place, is_selected.cast(DType.INT64))))
        builder.check(apply(Op.EQ, place, count), node.failure.message)
        yield [builder.finish()]
