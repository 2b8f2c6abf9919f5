"""The logarithms and the inverse hyperbolic functions of float32 and float64, within 4 ulp."""

import math
from typing import NamedTuple

from treadle.ir import DType, Expr, Literal, Op, apply
from treadle.plugins.elementary._arithmetic import (
    LN2,
    Let,
    bits_of,
    long_polynomial,
    polynomial,
    select,
    with_sign_of,
)

SINGLE, DOUBLE = DType.FLOAT32, DType.FLOAT64

# Near-minimax fits.
_LOG = (  # (log1p(m) - m) / m**2, for 1 + m from sqrt(1/2) to sqrt(2)
    *(-0.5, 0.333333313, -0.250008225, 0.200012356, -0.166233003),
    *(0.142015025, -0.131605029, 0.127636656, -0.0763632208),
)
_ATANH = (  # (2 atanh(s) / s - 2) / s**2, for |s| < .172
    *(0.6666666666666734, 0.39999999999415176, 0.28571428742623506, 0.22222198536429716),
    *(0.1818356647707471, 0.15313993150532987, 0.1479653221983961),
)
_LOG10_OF_2 = (0.301025390625, 4.605038981195213e-06)  # as `LN2`, for both types


class _Parts(NamedTuple):
    """`log(x)` is `exponent * log(2) + m + rest`, and `rest` is much smaller than `m`."""

    exponent: Expr
    m: Expr
    rest: Expr


def _single_decomposed(let: Let, x: Expr) -> tuple[Expr, Expr]:
    subnormal = let(x < 2.0**-126)
    bits = let(select(subnormal, x * 2.0**23, x).bitcast(DType.INT32))
    whole = let(apply(Op.SHR, bits - 0x3F3504F3, 23))
    m = let((bits - apply(Op.SHL, whole, 23)).bitcast(SINGLE) - 1.0)
    exponent = let(whole.cast(SINGLE) - select(subnormal, Literal(23, SINGLE), 0.0))
    return exponent, m


def _double_decomposed(let: Let, x: Expr) -> tuple[Expr, Expr]:
    subnormal = let(x < 2.0**-1022)
    bits = let(bits_of(select(subnormal, x * 2.0**52, x)))
    biased = let(apply(Op.SHR, bits + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD), 52))
    m = let((bits - apply(Op.SHL, biased - 1023, 52)).bitcast(DOUBLE) - 1.0)
    # AVX2 cannot convert a 64-bit integer, so the exponent goes into the low bits of 2**52.
    bias = select(subnormal, Literal(2.0**52 + 1023 + 52, DOUBLE), 2.0**52 + 1023)
    exponent = let((biased | 0x4330000000000000).bitcast(DOUBLE) - bias)
    return exponent, m


def decomposed(let: Let, x: Expr) -> tuple[Expr, Expr]:
    """A positive `x` as `2**exponent * (1 + m)`, with `1 + m` from sqrt(1/2) to sqrt(2)."""
    return (_single_decomposed if x.dtype is SINGLE else _double_decomposed)(let, x)


def _parts(let: Let, x: Expr) -> _Parts:
    exponent, m = decomposed(let, x)
    if x.dtype is SINGLE:
        return _Parts(exponent, m, let(m * m * polynomial(let, m, _LOG)))
    s, half_square = let(m / (m + 2.0)), let(0.5 * m * m)
    square = let(s * s)
    series = apply(Op.FMA, square, long_polynomial(let, square, _ATANH), half_square)
    return _Parts(exponent, m, let(apply(Op.FMA, s, series, -half_square)))


def _where_defined(x: Expr, result: Expr) -> Expr:
    special = select(apply(Op.EQ, x, 0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select(x > 0.0, select(x < math.inf, result, x), special)


def _natural(parts: _Parts) -> Expr:
    (exponent, m, rest), (high, low) = parts, LN2[parts.m.dtype]
    return apply(Op.FMA, exponent, high, apply(Op.FMA, exponent, low, rest) + m)


def log(let: Let, x: Expr) -> Expr:
    return _where_defined(x, _natural(_parts(let, x)))


def log1p(let: Let, x: Expr) -> Expr:
    total = let(x + 1.0)
    parts = _parts(let, total)
    rounded_away = (x - (total - 1.0)) / total
    result = _natural(parts._replace(rest=parts.rest + rounded_away))
    return select(apply(Op.EQ, x, 0.0), x, _where_defined(total, result))


def log2(let: Let, x: Expr) -> Expr:
    exponent, m, rest = _parts(let, x)
    return _where_defined(x, apply(Op.FMA, m + rest, 1 / math.log(2), exponent))


def log10(let: Let, x: Expr) -> Expr:
    """Only the last sum rounds much, so a power of ten gives a whole number."""
    (exponent, m, rest), (high, low) = _parts(let, x), _LOG10_OF_2
    small = apply(Op.FMA, m + rest, math.log10(math.e), exponent * low)
    return _where_defined(x, apply(Op.FMA, exponent, high, small))


def _log1p_or_far(let: Let, size: Expr, near: Expr) -> Expr:
    """`log1p(near)`, or `log(2 * size)` where the two agree and `near` might overflow."""
    is_far = let(size > 2.0**28)
    result = let(log1p(let, let(select(is_far, size - 1.0, near))))
    return select(is_far, result + math.log(2), result)


def asinh(let: Let, x: Expr) -> Expr:
    size, square = let(abs(x)), let(x * x)
    near = size + square / (apply(Op.SQRT, square + 1.0) + 1.0)
    return with_sign_of(x, _log1p_or_far(let, size, near))


def acosh(let: Let, x: Expr) -> Expr:
    t = let(x - 1.0)
    result = _log1p_or_far(let, x, t + apply(Op.SQRT, apply(Op.FMA, t, t, t + t)))
    return select(x < 1.0, math.nan, result)


def atanh(let: Let, x: Expr) -> Expr:
    size = let(abs(x))
    return with_sign_of(x, 0.5 * log1p(let, let((size + size) / (1.0 - size))))
