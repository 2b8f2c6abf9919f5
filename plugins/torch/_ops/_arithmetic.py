"""ATen's arithmetic, comparisons and elementary functions."""

import functools
from collections.abc import Callable

from treadle import UnsupportedError, ops
from treadle.ir import Constant, DType, Op, Value
from treadle.ops import add, divide, elementwise, less, multiply, where
from treadle.plugins.torch._ops._formulas import (
    Operand,
    Table,
    fitted,
    limits_of,
    promoted,
    require,
    scaled,
    typed,
    widened,
)
from treadle.plugins.torch._steps import Call

converts = Table()


def _of(op: Op) -> Callable[..., Value]:
    return functools.partial(ops.ufunc, op)


def _sign(x: Value) -> Value:
    """NaN gives zero."""
    return x if x.dtype is DType.BOOL else where(ops.isnan(x), 0, ops.sign(x))


def _checking_divisor(result: Value, divisor: Value) -> Value:
    """An integer divisor must not be zero."""
    known = divisor.node
    if divisor.dtype.kind == "f" or (isinstance(known, Constant) and known.array.all()):
        return result
    message = "ZeroDivisionError: an integer divisor is 0"
    return require(result, elementwise(Op.NE, divisor, 0), message)


def _divided(op: Op, a: Value, b: Value) -> Value:
    return _checking_divisor(ops.ufunc(op, a, b), b)


def _remainder(a: Value, b: Value) -> Value:
    """Unlike NumPy's, a zero has the sign of the dividend."""
    if a.dtype.kind != "f":
        return _divided(Op.FLOOR_MOD, a, b)
    rest = elementwise(Op.FMOD, a, b)
    opposed = where(less(b, 0), less(0, rest), less(rest, 0))
    return where(opposed, add(rest, b), rest)


def _overloads(*names: str) -> str:
    return " ".join(f"{name}.{form}" for name in names for form in ("Tensor", "Scalar"))


def _bitwise(name: str, dunder: str) -> str:
    forms = ("Tensor", "Scalar", "Tensor_Scalar", "Scalar_Tensor")
    return " ".join([*(f"bitwise_{name}.{form}" for form in forms), _overloads(dunder)])


_SAME_NAME = "sqrt exp expm1 log log1p tanh erf sin cos tan asin acos atan sinh cosh asinh acosh"
# These compute in the dtype of their result.
_FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: _of(Op[name.upper()]) for name in f"{_SAME_NAME} atanh floor ceil neg".split()},
    "round": _of(Op.RINT),
    "trunc": ops.trunc,
    "sign sgn": _sign,
    "reciprocal": lambda x: divide(1, x),
    "rsqrt": lambda x: divide(1, elementwise(Op.SQRT, x)),
    **{name: _of(Op[name.upper()]) for name in ("exp2", "log2", "log10", "atan2", "hypot")},
    "gcd": ops.gcd,
    "lcm": ops.lcm,
    "bitwise_not": _of(Op.NOT),
    "maximum max.other clamp_min clamp_min.Tensor": _of(Op.MAX),
    "minimum min.other clamp_max clamp_max.Tensor": _of(Op.MIN),
    "fmax": functools.partial(ops.ignoring_nan, Op.MAX),
    "fmin": functools.partial(ops.ignoring_nan, Op.MIN),
    _overloads("copysign"): ops.copysign,
    _bitwise("and", "__and__"): _of(Op.AND),
    _bitwise("or", "__or__"): _of(Op.OR),
    _bitwise("xor", "__xor__"): _of(Op.XOR),
    _bitwise("left_shift", "__lshift__"): _of(Op.SHL),
    _bitwise("right_shift", "__rshift__"): _of(Op.SHR),
    "logical_and": _of(Op.AND),
    "logical_or": _of(Op.OR),
    "logical_xor": _of(Op.XOR),
    "logical_not": _of(Op.NOT),
}
# These too, but a number on the right is never rounded to 16 bits.
_SCALINGS: dict[str, Callable[..., Value]] = {
    _overloads("mul"): _of(Op.MUL),
    _overloads("div", "true_divide"): _of(Op.DIV),
    "floor_divide floor_divide.Scalar": functools.partial(_divided, Op.FLOOR_DIV),
}
# These too, but a number is rounded to it on any device.
_REMAINDERS: dict[str, Callable[..., Value]] = {
    f"{_overloads('remainder')} remainder.Scalar_Tensor": _remainder,
    _overloads("fmod"): lambda a, b: _checking_divisor(ops.fmod(a, b), b),
}
# These compute in the common dtype of their operands.
_TESTS: dict[str, Callable[..., Value]] = {
    **{_overloads(op.text): _of(op) for op in (Op.EQ, Op.NE, Op.LT, Op.LE)},
    _overloads("gt"): lambda a, b: ops.ufunc(Op.LT, b, a),
    _overloads("ge"): lambda a, b: ops.ufunc(Op.LE, b, a),
    "isnan": ops.isnan,
    "isinf": ops.isinf,
    "signbit": ops.signbit,
}


def _operand(call: Call, operand: Operand) -> Value:
    """A CPU kernel rounds a number to the result's dtype: in 16 bits, `x - 0.3` is 0 at 0.3."""
    return widened(typed(operand, call.dtype) if call.on_cpu else operand, call.dtype)


def _compute(formula: Callable[..., Value], call: Call, *operands: Operand) -> Value:
    return formula(*(_operand(call, operand) for operand in operands))


def _scale(formula: Callable[..., Value], call: Call, x: Operand, factor: Operand) -> Value:
    return formula(_operand(call, x), widened(factor, call.dtype))


def _compute_rounded(formula: Callable[..., Value], call: Call, *operands: Operand) -> Value:
    return _compute(formula, call, *(typed(operand, call.dtype) for operand in operands))


def _test(formula: Callable[..., Value], call: Call, *operands: Operand) -> Value:
    dtype = promoted(operands[0], operands[-1])
    return formula(*(typed(operand, dtype) for operand in operands))


for _kind, _table in (
    (_compute, _FORMULAS),
    (_scale, _SCALINGS),
    (_compute_rounded, _REMAINDERS),
    (_test, _TESTS),
):
    for _names, _formula in _table.items():
        converts(_names)(functools.partial(_kind, _formula))


@converts("abs")
def _abs(call: Call, x: Value) -> Value:
    return ops.ufunc(Op.ABS, x if x.dtype.kind == "c" else _operand(call, x))


def _term(call: Call, x: Operand, alpha: Operand) -> Value:
    return scaled(_operand(call, x), alpha if alpha == 1 else _operand(call, alpha))


@converts(_overloads("add"))
def _add(call: Call, a: Operand, b: Operand, alpha: Operand) -> Value:
    return ops.ufunc(Op.ADD, _operand(call, a), _term(call, b, alpha))


@converts(_overloads("sub"))
def _subtract(call: Call, a: Operand, b: Operand, alpha: Operand) -> Value:
    return ops.ufunc(Op.SUB, _operand(call, a), _term(call, b, alpha))


@converts(_overloads("rsub"))
def _subtract_from(call: Call, a: Operand, b: Operand, alpha: Operand) -> Value:
    return _subtract(call, b, a, alpha)


@converts("div.Tensor_mode div.Scalar_mode")
def _divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None) -> Value:
    dividend, divisor = _operand(call, a), widened(b, call.dtype)
    if rounding_mode != "trunc":
        return _divided(Op.FLOOR_DIV if rounding_mode else Op.DIV, dividend, divisor)
    if call.dtype.kind != "f":
        return _divided(Op.TRUNC_DIV, dividend, divisor)
    quotient = divide(dividend, divisor)
    # The CPU kernel for a single divisor does not round the quotient before it truncates.
    is_single = not isinstance(b, Value) or b.type.size == 1
    return ops.trunc(quotient if call.on_cpu and is_single else ops.cast(quotient, call.dtype))


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(call: Call, base: Operand, exponent: Operand) -> Value:
    x = _operand(call, base)
    if call.dtype.kind == "f":
        if exponent in (0.5, -0.5):
            root = elementwise(Op.SQRT, x)
            return root if exponent == 0.5 else divide(1, root)
        if exponent in (-1, -2):
            return divide(1, x if exponent == -1 else multiply(x, x))
        return elementwise(Op.POW, x, _operand(call, exponent))
    if call.dtype.kind in "iu" and isinstance(exponent, Value):
        return elementwise(Op.POW, x, ops.cast(exponent, call.dtype))
    if call.dtype.kind == "b" or not isinstance(exponent, int) or exponent < 0:
        raise UnsupportedError(f"this power of {call.dtype} is not supported")
    return ops.integer_power(x, int(exponent))


@converts("ldexp.Tensor")
def _ldexp(call: Call, x: Value, exponent: Value) -> Value:
    """With an integer exponent, the power of two by itself may be out of range."""
    is_exact = x.dtype.kind == "f" and exponent.dtype.kind in "biu"
    x, exponent = widened(x, call.dtype), typed(exponent, call.dtype.accumulator)
    if is_exact:
        return elementwise(Op.SCALE, x, exponent)
    return multiply(x, widened(elementwise(Op.EXP2, _operand(call, exponent)), call.dtype))


converts("frexp.Tensor")(lambda call, x: ops.frexp(x))
converts("nextafter")(lambda call, a, b: ops.nextafter(typed(a, call.dtype), typed(b, call.dtype)))


@converts("round.decimals")
def _round(call: Call, x: Value, decimals: int) -> Value:
    there, back = (multiply, divide) if decimals >= 0 else (divide, multiply)
    scale = 10.0 ** abs(decimals)
    return back(elementwise(Op.RINT, there(widened(x, call.dtype), scale)), scale)


@converts("clamp clamp.Tensor hardtanh")
def _clamp(call: Call, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = typed(x, call.dtype)
    for op, limit in ((Op.MAX, low), (Op.MIN, high)):
        x = x if limit is None else ops.ufunc(op, x, fitted(limit, call.dtype))
    return x


@converts("where.self")
def _where(call: Call, condition: Value, a: Operand, b: Operand) -> Value:
    return where(ops.cast(condition, DType.BOOL), typed(a, call.dtype), typed(b, call.dtype))


def _overflows(number: Value, dtype: DType) -> Value | None:
    """Whether a number is finite and out of the dtype's range, or None if it cannot be."""
    if DType.BOOL in (number.dtype, dtype) or limits_of(number.dtype)[1] <= limits_of(dtype)[1]:
        return None
    wide = number.dtype.accumulator if number.dtype.kind == "f" else DType.INT64
    x, (low, high) = ops.cast(number, wide), (typed(n, wide) for n in limits_of(dtype))
    outside = ops.bitwise_or(less(x, low), less(high, x))
    return where(ops.isinf(x), dtype.kind != "f", outside)


@converts(_overloads("masked_fill"))
def _masked_fill(call: Call, x: Value, mask: Value, value: Operand) -> Value:
    result = _where(call, mask, fitted(value, call.dtype), x)
    if isinstance(value, Value) and (overflows := _overflows(value, call.dtype)):
        message = f"value cannot be converted to type {call.dtype} without overflow"
        return require(result, elementwise(Op.NOT, overflows), message)
    return result
