"""Accept a matrix product with its epilogue, and choose the kernel for the device."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import Constant, DeviceClass, DType, Graph, Iota, Map, Traits, Value, View
from treadle.ops import MatMul
from treadle.pipeline import Candidate, Choice, Scheduler
from treadle.plugins.matmul._blocks import block_choices
from treadle.plugins.matmul._booleans import multiply_booleans
from treadle.plugins.matmul._cpu import cpu_choices
from treadle.plugins.matmul._gpu import gpu_choices
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._shallow import shallow_choices
from treadle.plugins.matmul._transposed import transposed
from treadle.plugins.matmul._vector._choices import read_once, vector_choices
from treadle.schedule import Group

_PROLOGUE = (Map, View, Iota, Constant)


def is_computed(group: Group, value: Value) -> bool:
    """Whether reading an element of the value takes more than a load."""
    producers = Graph(group.graph.inputs, (value,)).nodes
    return not all(isinstance(producer, View | Iota | Constant) for producer in producers)


@attrs.frozen
class TiledMatMul(Scheduler):
    """Micro-tiles over packed panels on a CPU, and over tiles in local memory on a GPU."""

    name: ClassVar[str] = "matmul"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or [type(node) for node in group.opaque] != [MatMul]:
            return "it is not one matmul with elementwise ops"
        (node,) = group.opaque
        problem, is_cpu = Problem(group, node), traits.device_class is DeviceClass.CPU
        if problem.dtype is DType.BOOL and not is_cpu:
            return "on a GPU, a product of booleans is a reduction"
        matrix = read_once(problem, traits) if is_cpu and problem.dtype is not DType.BOOL else None
        for side, operand in zip(("left", "right"), node.inputs, strict=True):
            if is_computed(group, operand):
                if side != matrix:
                    return "an operand would be computed again for each tile"
                if not all(isinstance(one, _PROLOGUE) for one in problem.producers(operand)):
                    return "its matrix is not computed by elementwise ops alone"
        return group.epilogue_refusal(node)

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        problem = Problem(group, node)
        if problem.dtype is DType.BOOL:
            yield Choice({}, lambda: [multiply_booleans(problem, traits)])
        elif traits.device_class is DeviceClass.CPU:
            yield from vector_choices(problem, traits)
            if not any(is_computed(group, operand) for operand in node.inputs):
                yield from shallow_choices(problem, traits)
                if exchanged := transposed(problem, traits):
                    first = next(cpu_choices(exchanged, traits))
                    yield Choice({"packing": "left"}, first.build)
                yield from block_choices(problem, traits)
                yield from cpu_choices(problem, traits)
        else:
            yield from gpu_choices(problem, traits)
