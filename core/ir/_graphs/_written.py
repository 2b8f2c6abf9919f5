"""A kernel that was written by hand, as a node of a graph."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir._failure import reported_error
from treadle.ir._graphs._graph import Value
from treadle.ir._graphs._primitives import Opaque
from treadle.ir._indices._addressing import evaluate_index
from treadle.ir._indices._index import Size
from treadle.ir._indices._overflow import kernel_bound, require_64_bits
from treadle.ir._kernels._expr import Buffer
from treadle.ir._kernels._interpreter import interpret
from treadle.ir._kernels._kernel import Kernel
from treadle.ir._kernels._walk import failures_of, kernel_sizes, written_buffers
from treadle.ir._types import Array, TensorType
from treadle.ir._verify import verify_kernel


@attrs.frozen
class KernelCall(Opaque):
    """A kernel that reads the operands as `sources` and writes `results`, which start as zeros."""

    name: ClassVar[str] = "kernel"

    kernel: Kernel
    sources: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    operands: tuple[Value, ...]

    def infer(self) -> tuple[TensorType, ...]:
        label = f"kernel {self.kernel.label!r}"
        try:
            verify_kernel(self.kernel)
        except IRError as error:
            raise IRError(f"{label} is malformed: {error}") from None
        if [v.type for v in self.operands] != [TensorType(b.dtype, b.shape) for b in self.sources]:
            raise IRError(f"the operands of {label} do not match its buffers")
        if not set(self.kernel.parameters) <= {*self.sources, *self.results}:
            raise IRError(f"{label} uses a global buffer that it neither takes nor returns")
        if not set(self.sources).isdisjoint({*written_buffers(self.kernel.body), *self.results}):
            raise IRError(f"{label} writes or returns an argument; give it an output instead")
        return tuple(TensorType(buffer.dtype, buffer.shape) for buffer in self.results)

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        require_64_bits(kernel_bound(self.kernel), sizes)
        arrays = dict(zip(self.sources, map(np.ascontiguousarray, operands), strict=True))
        for buffer in self.results:
            shape = [evaluate_index(extent, sizes) for extent in buffer.shape]
            arrays[buffer] = np.zeros(shape, buffer.dtype.numpy)
        word = np.zeros(1, np.int64)
        memory = [arrays[buffer].reshape(-1).view(np.uint8) for buffer in self.kernel.parameters]
        if evaluate_index(self.kernel.group_count, sizes):
            interpret(self.kernel, [*memory, word], [sizes[s] for s in kernel_sizes(self.kernel)])
        if word[0]:
            raise reported_error(int(word[0]), failures_of(self.kernel))
        return [arrays[buffer] for buffer in self.results]
