"""The primitive that writes to positions that are known without the data."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir._graphs._graph import Value
from treadle.ir._graphs._primitives import Opaque, check_axes, index_grid
from treadle.ir._indices._addressing import evaluate_index
from treadle.ir._indices._index import Index, Size, Var
from treadle.ir._types import Array, TensorType


@attrs.frozen
class Update(Opaque):
    """A copy of `base` in which `out[indices] = value[axes]`. It is the inverse of a view.

    The indices must stay inside `base`, and no two elements may have the same ones. If nothing
    reads `base` afterwards, the result takes its memory, and only the written elements cost time.
    """

    name: ClassVar[str] = "update"

    base: Value
    value: Value
    axes: tuple[Var, ...]
    indices: tuple[Index, ...]

    def infer(self) -> tuple[TensorType, ...]:
        wanted = TensorType(self.base.dtype, check_axes(self, self.axes, self.indices))
        if self.value.type != wanted or len(self.indices) != len(self.base.shape):
            raise IRError(
                f"cannot write {self.value.type} into {self.base.type} with {len(self.indices)}"
                f" indices over the axes of {wanted}"
            )
        return (self.base.type,)

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        result, value = np.array(operands[0]), operands[1]
        shape, grid = index_grid(self.axes, self.indices, sizes)
        if value.size:
            places = (np.broadcast_to(evaluate_index(i, grid), shape) for i in self.indices)
            result[tuple(places)] = value if self.indices else value.reshape(())
        return [result]
