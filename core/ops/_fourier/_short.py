"""The op that every Fourier transform is made of: many short transforms side by side."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir import Array, Composite, DType, Op, Size, TensorType, Value
from treadle.ops._fourier._planes import Planes, roots_of_unity
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import expand_dims, swap_axes, view


@attrs.frozen
class Fourier(Composite):
    """`numpy.fft.fft` along an axis of constant length, on real and imaginary parts.

    It is meant to be short, and to have small prime factors. `fft` makes any other from such ones.
    """

    name: ClassVar[str] = "fourier"

    real: Value
    imag: Value
    axis: int

    @property
    def length(self) -> int:
        length = self.real.shape[self.axis]
        assert isinstance(length, int)
        return length

    def infer(self) -> tuple[TensorType, ...]:
        type_ = self.real.type
        if type_ != self.imag.type or type_.dtype not in (DType.FLOAT32, DType.FLOAT64):
            raise IRError(f"{type_} and {self.imag.type} cannot be the parts of a transform")
        length = type_.shape[self.axis] if 0 <= self.axis < len(type_.shape) else 0
        if not isinstance(length, int) or length < 1:
            raise IRError(f"axis {self.axis} of {type_} has no constant, positive length")
        return type_, type_

    def decompose(self) -> Sequence[Value]:
        """The definition: a product with a square matrix."""
        length, dtype = self.length, self.real.dtype
        matrix = roots_of_unity(length, [length], lambda k: k, dtype).map(
            lambda part: view(part, [length, length], lambda at: [at[0] * at[1] % length])
        )
        rows = Planes(self.real, self.imag).map(
            lambda part: expand_dims(swap_axes(part, self.axis, -1), [-2])
        )
        sums = rows.times(matrix).map(lambda terms: reduce(Fold(Op.ADD), terms, [-1]))
        return sums.map(lambda part: swap_axes(part, self.axis, -1))

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        signal = np.empty(operands[0].shape, np.complex128)
        signal.real, signal.imag = operands
        with np.errstate(all="ignore"):
            spectrum = np.fft.fft(signal, axis=self.axis)
            return [part.astype(self.real.dtype.numpy) for part in (spectrum.real, spectrum.imag)]
