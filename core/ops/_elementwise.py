"""Constants, and elementwise ops with broadcasting."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle._errors import InputError
from treadle.ir import Constant, DType, Index, Iota, Map, Op, TensorType, Value, axes_of
from treadle.ops._views import broadcast_shapes, broadcast_to


def constant(array: Any, dtype: DType | None = None) -> Value:
    """An array that is part of the program. Large ones belong among the fixed inputs."""
    with np.errstate(over="ignore"):
        data = np.asarray(array, dtype and dtype.numpy)
    element = DType.of(data.dtype)
    return Constant(TensorType(element, data.shape), data.astype(element.numpy).tobytes()).output()


def size_value(index: Index) -> Value:
    """An extent as an int64 of rank 0."""
    return constant(index, DType.INT64) if isinstance(index, int) else Iota((), index).output()


def arange(count: Index, start: Index = 0, step: Index = 1) -> Value:
    """`count` int64 values from `start`."""
    axes = axes_of([count])
    return Iota(axes, start + axes[0] * step).output()


def diagonal_numbers(shape: Sequence[Index]) -> Value:
    """For each element of the last two axes, how far it lies above the main diagonal."""
    if len(shape) < 2:
        raise InputError(f"an array of rank {len(shape)} has no diagonal")
    row, column = axes = axes_of(shape[-2:])
    return Iota(axes, column - row).output()


def elementwise(op: Op, *operands: Value | int | float) -> Value:
    """Apply an operation with broadcasting. Python numbers take the other operands' dtype."""
    data: Sequence[object] = operands[1:] if op is Op.SELECT else operands
    dtype = next((operand.dtype for operand in data if isinstance(operand, Value)), None)
    values = [o if isinstance(o, Value) else constant(o, dtype) for o in operands]
    shape = broadcast_shapes(*(value.shape for value in values))
    return Map(op, tuple(broadcast_to(value, shape) for value in values)).output()


def cast(source: Value, dtype: DType) -> Value:
    """Convert by `Op.CAST`; to bool, anything but zero is true."""
    return source if source.dtype is dtype else Map(Op.CAST, (source,), dtype).output()


def bitcast(source: Value, dtype: DType) -> Value:
    """The same bits as another dtype of the same width."""
    return Map(Op.BITCAST, (source,), dtype).output()


def integer_power(base: Value, exponent: int | Value) -> Value:
    """`base` to a whole power of zero or more, by squaring."""
    if isinstance(exponent, Value):
        result = constant(1, base.dtype)
        for bit in range(8 * exponent.dtype.itemsize - (exponent.dtype.kind == "i")):
            unset = elementwise(Op.EQ, elementwise(Op.AND, exponent, 1 << bit), 0)
            result = elementwise(Op.SELECT, unset, result, elementwise(Op.MUL, result, base))
            base = elementwise(Op.MUL, base, base)
        return result
    if exponent < 2:
        return base if exponent else broadcast_to(constant(1, base.dtype), base.shape)
    half = integer_power(elementwise(Op.MUL, base, base), exponent // 2)
    return elementwise(Op.MUL, half, base) if exponent % 2 else half
