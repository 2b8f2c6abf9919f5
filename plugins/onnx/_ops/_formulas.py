"""Short spellings for the arithmetic that converters build."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from treadle import ModelError, UnsupportedError, ops
from treadle.ir import DType, Op, Value
from treadle.ops import elementwise
from treadle.plugins.onnx._node import OnnxNode

Converters: TypeAlias = dict[str, Callable[[OnnxNode], Any]]

add = functools.partial(elementwise, Op.ADD)
subtract = functools.partial(elementwise, Op.SUB)
multiply = functools.partial(elementwise, Op.MUL)
divide = functools.partial(elementwise, Op.DIV)
equal = functools.partial(elementwise, Op.EQ)
less = functools.partial(elementwise, Op.LT)
at_most = functools.partial(elementwise, Op.LE)
both = functools.partial(elementwise, Op.AND)
either = functools.partial(elementwise, Op.OR)
where = functools.partial(elementwise, Op.SELECT)

# The numbers of TensorProto.DataType.
_DTYPES = {
    **{1: DType.FLOAT32, 2: DType.UINT8, 3: DType.INT8, 4: DType.UINT16, 5: DType.INT16},
    **{6: DType.INT32, 7: DType.INT64, 9: DType.BOOL, 10: DType.FLOAT16, 11: DType.FLOAT64},
    **{12: DType.UINT32, 13: DType.UINT64, 16: DType.BFLOAT16},
}


def dtype_of(number: int) -> DType:
    """The dtype that an attribute names."""
    if number not in _DTYPES:
        from onnx import TensorProto

        raise UnsupportedError(f"the type {TensorProto.DataType.Name(number)} is not supported")
    return _DTYPES[number]


def choice(node: OnnxNode, name: str, default: str, *others: str) -> str:
    """An attribute that has one of a few values."""
    value: str = node.attribute(name, default)
    if value not in (default, *others):
        listed = ", ".join(map(repr, (default, *others)))
        raise ModelError(f"{name} cannot be {value!r}; the choices are {listed}")
    return value


def widened(value: Value) -> Value:
    """A 16-bit float as float32, so that a formula rounds only once, at its end."""
    return ops.cast(value, value.dtype.accumulator)


def scaled(value: Value, factor: float) -> Value:
    return value if factor == 1 else multiply(value, factor)


def clamp(value: Value, low: Value | float, high: Value | float) -> Value:
    return elementwise(Op.MIN, elementwise(Op.MAX, value, low), high)


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector that broadcasts along one axis of an array of this rank."""
    return ops.expand_dims(vector, range(1, rank - ops.normalise_axis(axis, rank)))


def saturated(value: Value, dtype: DType) -> Value:
    """Floats in another dtype. For an integer one they are rounded, and clamped to its range."""
    if dtype.kind == "f":
        return ops.cast(value, dtype)
    limits, real = np.iinfo(dtype.numpy), value.dtype.numpy.type
    high = real(limits.max)
    if int(high) > limits.max:
        high = np.nextafter(high, real(0))
    return ops.cast(clamp(elementwise(Op.RINT, value), limits.min, float(high)), dtype)
