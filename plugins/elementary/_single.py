"""float32 `exp`, `log`, `tanh` and `erf` from arithmetic, bit operations and selects.

The polynomials are minimax fits for relative error, lowest coefficient first, on the ranges
that each function states. All four stay within 4 ulp, and pass NaN on.
"""

import math
from collections.abc import Sequence

from treadle.ir import DType, Expr, Literal, Op, apply
from treadle.plugins.elementary._arithmetic import Let, polynomial, select, with_sign_of

FLOAT, INT = DType.FLOAT32, DType.INT32

_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which then sits in the low bits
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def _power_of_two(exponent: Expr) -> Expr:
    """Only the low nine bits of the exponent matter."""
    return apply(Op.SHL, exponent + 127, 23).bitcast(FLOAT)


def _exp_parts(let: Let, x: Expr) -> tuple[Expr, Expr]:
    """(m, n) with exp(x) = m * 2**n, where n is held as `_ROUNDER` leaves it."""
    shifted = let(apply(Op.FMA, x, 1 / math.log(2), _ROUNDER))
    whole = let(shifted - _ROUNDER)
    rest = let(apply(Op.FMA, whole, -_LN2_LOW, apply(Op.FMA, whole, -_LN2_HIGH, x)))
    fit = (1, 1, 0.49999994, 0.166665196, 0.0416683964, 0.00836879667, 0.00138144335)  # |r| < .347
    return polynomial(let, rest, fit), let(shifted.bitcast(INT))


def exp(let: Let, x: Expr) -> Expr:
    # Masked attention scores land far below the range. Computing their underflow would cost
    # a microcode assist for each vector, so they are set aside.
    vanishes = let(x < -104.0)
    mantissa, exponent = _exp_parts(let, let(select(vanishes, 0.0, select(x > 89.0, 89.0, x))))
    half = let(apply(Op.SHR, exponent, 1))  # two steps reach both subnormals and infinity
    return select(vanishes, 0.0, mantissa * _power_of_two(half) * _power_of_two(exponent - half))


def tanh(let: Let, x: Expr) -> Expr:
    size, square = let(apply(Op.ABS, x)), let(x * x)
    fit = (-0.333332807, 0.133314416, -0.0537397154, 0.0206390843, -0.00570498453)  # |x| < .625
    near = apply(Op.FMA, size * square, polynomial(let, square, fit), size)
    mantissa, exponent = _exp_parts(let, let(select(size > 10.0, 20.0, size + size)))
    far = 1.0 - 2.0 / apply(Op.FMA, mantissa, _power_of_two(exponent), 1.0)
    return with_sign_of(x, select(size < 0.625, near, far))


def erf(let: Let, x: Expr) -> Expr:
    size = let(apply(Op.ABS, x))
    size = let(select(size > 4.0, 4.0, size))
    fit: Sequence[float] = (
        0.128379121,
        -0.37612325,
        0.112801805,
        -0.0267113205,
        0.00491756061,
        -0.000563145499,
    )
    near = apply(Op.FMA, size, polynomial(let, let(size * size), fit), size)  # |x| < 1
    fit = (-0.00385445682, -1.61212289, -0.944227993, -0.12787205, 0.0213203076, -0.00165970647)
    logarithm = polynomial(let, size, fit)  # log2(erfc(x)) for x from 1 to 4
    shifted = let(logarithm + _ROUNDER)
    fit = (1, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273)  # 2**r
    mantissa = polynomial(let, let(logarithm - (shifted - _ROUNDER)), fit)
    far = 1.0 - mantissa * _power_of_two(shifted.bitcast(INT))
    return with_sign_of(x, select(size < 1.0, near, far))


def log(let: Let, x: Expr) -> Expr:
    subnormal = let(x < 2.0**-126)
    bits = let(select(subnormal, x * 2.0**23, x).bitcast(INT))
    exponent = let(apply(Op.SHR, bits - 0x3F3504F3, 23))  # leaves m from sqrt(1/2) to sqrt(2)
    m = let((bits - apply(Op.SHL, exponent, 23)).bitcast(FLOAT) - 1.0)
    scale = let(exponent.cast(FLOAT) - select(subnormal, Literal(23, FLOAT), 0.0))
    fit = (
        *(-0.5, 0.333333313, -0.250008225, 0.200012356, -0.166233003),
        *(0.142015025, -0.131605029, 0.127636656, -0.0763632208),
    )
    small = apply(Op.FMA, m * m, polynomial(let, m, fit), scale * _LN2_LOW)
    result = apply(Op.FMA, scale, _LN2_HIGH, small + m)
    special = select(apply(Op.EQ, x, 0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, special)
