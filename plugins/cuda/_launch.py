"""What a GPU and its emulator have in common: traits, source, launch geometry and arguments."""

import contextlib
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import BackendError
from treadle.ir import DeviceClass, DType, Kernel, NameSupply, Traits
from treadle.plugins.cfamily import emit_kernel
from treadle.plugins.cuda._dialect import CudaC
from treadle.runtime import Call, Device, Source

_MAX_GROUPS = 2**31 - 1  # along the grid's x, the only axis that kernels use


class CudaMachine(Device):
    """Its functions are called as CuPy's are: with a grid, a block and a tuple of arguments."""

    architecture = "sm_80"

    @property
    def capability(self) -> int:
        """90 for sm_90 and for sm_90a."""
        return int(self.architecture.strip(string.ascii_lowercase + "_"))

    @property
    def traits(self) -> Traits:
        return Traits(
            device_class=DeviceClass.GPU,
            max_threads=1024,
            local_bytes=48 * 1024,
            shuffles=True,
            mma=(DType.FLOAT16, DType.BFLOAT16) if self.capability >= 80 else (),
        )

    def emit(self, kernel: Kernel, names: NameSupply) -> Source:
        return emit_kernel(kernel, names, CudaC())

    def launching(self) -> contextlib.AbstractContextManager[object]:
        """What must be held while kernels start."""
        raise NotImplementedError

    def launcher(self, calls: Sequence[Call], threads: int) -> Callable[[Sequence[Any]], None]:
        for call in calls:
            if call.groups > _MAX_GROUPS:
                raise BackendError(
                    f"a kernel needs {call.groups} blocks, and a CUDA grid holds at most"
                    f" {_MAX_GROUPS}. Split the work into smaller calls."
                )
        # CuPy checks no argument against its parameter, so each size is given its width here.
        steps = [(call, tuple(map(np.int64, call.sizes))) for call in calls]

        def launch(memory: Sequence[Any]) -> None:
            with self.launching():
                for call, sizes in steps:
                    buffers = [memory[slot] for slot in call.slots]
                    call.function((call.groups,), (call.threads,), (*buffers, *sizes))

        return launch
