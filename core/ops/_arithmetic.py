"""Elementwise functions by name: arithmetic, comparisons, signs and rounding.

Operands broadcast, and a Python number takes the dtype of the others.
"""

import math

from treadle._errors import UnsupportedError
from treadle.ir import DType, Op, Value
from treadle.ops._elementwise import bitcast, cast, elementwise
from treadle.ops._parts import imag, real

_ON_BOOLEANS = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND}


def add(left: Value | float, right: Value | float) -> Value:
    """`left + right`."""
    return elementwise(Op.ADD, left, right)


def subtract(left: Value | float, right: Value | float) -> Value:
    """`left - right`."""
    return elementwise(Op.SUB, left, right)


def multiply(left: Value | float, right: Value | float) -> Value:
    """`left * right`."""
    return elementwise(Op.MUL, left, right)


def divide(left: Value | float, right: Value | float) -> Value:
    """`left / right`, for floats."""
    return elementwise(Op.DIV, left, right)


def equal(left: Value | float, right: Value | float) -> Value:
    """`left == right`."""
    return elementwise(Op.EQ, left, right)


def less(left: Value | float, right: Value | float) -> Value:
    """`left < right`."""
    return elementwise(Op.LT, left, right)


def less_equal(left: Value | float, right: Value | float) -> Value:
    """`left <= right`."""
    return elementwise(Op.LE, left, right)


def bitwise_and(left: Value | int, right: Value | int) -> Value:
    """`left & right`, for booleans or integers."""
    return elementwise(Op.AND, left, right)


def bitwise_or(left: Value | int, right: Value | int) -> Value:
    """`left | right`, for booleans or integers."""
    return elementwise(Op.OR, left, right)


def where(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    """`numpy.where`, for a boolean condition."""
    return elementwise(Op.SELECT, condition, if_true, if_false)


def clip(source: Value, low: Value | float, high: Value | float) -> Value:
    """`numpy.clip`: at least `low`, and then at most `high`. A NaN stays."""
    return elementwise(Op.MIN, elementwise(Op.MAX, source, low), high)


def op_for(op: Op, dtype: DType) -> Op:
    """The op itself, but on booleans `OR` for `ADD` or `MAX`, and `AND` for `MUL` or `MIN`."""
    return _ON_BOOLEANS.get(op, op) if dtype is DType.BOOL else op


def ufunc(op: Op, *operands: Value) -> Value:
    """`elementwise`, extended to the dtypes that NumPy and torch allow and the op leaves out.

    Booleans combine by `op_for` and compare as 0 and 1, and rounding leaves an integer as it is.
    """
    dtype = operands[0].dtype
    op = op_for(op, dtype)
    if dtype.kind in op.kinds or dtype.kind == "c":
        return elementwise(op, *operands)
    if op in (Op.LT, Op.LE):
        return elementwise(op, *(cast(operand, DType.UINT8) for operand in operands))
    if op in (Op.FLOOR, Op.CEIL, Op.RINT):
        return operands[0]
    raise UnsupportedError(f"{op.text} of {dtype} cannot be compiled; convert to a float first")


def isnan(source: Value) -> Value:
    """Whether each element is NaN. It takes any dtype."""
    return elementwise(Op.NE, source, source)


def isinf(source: Value) -> Value:
    """Whether each element is an infinity of either sign. It takes any dtype."""
    if source.dtype.kind == "c":
        return bitwise_or(isinf(real(source)), isinf(imag(source)))
    if source.dtype.kind != "f":
        return isnan(source)  # false everywhere
    return equal(elementwise(Op.ABS, source), math.inf)


def ignoring_nan(op: Op, left: Value, right: Value) -> Value:
    """`ufunc`, but where one operand is NaN the result is the other. `MAX` gives `numpy.fmax`."""
    return where(isnan(left), right, where(isnan(right), left, ufunc(op, left, right)))


def sign(source: Value) -> Value:
    """`numpy.sign`: -1, 1, positive zero for either zero, and NaN for NaN."""
    above, below = cast(less(0, source), source.dtype), cast(less(source, 0), source.dtype)
    return where(isnan(source), source, subtract(above, below))


def signbit(source: Value) -> Value:
    """Whether each element is negative, or is -0.0 or a NaN with its sign bit set."""
    if source.dtype.kind == "f":
        source = bitcast(source, DType(f"int{source.dtype.itemsize * 8}"))
    return less(cast(source, DType.UINT8) if source.dtype is DType.BOOL else source, 0)


def copysign(magnitude: Value, signed: Value) -> Value:
    """The absolute value of `magnitude`, with the sign bit of `signed`."""
    size = elementwise(Op.ABS, magnitude)
    return where(signbit(signed), elementwise(Op.NEG, size), size)


def trunc(source: Value) -> Value:
    """Round towards zero. Integers and booleans stay as they are."""
    if source.dtype.kind in "biu":
        return source
    return where(less(source, 0), elementwise(Op.CEIL, source), elementwise(Op.FLOOR, source))


def fmod(dividend: Value, divisor: Value) -> Value:
    """The remainder with the sign of the dividend. An integer divisor of zero gives zero."""
    if dividend.dtype.kind == "f":
        return elementwise(Op.FMOD, dividend, divisor)
    quotient = ufunc(Op.TRUNC_DIV, dividend, divisor)
    return where(equal(divisor, 0), 0, subtract(dividend, multiply(quotient, divisor)))
