"""float32 `tanh` and `erf`, within 4 ulp. They are the cost of GELU, so each is one formula.

The polynomials are near-minimax fits for the error of the result.
"""

import math

from treadle.ir import Expr, Op, apply
from treadle.plugins.elementary._arithmetic import (
    Let,
    nearest_whole,
    polynomial,
    power_of_two,
    with_sign_of,
)


def tanh(let: Let, x: Expr) -> Expr:
    """`h / (h + 1)`, where `h` is `expm1(2 * |x|) / 2`."""
    size = let(apply(Op.MIN, abs(x), 10.0))
    whole, biased = nearest_whole(let, size, 2 / math.log(2), 127)
    scale = let(power_of_two(biased, x.dtype))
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
    # Eight times `e`, or subnormals would lose bits.
    eightfold = let(apply(Op.FMA, size, polynomial(let, size, fit), size))
    e = let(eightfold * apply(Op.FMA, eightfold, -1 / 64, 1 / 4))
    for _ in range(2):
        e = let(apply(Op.FMA, -e, e, e + e))
    return with_sign_of(x, e)
