"""What each ufunc computes, from operands that have the dtypes of one of its loops."""

import functools
import math
from collections.abc import Callable
from typing import Any

from treadle import ops
from treadle._errors import UnsupportedError
from treadle.ir import DType, Op, Value
from treadle.ops import elementwise

BOOLEAN = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND}
select = functools.partial(elementwise, Op.SELECT)


def apply_op(op: Op, *operands: Value) -> Value:
    """An operation, with what NumPy does for the dtypes that the operation leaves out."""
    dtype = operands[0].dtype
    if dtype.kind in op.kinds:
        return elementwise(op, *operands)
    if op in BOOLEAN:
        return elementwise(BOOLEAN[op], *operands)
    if op in (Op.LT, Op.LE):
        return elementwise(op, *(ops.cast(operand, DType.UINT8) for operand in operands))
    if op in (Op.ABS, Op.FLOOR, Op.CEIL):
        return operands[0]
    raise UnsupportedError(f"{op.text} of {dtype} cannot be compiled; convert to a float first")


def widened(formula: Callable[..., Value]) -> Callable[..., Value]:
    """Work 16-bit floats in float32, so that the formula rounds only once."""

    def compute(*operands: Value) -> Value:
        dtype = operands[0].dtype
        return ops.cast(formula(*(ops.cast(x, dtype.accumulator) for x in operands)), dtype)

    return compute


def is_nan(x: Value) -> Value:
    return elementwise(Op.NE, x, x)


def _logical(op: Op) -> Callable[..., Value]:
    return lambda *values: elementwise(op, *(ops.cast(value, DType.BOOL) for value in values))


def _is_infinite(x: Value) -> Value:
    return (
        elementwise(Op.EQ, elementwise(Op.ABS, x), math.inf) if x.dtype.kind == "f" else is_nan(x)
    )


def _is_finite(x: Value) -> Value:
    return elementwise(Op.AND, elementwise(Op.EQ, x, x), elementwise(Op.NOT, _is_infinite(x)))


def _sign(x: Value) -> Value:
    above, below = elementwise(Op.LT, 0, x), elementwise(Op.LT, x, 0)
    sign = elementwise(Op.SUB, ops.cast(above, x.dtype), ops.cast(below, x.dtype))
    return select(is_nan(x), x, sign)


def _bits(x: Value) -> Value:
    return ops.bitcast(x, DType(f"int{x.dtype.itemsize * 8}"))


def _signbit(x: Value) -> Value:
    return elementwise(Op.LT, _bits(x), 0)


def _copysign(x: Value, sign: Value) -> Value:
    size = elementwise(Op.ABS, x)
    return select(_signbit(sign), elementwise(Op.NEG, size), size)


def _nextafter(x: Value, target: Value) -> Value:
    """Floats of one sign are in the order of their bits."""
    grows = elementwise(Op.NE, elementwise(Op.LT, x, target), _signbit(x))
    bits = _bits(x)
    stepped = select(grows, elementwise(Op.ADD, bits, 1), elementwise(Op.SUB, bits, 1))
    least = ops.bitcast(ops.constant(1, bits.dtype), x.dtype)
    moved = select(
        elementwise(Op.EQ, x, 0), _copysign(least, target), ops.bitcast(stepped, x.dtype)
    )
    moved = select(elementwise(Op.EQ, x, target), target, moved)
    return select(elementwise(Op.OR, is_nan(x), is_nan(target)), math.nan, moved)


def _trunc(x: Value) -> Value:
    return (
        select(_signbit(x), apply_op(Op.CEIL, x), apply_op(Op.FLOOR, x))
        if x.dtype.kind == "f"
        else x
    )


def _modf(x: Value) -> tuple[Value, Value]:
    part = _trunc(x)
    return _copysign(select(_is_infinite(x), 0, elementwise(Op.SUB, x, part)), x), part


def _fmod(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return elementwise(Op.FMOD, a, b)
    rest = elementwise(Op.SUB, a, elementwise(Op.MUL, elementwise(Op.TRUNC_DIV, a, b), b))
    return select(elementwise(Op.EQ, b, 0), 0, rest)


def _extreme(op: Op, a: Value, b: Value) -> Value:
    """Of two zeros, NumPy on x86 gives the second, but in float16 the first."""
    swaps = a.dtype.kind == "f" and a.dtype is not DType.FLOAT16
    return apply_op(op, b, a) if swaps else apply_op(op, a, b)


def _ignoring_nan(op: Op) -> Callable[[Value, Value], Value]:
    return lambda a, b: select(is_nan(a), b, select(is_nan(b), a, apply_op(op, a, b)))


def _heaviside(x: Value, at_zero: Value) -> Value:
    step = select(is_nan(x), x, ops.cast(elementwise(Op.LT, 0, x), x.dtype))
    return select(elementwise(Op.EQ, x, 0), at_zero, step)


def _log_add(power: Op, scale: float) -> Callable[..., Value]:
    def formula(a: Value, b: Value) -> Value:
        gap = elementwise(Op.NEG, elementwise(Op.ABS, elementwise(Op.SUB, a, b)))
        gap = select(elementwise(Op.EQ, a, b), 0, gap)  # also for infinities
        excess = elementwise(Op.MUL, elementwise(Op.LOG1P, elementwise(power, gap)), scale)
        return elementwise(Op.ADD, elementwise(Op.MAX, a, b), excess)

    return widened(formula)


def _scaled(factor: float) -> Callable[..., Value]:
    return widened(lambda x: elementwise(Op.MUL, x, factor))


_SAME_NAME = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p hypot floor ceil rint"
_OPS = {
    **{name: Op[name.upper()] for name in f"{_SAME_NAME} sin cos tan sinh cosh tanh".split()},
    **{f"arc{name}": Op[f"A{name.upper()}"] for name in "sin cos tan tan2 sinh cosh tanh".split()},
    **{"add": Op.ADD, "subtract": Op.SUB, "multiply": Op.MUL, "divide": Op.DIV},
    **{"floor_divide": Op.FLOOR_DIV, "remainder": Op.FLOOR_MOD, "float_power": Op.POW},
    **{"negative": Op.NEG, "absolute": Op.ABS},
    **{"equal": Op.EQ, "not_equal": Op.NE, "less": Op.LT, "less_equal": Op.LE, "fabs": Op.ABS},
    **{"bitwise_and": Op.AND, "bitwise_or": Op.OR, "bitwise_xor": Op.XOR, "invert": Op.NOT},
    **{"left_shift": Op.SHL, "right_shift": Op.SHR},
}
FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(apply_op, op) for name, op in _OPS.items()},
    **{f"logical_{op.text}": _logical(op) for op in (Op.AND, Op.OR, Op.XOR, Op.NOT)},
    **dict.fromkeys(("positive", "conjugate"), lambda x: x),
    **dict.fromkeys(("deg2rad", "radians"), _scaled(math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), _scaled(180 / math.pi)),
    "greater": lambda a, b: apply_op(Op.LT, b, a),
    "greater_equal": lambda a, b: apply_op(Op.LE, b, a),
    "square": lambda x: apply_op(Op.MUL, x, x),
    "reciprocal": lambda x: apply_op(Op.DIV, ops.constant(1, x.dtype), x),
    "divmod": lambda a, b: (apply_op(Op.FLOOR_DIV, a, b), apply_op(Op.FLOOR_MOD, a, b)),
    "isnan": is_nan,
    "isinf": _is_infinite,
    "isfinite": _is_finite,
    "sign": _sign,
    "signbit": _signbit,
    "copysign": _copysign,
    "nextafter": _nextafter,
    "ldexp": widened(functools.partial(elementwise, Op.SCALE)),
    "trunc": _trunc,
    "modf": _modf,
    "fmod": _fmod,
    "minimum": functools.partial(_extreme, Op.MIN),
    "maximum": functools.partial(_extreme, Op.MAX),
    "fmin": _ignoring_nan(Op.MIN),
    "fmax": _ignoring_nan(Op.MAX),
    "heaviside": _heaviside,
    "logaddexp": _log_add(Op.EXP, 1),
    "logaddexp2": _log_add(Op.EXP2, 1 / math.log(2)),
}
