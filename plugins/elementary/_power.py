"""`pow`, `cbrt` and `hypot` of float32 and float64, within 2 ulp, and powers of integers.

Before its last rounding, a power or a root is off by less than half an ulp. So a result that the
type holds exactly, such as `10.0 ** 3`, comes out exactly.
"""

import math

import numpy as np

from treadle.ir import DType, Expr, Literal, Op, apply
from treadle.plugins.elementary._arithmetic import (
    LN2,
    Let,
    Partly,
    clamped,
    leading_bits,
    long_polynomial,
    nearest_whole,
    polynomial,
    power_of_two,
    select,
    with_sign_of,
)
from treadle.plugins.elementary._exponential import EXP_TAIL, scaled
from treadle.plugins.elementary._logarithm import decomposed

SINGLE, DOUBLE = DType.FLOAT32, DType.FLOAT64
_SCALE = (0.9617966860532761, 7.872699542894897e-09)  # 2 / (3 * log(2)), as 26 bits and the rest
_ATANH_TAIL = (  # a Chebyshev fit of (3 atanh(s) - 3 s - s**3) / s**5 in s**2, for |s| < .172
    *(0.6, 0.42857142857144065, 0.3333333333247323, 0.27272727505488853),
    *(0.23076892187643525, 0.2000222095693801, 0.1755898223475129, 0.1758865683271736),
)


def _single_power(let: Let, x: Expr, y: Expr) -> Expr:
    """float64 has the bits to spare, so short Taylor series will do."""
    exponent, m = (let(part.cast(DOUBLE)) for part in decomposed(let, x))
    s = let(m / (m + 2.0))
    series = long_polynomial(let, let(s * s), [2 / math.log(2) / n for n in range(1, 14, 2)])
    z = clamped(let, apply(Op.FMA, s, series, exponent) * y.cast(DOUBLE), -200.0, 200.0)
    whole, biased = nearest_whole(let, z, 1, 1023)
    terms = [math.log(2) ** n / math.factorial(n) for n in range(9)]
    return (long_polynomial(let, let(z - whole), terms) * power_of_two(biased, DOUBLE)).cast(SINGLE)


def _long_log2(let: Let, x: Expr) -> tuple[Expr, Expr]:
    """`log2(x)` to 63 bits: the first 26, and the rest. It is `2 atanh(s) / log(2)` again.

    Each name that ends in `high` has so few bits that the products of such names are exact.
    """
    exponent, m = decomposed(let, x)
    inverse = let(1.0 / (m + 2.0))
    s_high, m_high = let(leading_bits(m * inverse, 17)), let(leading_bits(m, 26))
    s_low = let((m - 2.0 * s_high - s_high * m_high - s_high * (m - m_high)) * inverse)
    s, square_high = let(s_high + s_low), let(s_high * s_high)
    square, linear, cube = let(s * s), let(3.0 * s_high), let(square_high * s_high)
    tail = square * square * s * long_polynomial(let, square, _ATANH_TAIL)
    head = let(linear + cube)
    of_low = s_low * (apply(Op.FMA, s, s_high, square) + square_high + 3.0)
    rest = let(of_low + (linear - head + cube) + tail)
    t_high = let(leading_bits(head + rest, 26))  # of 3 atanh(s)
    product = let(t_high * _SCALE[0])
    small = let(apply(Op.FMA, head - t_high + rest, sum(_SCALE), t_high * _SCALE[1]))
    log_high = let(leading_bits(exponent + product + small, 26))
    return log_high, let(exponent - log_high + product + small)


def _double_power(let: Let, x: Expr, y: Expr) -> Expr:
    (log_high, log_low), y = _long_log2(let, x), clamped(let, y, -(2.0**70), 2.0**70)
    y_high = let(leading_bits(y, 26))
    z_high, z_low = let(y_high * log_high), let(apply(Op.FMA, y - y_high, log_high, y * log_low))
    z = let(z_high + z_low)
    whole, biased = nearest_whole(let, clamped(let, z, -1100.0, 1100.0), 1, 2 * 1023)
    f_high = let(leading_bits(z_high - whole + z_low, 20))
    f_low = z_high - whole - f_high + z_low
    r_high = let(f_high * LN2[DOUBLE][0])
    r_low = let(apply(Op.FMA, f_low, math.log(2), f_high * LN2[DOUBLE][1]))
    r, head = let(r_high + r_low), let(r_high + 1.0)
    tail = long_polynomial(let, r, EXP_TAIL[DOUBLE])
    mantissa = head + apply(Op.FMA, r * r, tail, 1.0 - head + r_high + r_low)
    return scaled(let, select(abs(z) < 1100.0, mantissa, 1.0), whole, biased, scales=False)


def power(let: Let, x: Expr, y: Expr) -> Expr:
    size, infinity = let(abs(x)), Literal(math.inf, x.dtype)
    result = (_single_power if x.dtype is SINGLE else _double_power)(let, size, y)
    is_ordinary = let((size > 0.0) & (size < math.inf))
    extreme = select(apply(Op.EQ, size < 1.0, y < 0.0), infinity, 0.0)
    result = select(is_ordinary, result, extreme)
    is_whole = let(apply(Op.EQ, apply(Op.FLOOR, y), y))
    is_odd = is_whole & apply(Op.NE, apply(Op.FLOOR, y * 0.5), y * 0.5)
    is_undefined = (is_ordinary & (x < 0.0) & ~is_whole) | apply(Op.NE, x, x) | apply(Op.NE, y, y)
    result = select(is_undefined, math.nan, with_sign_of(select(is_odd, x, 0.0), result))
    is_infinite = apply(Op.EQ, abs(y), math.inf)
    is_one = apply(Op.EQ, y, 0.0) | apply(Op.EQ, select(is_infinite, size, x), 1.0)
    return select(is_one | apply(Op.EQ, x, 1.0), 1.0, result)


def integer_power(let: Let, base: Expr, exponent: Expr) -> Partly:
    """By squaring, for the small exponents that most powers have."""
    result = select(apply(Op.EQ, exponent & 1, 0), 1, base)
    for bit in (2, 4, 8):
        base = let(base * base)
        result = let(result * select(apply(Op.EQ, exponent & bit, 0), 1, base))
    return Partly(result, apply(Op.NE, apply(Op.SHR, exponent, 4), 0))


def _binomial_series(exponent: float, count: int) -> list[float]:
    """The first coefficients of `(1 + u) ** exponent`."""
    return [math.prod((exponent - k) / (k + 1) for k in range(n)) for n in range(count)]


def cbrt(let: Let, x: Expr) -> Expr:
    """A guess with so few bits that its cube is exact, and a series that corrects it."""
    size, limits = let(abs(x)), np.finfo(x.dtype.numpy)
    exponent, m = decomposed(let, size)
    third, biased = nearest_whole(let, exponent, 1 / 3, limits.maxexp - 1)
    left = let(exponent - 3.0 * third)  # -1, 0 or 1, where each parabola below is a power of it
    cube = let((m + 1.0) * polynomial(let, left, (1, 0.75, 0.25)))
    rough = polynomial(let, m, _binomial_series(1 / 3, 5))
    rough *= polynomial(let, left, (1, 0.23311, 0.02681))
    guess = let(leading_bits(rough, (limits.nmant + 1) // 3))
    excess = let((guess * guess * guess - cube) / cube)
    series = polynomial(let, excess, _binomial_series(-1 / 3, 6)[1:])
    root = apply(Op.FMA, guess * excess, series, guess) * power_of_two(biased, x.dtype)
    return select((size > 0.0) & (size < math.inf), with_sign_of(x, root), x)


def hypot(let: Let, x: Expr, y: Expr) -> Expr:
    """The sides are scaled by a power of two if their squares would leave the range."""
    a, b, one = let(abs(x)), let(abs(y)), Literal(1, x.dtype)
    limit, factor = (2.0**450, 2.0**600) if x.dtype is DOUBLE else (2.0**50, 2.0**90)
    is_large, is_small = let(a + b > limit), let(a + b < 1 / limit)
    scale = let(select(is_large, 1 / factor, select(is_small, factor, one)))
    inverse = select(is_large, factor, select(is_small, 1 / factor, one))
    p, q = let(a * scale), let(b * scale)
    length = apply(Op.SQRT, apply(Op.FMA, p, p, q * q)) * inverse
    return select(apply(Op.EQ, a, math.inf) | apply(Op.EQ, b, math.inf), math.inf, length)
