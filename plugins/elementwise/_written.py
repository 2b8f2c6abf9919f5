"""Launch a hand-written kernel, after kernels that lay out its operands and clear its results."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import Buffer, Gather, Kernel, KernelCall, Map, Traits, Value
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.elementwise._elementwise import fill, rebind
from treadle.schedule import Group


@attrs.frozen
class HandWritten(Scheduler):
    """A kernel as its author wrote it. Nothing fuses into it."""

    name: ClassVar[str] = "hand-written"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or [type(node) for node in group.opaque] != [KernelCall]:
            return "it is not one hand-written kernel"
        computes = any(isinstance(n, Map | Gather) and n.types[0].shape for n in group.graph.nodes)
        if computes or any(value.node not in group.opaque for value in group.graph.outputs):
            return "nothing fuses into a hand-written kernel"
        return None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        assert isinstance(node, KernelCall)
        kernels: list[Kernel] = []

        def filled(buffer: Buffer, value: Value) -> Buffer:
            kernels.extend(fill(group, buffer, value, traits))
            return buffer

        buffers = {
            buffer: group.sources.get(value) or filled(buffer, value)
            for buffer, value in zip(node.sources, node.operands, strict=True)
        }
        for buffer, value in zip(node.results, node.outputs, strict=True):
            zeros = ops.broadcast_to(ops.constant(0, value.dtype), value.shape)
            buffers[buffer] = filled(group.results.get(value, buffer), zeros)
        yield [*kernels, rebind(node.kernel, buffers)]
