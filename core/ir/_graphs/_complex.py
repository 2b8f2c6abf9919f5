"""The nodes that join and split complex numbers.

Other nodes may move complex values, but none computes on them: `treadle.ops` writes their
arithmetic out in real ops.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir._graphs._graph import Node, Value
from treadle.ir._graphs._primitives import Composite, Constant, Map, View
from treadle.ir._indices._addressing import at_most, axes_of
from treadle.ir._indices._index import Size, substitute
from treadle.ir._scalar import Op
from treadle.ir._types import Array, DType, TensorType


@attrs.frozen
class Complex(Node):
    """The complex numbers with these parts, which are both float32 or both float64."""

    name: ClassVar[str] = "complex"

    real: Value
    imag: Value

    def infer(self) -> tuple[TensorType, ...]:
        dtype = self.real.dtype
        if self.real.type != self.imag.type or dtype not in (DType.FLOAT32, DType.FLOAT64):
            raise IRError(f"cannot make complex numbers of {self.real.type} and {self.imag.type}")
        return (TensorType(dtype.complex, self.real.shape),)

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        result = np.empty(np.shape(operands[0]), self.types[0].dtype.numpy)
        result.real, result.imag = operands
        return [result]


@attrs.frozen
class Parts(Node):
    """The real and the imaginary parts of complex numbers, as two outputs."""

    name: ClassVar[str] = "parts"

    source: Value

    def infer(self) -> tuple[TensorType, ...]:
        if self.source.dtype.kind != "c":
            raise IRError(f"{self.source.type} is not complex, so it has no parts")
        return (TensorType(self.source.dtype.real, self.source.shape),) * 2

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        source = np.asarray(operands[0])
        return [source.real, source.imag]


@attrs.frozen
class Interleave(Composite):
    """Two real arrays stacked along a new last axis, which is how complex numbers are stored."""

    name: ClassVar[str] = "interleave"

    real: Value
    imag: Value

    def infer(self) -> tuple[TensorType, ...]:
        if self.real.type != self.imag.type or self.real.dtype.kind == "c":
            raise IRError(f"cannot interleave {self.real.type} and {self.imag.type}")
        return (TensorType(self.real.dtype, (*self.real.shape, 2)),)

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        return [np.stack(operands, -1)]

    def decompose(self) -> Sequence[Value]:
        axes = axes_of(self.types[0].shape)
        at = tuple(substitute(axis, {}) for axis in axes[:-1])
        true = Constant(TensorType(DType.BOOL, ()), b"\1").output()
        is_real = View(true, axes, (), at_most(axes[-1], 0)).output()
        parts = [View(plane, axes, at).output() for plane in self.inputs]
        return Map(Op.SELECT, (is_real, *parts)).outputs
