"""Constants, and elementwise ops with broadcasting."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle._errors import InputError, UnsupportedError
from treadle.ir import (
    Complex,
    Constant,
    DType,
    Index,
    Iota,
    Map,
    Op,
    TensorType,
    Value,
    at_least,
    at_most,
    axes_of,
    is_less,
    specialise,
    terms,
)
from treadle.ir._indices._overflow import index_bound
from treadle.ir._indices._sizes import is_tracing
from treadle.ops._complex._functions import complex_map
from treadle.ops._complex._planes import split
from treadle.ops._views import VAST_OFFSET, broadcast_shapes, broadcast_to, view

_MOST_FACTORS = 4


def constant(array: Any, dtype: DType | None = None) -> Value:
    """An array that is part of the program. Large ones belong among the fixed inputs."""
    with np.errstate(over="ignore"):
        data = np.asarray(array, dtype and dtype.numpy)
    element = DType.of(data.dtype)
    return Constant(TensorType(element, data.shape), data.astype(element.numpy).tobytes()).output()


def size_value(index: Index) -> Value:
    """An extent as an int64 of rank 0."""
    if _may_overflow(index):
        index = specialise(index)
    if not isinstance(index, int):
        return Iota((), index).output()
    if not -(2**63) <= index < 2**63:
        raise UnsupportedError(f"the integer {index} needs more than 64 bits. Make it a float.")
    return constant(index, DType.INT64)


def _may_overflow(index: Index) -> bool:
    """Whether a formula in sizes is one that only Python's integers are sure to compute.

    Only a vast literal or a high power is worth a guard. The call itself checks the rest.
    """
    if isinstance(index, int):
        return False
    bound = index_bound([index])
    is_modest = all(c <= VAST_OFFSET and len(atoms) <= _MOST_FACTORS for atoms, c in terms(bound))
    return not is_modest and is_tracing(index) and not is_less(bound, 2**63)


def arange(count: Index, start: Index = 0, step: Index = 1) -> Value:
    """`count` int64 values from `start`."""
    axes = axes_of([count])
    if any(isinstance(n, int) and abs(n) > VAST_OFFSET for n in (start, step)):
        # Integers wrap and indices may not, so this is right for every value that fits.
        start, step = (_wrapped(n) if isinstance(n, int) else n for n in (start, step))
        steps = elementwise(Op.MUL, arange(count), size_value(step))
        return elementwise(Op.ADD, steps, size_value(start))
    return Iota(axes, start + axes[0] * step).output()


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def diagonal_numbers(shape: Sequence[Index]) -> Value:
    """For each element of the last two axes, how far it lies above the main diagonal."""
    if len(shape) < 2:
        raise InputError(f"an array of rank {len(shape)} has no diagonal")
    row, column = axes = axes_of(shape[-2:])
    return Iota(axes, column - row).output()


def triangle(source: Value, offset: Index | Value = 0, *, upper: bool) -> Value:
    """`numpy.triu` or `numpy.tril`, over the last two axes. The offset may come from the data."""
    numbers = diagonal_numbers(source.shape)
    if isinstance(offset, Value):
        kept = elementwise(Op.LE, offset, numbers) if upper else elementwise(Op.LE, numbers, offset)
        return elementwise(Op.SELECT, kept, source, 0)
    side = at_least if upper else at_most
    return view(source, source.shape, lambda out: out, lambda out: side(out[-1] - out[-2], offset))


def elementwise(op: Op, *operands: Value | complex) -> Value:
    """Apply an operation with broadcasting. Python numbers take the other operands' dtype.

    On complex operands it builds the operation from real ones, with NumPy's meaning.
    """
    data: Sequence[object] = operands[1:] if op is Op.SELECT else operands
    dtype = next((operand.dtype for operand in data if isinstance(operand, Value)), None)
    values = [o if isinstance(o, Value) else constant(o, dtype) for o in operands]
    shape = broadcast_shapes(*(value.shape for value in values))
    values = [broadcast_to(value, shape) for value in values]
    if values and values[-1].dtype.kind == "c":
        return complex_map(op, values)
    return Map(op, tuple(values)).output()


def cast(source: Value, dtype: DType) -> Value:
    """Convert by `Op.CAST`; to bool, anything but zero is true.

    To any other real dtype, a complex number gives its real part.
    """
    if source.dtype is dtype:
        return source
    TensorType(dtype, ())  # it says what to write in place of one of NumPy's dtypes
    if source.dtype.kind == "c":
        parts = [cast(part, dtype.real) for part in split(source)]
        if dtype is DType.BOOL:
            return elementwise(Op.OR, *parts)
        return Complex(*parts).output() if dtype.kind == "c" else parts[0]
    if dtype.kind == "c":
        zeros = broadcast_to(constant(0, dtype.real), source.shape)
        return Complex(cast(source, dtype.real), zeros).output()
    return Map(Op.CAST, (source,), dtype).output()


def widen(source: Value) -> Value:
    """A 16-bit float as float32, so that a formula rounds only at its end. Other dtypes stay."""
    return cast(source, source.dtype.accumulator)


def finite_range(dtype: DType) -> tuple[float, float]:
    """The least and the greatest finite number of a dtype of integers or floats."""
    if dtype.kind != "f":
        return np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    greatest = float(np.nextafter(np.asarray(np.inf, dtype.numpy), np.zeros((), dtype.numpy)))
    return -greatest, greatest


def bitcast(source: Value, dtype: DType) -> Value:
    """The same bits as another dtype of the same width."""
    return Map(Op.BITCAST, (source,), dtype).output()


def integer_power(base: Value, exponent: int | Value) -> Value:
    """`base` to a whole power of zero or more, by squaring."""
    if isinstance(exponent, Value):
        result = constant(1, base.dtype)
        sign_bits = 1 if exponent.dtype.kind == "i" else 0
        for bit in range(8 * exponent.dtype.itemsize - sign_bits):
            unset = elementwise(Op.EQ, elementwise(Op.AND, exponent, 1 << bit), 0)
            result = elementwise(Op.SELECT, unset, result, elementwise(Op.MUL, result, base))
            base = elementwise(Op.MUL, base, base)
        return result
    if exponent < 2:
        return base if exponent else broadcast_to(constant(1, base.dtype), base.shape)
    half = integer_power(elementwise(Op.MUL, base, base), exponent // 2)
    return elementwise(Op.MUL, half, base) if exponent % 2 else half
