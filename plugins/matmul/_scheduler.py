"""Accept a matrix product with its epilogue, and choose the kernel for the device."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import Constant, DeviceClass, Graph, Iota, Traits, View, flatten
from treadle.ops import MatMul
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.matmul._cpu import cpu_kernels
from treadle.plugins.matmul._gpu import gpu_kernel
from treadle.plugins.matmul._problem import Problem
from treadle.schedule import Group


@attrs.frozen
class TiledMatMul(Scheduler):
    """Register tiles over packed panels on a CPU, and over tiles in local memory on a GPU."""

    name: ClassVar[str] = "matmul"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or [type(node) for node in group.composites] != [MatMul]:
            return "it is not one matmul with elementwise ops"
        (node,) = group.composites
        producers = Graph(group.graph.inputs, node.inputs).nodes
        if not all(isinstance(producer, View | Iota | Constant) for producer in producers):
            return "an operand would be computed again for each tile"
        if len(group.domains) > 1 or group.graph.outputs[0].type.size != node.types[0].size:
            return "its outputs are not the size of the product"
        (domain,) = group.domains
        own = flatten(domain.dimensions, domain.values[0].shape)
        for value, indices, mask in domain.elements:
            if value.node is node and (mask or flatten(indices, value.shape) != own):
                return "its epilogue moves the elements of the product"
        return None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.composites
        assert isinstance(node, MatMul)
        problem = Problem(group, node)
        if traits.device_class is DeviceClass.CPU:
            yield cpu_kernels(problem, traits)
        else:
            yield [gpu_kernel(problem, traits)]
