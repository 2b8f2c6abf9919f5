"""float32 `exp`, `log`, `tanh` and `erf` from arithmetic, bit operations and selects.

The polynomials are minimax fits for relative error, lowest coefficient first, on the ranges
that each function states. All four stay within 4 ulp, and pass NaN on.
"""

import math

from treadle.ir import DType, Expr, Literal, Op, apply
from treadle.plugins.elementary._arithmetic import (
    Let,
    exponential,
    nearest_whole,
    polynomial,
    power_of_two,
    select,
    with_sign_of,
)

FLOAT, INT = DType.FLOAT32, DType.INT32

_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def exp(let: Let, x: Expr, *, scales: bool) -> Expr:
    fit = (1, 0.99999946, 0.49999142, 0.16668175, 0.041898876, 0.008262535)  # |r| < .347
    ln2 = _LN2_HIGH, _LN2_LOW
    return exponential(let, x, ln2, lambda r: polynomial(let, r, fit), scales=scales)


def tanh(let: Let, x: Expr) -> Expr:
    """`h / (h + 1)`, where `h` is `expm1(2 * |x|) / 2`."""
    size = let(apply(Op.MIN, abs(x), 10.0))
    whole, biased = nearest_whole(let, size, 2 / math.log(2), 127)
    scale = let(power_of_two(biased, FLOAT))
    r = let(apply(Op.FMA, whole, -math.log(2) / 2, size))  # as its error grows, tanh flattens
    fit = (1, 0.6666619, 0.3333347, 0.13385804, 0.044479303)  # |r| < .174
    small = apply(Op.FMA, r * r, polynomial(let, r, fit), r)
    h = let(apply(Op.FMA, scale, small, apply(Op.FMA, scale, 0.5, -0.5)))
    return with_sign_of(x, h / (h + 1.0))


def erf(let: Let, x: Expr) -> Expr:
    """`1 - (1 - e)**8`, since the eighth root of `erfc` is close to a polynomial.

    Each of the three squarings turns `e` into `2 * e - e * e`, which keeps a small one accurate.
    """
    size = let(apply(Op.MIN, abs(x), 3.95))
    fit = (
        *(0.12837917, 0.5570428, 0.016713303, -0.05271646),
        *(-0.0014892335, 0.0041010813, -0.0007105177, 3.83529e-05),
    )
    eightfold = let(
        apply(Op.FMA, size, polynomial(let, size, fit), size)
    )  # or subnormals lose bits
    e = let(eightfold * apply(Op.FMA, eightfold, -1 / 64, 1 / 4))
    for _ in range(2):
        e = let(apply(Op.FMA, -e, e, e + e))
    return with_sign_of(x, e)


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
