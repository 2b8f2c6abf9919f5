"""Accept one Fourier op with the elementwise ops before and after it."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import DeviceClass, Gather, Graph, Interleave, Map, Traits
from treadle.ops import Fourier
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.matmul._fourier._cpu import cpu_kernel
from treadle.plugins.matmul._fourier._gpu import gpu_kernels
from treadle.plugins.matmul._fourier._passes import roots_kernel
from treadle.plugins.matmul._fourier._problem import Problem
from treadle.schedule import Group


@attrs.frozen
class FastFourier(Scheduler):
    """Short transforms by passes of butterflies, with the ops on each point before and after."""

    name: ClassVar[str] = "fourier"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        read = {value.node for node in group.graph.nodes for value in node.inputs}
        kinds = [type(n) for n in group.opaque if not isinstance(n, Interleave) or n in read]
        if group.reductions or kinds != [Fourier]:
            return "it is not one Fourier transform with elementwise ops"
        problem = _problem(group)
        size = problem.node.real.type.size
        for node in Graph(group.graph.inputs, problem.node.inputs).nodes:
            if isinstance(node, Map | Gather) and node.types[0].size not in (1, size, 2 * size):
                return "an operand is not computed once for each point"
        # A CPU has a whole transform at hand when it stores, and a GPU's thread only a point.
        pointwise = traits.device_class is not DeviceClass.CPU
        if not all(problem.can_store(value, pointwise=pointwise) for value in problem.results):
            return f"an output is not made from one {'point' if pointwise else 'transform'}"
        return None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        problem = _problem(group)
        if traits.device_class is DeviceClass.CPU:
            kernels = [cpu_kernel(problem, traits)]
        else:
            kernels = gpu_kernels(problem, traits)
        if any(problem.roots in kernel.parameters for kernel in kernels):
            kernels.insert(0, roots_kernel(problem.roots, traits))
        yield kernels


def _problem(group: Group) -> Problem:
    (node,) = (node for node in group.opaque if isinstance(node, Fourier))
    return Problem(group, node)
