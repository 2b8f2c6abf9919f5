"""What ONNX's converters share: reading types and choices, scaling, and saturating casts."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from treadle import ModelError, UnsupportedError, ops
from treadle.ir import DType, Op, Value
from treadle.ops import elementwise, multiply
from treadle.plugins.onnx._narrow import NarrowType
from treadle.plugins.onnx._node import OnnxNode, narrow_values
from treadle.plugins.onnx._reading._messages import numpy_dtype

Converters: TypeAlias = dict[str, Callable[[OnnxNode], Any]]

# The numbers of TensorProto.DataType.
_DTYPES = {
    **{1: DType.FLOAT32, 2: DType.UINT8, 3: DType.INT8, 4: DType.UINT16, 5: DType.INT16},
    **{6: DType.INT32, 7: DType.INT64, 9: DType.BOOL, 10: DType.FLOAT16, 11: DType.FLOAT64},
    **{12: DType.UINT32, 13: DType.UINT64, 16: DType.BFLOAT16},
}
_NARROW = range(17, 29)


def dtype_of(number: int) -> DType:
    """The dtype that an attribute names."""
    if number not in _DTYPES:
        from onnx import TensorProto

        raise UnsupportedError(f"the type {TensorProto.DataType.Name(number)} is not supported")
    return _DTYPES[number]


def any_type(number: int) -> DType | NarrowType:
    """`dtype_of`, or a narrow type such as float8."""
    if number in _NARROW:
        return numpy_dtype(number)
    return dtype_of(number)


def type_of(node: OnnxNode, value: Value) -> DType | NarrowType:
    """A value's dtype, or the narrow type whose codes it holds."""
    narrow = narrow_values(node).type_of(value)
    return value.dtype if narrow is None else narrow


def choice(node: OnnxNode, name: str, default: str, *others: str) -> str:
    """An attribute that has one of a few values."""
    value: str = node.attribute(name, default)
    if value not in (default, *others):
        listed = ", ".join(map(repr, (default, *others)))
        raise ModelError(f"{name} cannot be {value!r}; the choices are {listed}")
    return value


def scaled(value: Value, factor: float) -> Value:
    return value if factor == 1 else multiply(value, factor)


def saturated(value: Value, dtype: DType) -> Value:
    """Floats in another dtype. For an integer one they are rounded, and clamped to its range."""
    if dtype.kind == "f":
        return ops.cast(value, dtype)
    limits, real = np.iinfo(dtype.numpy), value.dtype.numpy.type
    high = real(limits.max)
    if int(high) > limits.max:
        high = np.nextafter(high, real(0))
    return ops.cast(ops.clip(elementwise(Op.RINT, value), limits.min, float(high)), dtype)
