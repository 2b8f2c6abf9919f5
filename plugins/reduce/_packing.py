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
    BindIndex,
    DeviceClass,
    DType,
    IndexValue,
    KernelBuilder,
    Let,
    Literal,
    Map,
    Op,
    Temp,
    Traits,
    Var,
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
        if group.reductions or len(group.opaque) != 1:
            return "it is not one op with elementwise producers"
        if not isinstance(node := group.opaque[0], Compress):
            return "it is not a compress"
        producers = (n for n in group.graph.nodes if isinstance(n, Map) and n.types[0].shape)
        if any(producer.op not in node.quick_ops for producer in producers):
            return "one of its producers is worth a kernel that runs in vectors"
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
                builder.emit(BindIndex(free := Var(node.count), place, node.failure))
                builder.store(group.results[node.output()][free,], element)
            builder.emit(Assign(place, apply(Op.ADD, place, is_selected.cast(DType.INT64))))
        builder.check(apply(Op.EQ, place, count), node.failure.message)
        yield [builder.finish()]
