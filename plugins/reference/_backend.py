"""Two devices that need no compiler: one evaluates the graph, and one interprets its kernels."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from treadle.ir import (
    Array,
    DeviceClass,
    DType,
    Kernel,
    NameSupply,
    Traits,
    format_kernel,
    interpret,
)
from treadle.runtime import Backend, Call, Device, Source


class _Interpreting(Device):
    @property
    def traits(self) -> Traits:
        return Traits(
            device_class=DeviceClass.CPU,
            max_threads=1024,
            local_bytes=64 * 1024,
            shuffles=True,
            mma=(DType.FLOAT16, DType.BFLOAT16),
        )


class GraphDevice(_Interpreting):
    """The oracle: unless it is given a pipeline, no pass touches the graph."""

    name = "reference"
    description = "NumPy, on the graph"
    default_pipeline = "minimal"
    runs_graphs = True


class KernelDevice(_Interpreting):
    name = "reference:kernels"
    description = "NumPy, on the kernels, with every access checked"
    runs_ir = True
    shares_host_memory = True

    def emit(self, kernel: Kernel, names: NameSupply) -> Source:
        return Source(names.fresh("kernel"), format_kernel(kernel))

    def allocate(self, nbytes: int) -> Array:
        return np.full(nbytes, 0xFF, np.uint8)  # NaN, so that a read before a write shows

    def mirror(self, array: Array, *, filled: bool) -> Array:
        memory = array.reshape(-1).view(np.uint8)
        if not filled:
            memory[:] = 0xFF
        return memory

    def launcher(self, calls: Sequence[Call], threads: int) -> Callable[[Sequence[Any]], None]:
        def launch(memory: Sequence[Any]) -> None:
            for call in calls:
                interpret(call.function, [memory[slot] for slot in call.slots], call.sizes)

        return launch

    def finish(self, results: Sequence[tuple[Any, Array]]) -> None:
        """Launches return when they are done, and write the caller's arrays directly."""

    def download(self, memory: Array, target: Array) -> None:
        target[:] = memory[: target.size]


class Reference(Backend):
    """NumPy interpreters of the graph and of its kernels."""

    name: ClassVar[str] = "reference"

    def devices(self) -> Sequence[Device]:
        return [GraphDevice(), KernelDevice()]
