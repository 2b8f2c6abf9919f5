"""float64 `exp`, `log`, `tanh` and `erf` from arithmetic, bit operations and selects.

The polynomials are near-minimax fits for the error of the result, on the ranges that each function
states. All four stay within 4 ulp, and pass NaN on.
"""

import math

from treadle.ir import DType, Expr, Literal, Op, apply
from treadle.plugins.elementary._arithmetic import (
    Let,
    bits_of,
    exponential,
    long_polynomial,
    nearest_whole,
    power_of_two,
    select,
    with_sign_of,
)

DOUBLE = DType.FLOAT64
ROUNDER = 1.5 * 2**52  # adding it rounds to an integer, which then sits in the low bits
_LN2_HIGH = 0.6931471803691238  # few enough bits that its product with an exponent is exact
_LN2_LOW = 1.9082149292705877e-10

_EXP = (  # |r| < .347
    *(1, 1, 0.5000000000000011, 0.16666666666666477, 0.04166666666652479, 0.008333333333459777),
    *(0.001388888894479982, 0.0001984126957502058, 2.4801492047053525e-05),
    *(2.7557528895837993e-06, 2.763058278941128e-07, 2.501745739175214e-08),
)
_ATANH = (  # (2 atanh(s) / s - 2) / s**2, for |s| < .172
    *(0.6666666666666734, 0.39999999999415176, 0.28571428742623506, 0.22222198536429716),
    *(0.1818356647707471, 0.15313993150532987, 0.1479653221983961),
)
_TANH = (  # |x| < .625
    *(-0.3333333333333289, 0.13333333333265673, -0.05396825393267827, 0.021869487604316694),
    *(-0.00886322133401533, 0.0035919916152672275, -0.0014549704802985835, 0.0005863520513595928),
    *(-0.0002286317977457893, 7.721711909400286e-05, -1.6106404271252455e-05),
)
_ERF = (  # |x| < 1
    *(0.12837916709551256, -0.37612638903183543, 0.11283791670945191, -0.026866170643266563),
    *(0.005223977607346673, -0.0008548325986131215, 0.00012055295217229487),
    *(-1.4924742741745052e-05, 1.644749469865779e-06, -1.620900522378792e-07),
    *(1.3722259577855616e-08, -7.799889078195129e-10),
)
_LOG_ERFC = (  # log(erfc(1 + t)) for t from 0 to 5
    *(-1.8496055099332496, -2.6389675142344373, -0.8431072563759471, -0.041561097707208366),
    *(0.010033822052845509, -0.001977883123740272, 0.00023724943173818492, 2.646386409482472e-05),
    *(-2.7491903719925183e-05, 1.003765371968672e-05, -2.4636816837675003e-06),
    *(4.234013599379285e-07, -4.6330984523131e-08, 2.17140416487947e-09),
    *(1.1355282672279217e-10, -1.439574744117103e-11),
)


def exp(let: Let, x: Expr, *, scales: bool) -> Expr:
    ln2 = _LN2_HIGH, _LN2_LOW
    return exponential(let, x, ln2, lambda r: long_polynomial(let, r, _EXP), scales=scales)


def _moderate_exp(let: Let, x: Expr) -> Expr:
    """For an argument whose result is a normal number."""
    whole, biased = nearest_whole(let, x, 1 / math.log(2), 1023)
    rest = let(apply(Op.FMA, whole, -_LN2_LOW, apply(Op.FMA, whole, -_LN2_HIGH, x)))
    return long_polynomial(let, rest, _EXP) * power_of_two(biased, DOUBLE)


def tanh(let: Let, x: Expr) -> Expr:
    size, square = let(apply(Op.MIN, abs(x), 20.0)), let(x * x)
    near = apply(Op.FMA, size * square, long_polynomial(let, square, _TANH), size)
    far = 1.0 - 2.0 / (_moderate_exp(let, let(size + size)) + 1.0)
    return with_sign_of(x, select(size < 0.625, near, far))


def erf(let: Let, x: Expr) -> Expr:
    size = let(apply(Op.MIN, abs(x), 6.0))
    near = apply(Op.FMA, size, long_polynomial(let, let(size * size), _ERF), size)
    far = 1.0 - _moderate_exp(let, long_polynomial(let, let(size - 1.0), _LOG_ERFC))
    return with_sign_of(x, select(size < 1.0, near, far))


def log(let: Let, x: Expr) -> Expr:
    subnormal = let(x < 2.0**-1022)
    bits = let(bits_of(select(subnormal, x * 2.0**52, x)))
    # This leaves 1 + m between sqrt(1/2) and sqrt(2).
    biased = let(apply(Op.SHR, bits + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD), 52))
    m = let((bits - apply(Op.SHL, biased - 1023, 52)).bitcast(DOUBLE) - 1.0)
    # AVX2 cannot convert a 64-bit integer, so the exponent goes into the low bits of 2**52.
    bias = select(subnormal, Literal(2.0**52 + 1023 + 52, DOUBLE), 2.0**52 + 1023)
    scale = let((biased | 0x4330000000000000).bitcast(DOUBLE) - bias)
    s, half_square = let(m / (m + 2.0)), let(0.5 * m * m)
    square = let(s * s)
    series = apply(Op.FMA, square, long_polynomial(let, square, _ATANH), half_square)
    small = apply(Op.FMA, s, series, scale * _LN2_LOW) - half_square
    result = apply(Op.FMA, scale, _LN2_HIGH, small + m)
    special = select(apply(Op.EQ, x, 0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select(x > 0.0, select(x < math.inf, result, x), special)
