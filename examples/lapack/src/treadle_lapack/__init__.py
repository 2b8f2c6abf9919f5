"""`numpy.linalg.solve` and the ONNX op `com.example.Solve`, by LAPACK's `gesv` on the host.

A plugin's converter replaces Treadle's own. NumPy solves every system in double precision, and this
one keeps float32 in single precision, which needs half the memory. It takes no stacks of matrices.
"""

from typing import Any

import attrs
import numpy as np
from scipy.linalg import lapack

import treadle
from treadle import ops
from treadle.array import Trace
from treadle.ir import Array, DType, HostCall, TensorType, Value, is_equal
from treadle.pipeline import Converter, hook

TREADLE_API = 1

_GESV = {DType.FLOAT32: lapack.sgesv, DType.FLOAT64: lapack.dgesv}


@attrs.frozen
class Solve(HostCall):
    """The `x` for which `matrix @ x` is `right`. `right` has a column for each system."""

    name = "solve"

    matrix: Value
    right: Value

    def infer(self) -> tuple[TensorType, ...]:
        matrix, right = self.matrix, self.right
        if not (
            matrix.dtype == right.dtype
            and matrix.dtype in _GESV
            and len(matrix.shape) == len(right.shape) == 2
            and all(is_equal(extent, right.shape[0]) for extent in matrix.shape)
        ):
            raise treadle.InputError(f"cannot solve {matrix.type} for {right.type}")
        return (right.type,)

    def compute(self, matrix: Array, right: Array) -> Array:
        if not right.size:
            return right
        _, _, solution, status = _GESV[self.matrix.dtype](matrix, right)
        if status:
            raise np.linalg.LinAlgError("Singular matrix")
        return solution


def solve(matrix: Value, right: Value) -> Value:
    """As in NumPy, `right` may be a vector."""
    if len(right.shape) != 1:
        return Solve(matrix, right).output()
    column = ops.reshape(right, [*right.shape, 1])
    return ops.reshape(Solve(matrix, column).output(), right.shape)


def from_numpy(trace: Trace, a: Any, b: Any) -> Value:
    are_single = trace.dtype(a) == trace.dtype(b) == np.float32
    dtype = np.dtype(np.float32 if are_single else np.float64)
    return solve(trace.value(a, dtype), trace.value(b, dtype))


def from_onnx(node: Any) -> Value:
    return solve(node[0], node[1])


@hook
def treadle_ops() -> list[type[HostCall]]:
    return [Solve]


@hook
def treadle_converters() -> list[Converter]:
    return [
        Converter("numpy", "linalg.solve", from_numpy),
        Converter("onnx", "com.example.Solve", from_onnx),
    ]
