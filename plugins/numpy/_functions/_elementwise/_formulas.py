"""What each ufunc computes, from operands that have the dtypes of one of its loops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import ops
from treadle.ir import DType, Op, Value
from treadle.ops import add, elementwise, equal, less, multiply, subtract, where
from treadle.plugins.numpy._functions._elementwise import _bits


def widened(formula: Callable[..., Value]) -> Callable[..., Value]:
    """Work 16-bit floats in float32, so that the formula rounds only once."""

    def compute(*operands: Value) -> Value:
        dtype = operands[0].dtype
        return ops.cast(formula(*(ops.cast(x, dtype.accumulator) for x in operands)), dtype)

    return compute


def _logical(op: Op) -> Callable[..., Value]:
    return lambda *values: elementwise(op, *(ops.cast(value, DType.BOOL) for value in values))


def _is_finite(x: Value) -> Value:
    if x.dtype.kind == "f":
        return less(elementwise(Op.ABS, x), math.inf)
    return elementwise(Op.NOT, ops.bitwise_or(ops.isnan(x), ops.isinf(x)))


def _reciprocal(x: Value) -> Value:
    result = ops.ufunc(Op.DIV, ops.constant(1, x.dtype), x)
    if x.dtype.kind != "c":
        return result
    with np.errstate(all="ignore"):  # NumPy's releases differ on this
        of_zero = np.reciprocal(np.zeros((), x.dtype.numpy))
    return where(equal(x, 0), ops.constant(of_zero), result)


def _sign(x: Value) -> Value:
    if x.dtype.kind != "c":
        return ops.sign(x)
    size = elementwise(Op.ABS, x)

    def direction(part: Value) -> Value:
        quotient = where(equal(size, 0), 0, ops.divide(part, size))
        return where(ops.isinf(part), ops.sign(part), quotient)

    return ops.on_parts(direction, x)


def _modf(x: Value) -> tuple[Value, Value]:
    part = ops.trunc(x)
    return ops.copysign(where(ops.isinf(x), 0, subtract(x, part)), x), part


def _extreme(op: Op, a: Value, b: Value) -> Value:
    """Of two zeros, NumPy on x86 gives the second, but in float16 the first."""
    swaps = a.dtype.kind == "f" and a.dtype is not DType.FLOAT16
    return ops.ufunc(op, b, a) if swaps else ops.ufunc(op, a, b)


def _heaviside(x: Value, at_zero: Value) -> Value:
    step = where(ops.isnan(x), x, ops.cast(less(0, x), x.dtype))
    return where(equal(x, 0), at_zero, step)


def _log_add(power: Op, scale: float) -> Callable[..., Value]:
    def formula(a: Value, b: Value) -> Value:
        gap = elementwise(Op.NEG, elementwise(Op.ABS, subtract(a, b)))
        gap = where(equal(a, b), 0, gap)  # also for infinities
        excess = multiply(elementwise(Op.LOG1P, elementwise(power, gap)), scale)
        return add(elementwise(Op.MAX, a, b), excess)

    return widened(formula)


def _scaled(factor: float) -> Callable[..., Value]:
    return widened(lambda x: multiply(x, factor))


_SAME_NAME = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p hypot floor ceil rint"
_OPS = {
    **{name: Op[name.upper()] for name in f"{_SAME_NAME} sin cos tan sinh cosh tanh".split()},
    **{f"arc{name}": Op[f"A{name.upper()}"] for name in "sin cos tan tan2 sinh cosh tanh".split()},
    **{"add": Op.ADD, "subtract": Op.SUB, "multiply": Op.MUL, "divide": Op.DIV},
    **{"floor_divide": Op.FLOOR_DIV, "remainder": Op.FLOOR_MOD, "float_power": Op.POW},
    "negative": Op.NEG,
    **{"equal": Op.EQ, "not_equal": Op.NE, "less": Op.LT, "less_equal": Op.LE, "fabs": Op.ABS},
    **{"bitwise_and": Op.AND, "bitwise_or": Op.OR, "bitwise_xor": Op.XOR, "invert": Op.NOT},
    **{"left_shift": Op.SHL, "right_shift": Op.SHR},
}
FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(ops.ufunc, op) for name, op in _OPS.items()},
    **{f"logical_{op.text}": _logical(op) for op in (Op.AND, Op.OR, Op.XOR, Op.NOT)},
    "positive": lambda x: x,
    "conjugate": ops.conjugate,
    **dict.fromkeys(("deg2rad", "radians"), _scaled(math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), _scaled(180 / math.pi)),
    "greater": lambda a, b: ops.ufunc(Op.LT, b, a),
    "greater_equal": lambda a, b: ops.ufunc(Op.LE, b, a),
    "absolute": lambda x: x if x.dtype is DType.BOOL else elementwise(Op.ABS, x),
    "square": lambda x: ops.ufunc(Op.MUL, x, x),
    "reciprocal": _reciprocal,
    "divmod": lambda a, b: (ops.ufunc(Op.FLOOR_DIV, a, b), ops.ufunc(Op.FLOOR_MOD, a, b)),
    "isnan": ops.isnan,
    "isinf": ops.isinf,
    "isfinite": _is_finite,
    "sign": _sign,
    "signbit": ops.signbit,
    "copysign": ops.copysign,
    "nextafter": ops.nextafter,
    "ldexp": widened(functools.partial(elementwise, Op.SCALE)),
    "trunc": ops.trunc,
    "modf": _modf,
    "fmod": ops.fmod,
    "minimum": functools.partial(_extreme, Op.MIN),
    "maximum": functools.partial(_extreme, Op.MAX),
    "fmin": functools.partial(ops.ignoring_nan, Op.MIN),
    "fmax": functools.partial(ops.ignoring_nan, Op.MAX),
    "gcd": ops.gcd,
    "lcm": ops.lcm,
    "bitwise_count": _bits.bitwise_count,
    "frexp": ops.frexp,
    "heaviside": _heaviside,
    "logaddexp": _log_add(Op.EXP, 1),
    "logaddexp2": _log_add(Op.EXP2, 1 / math.log(2)),
}
