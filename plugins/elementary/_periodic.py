"""`sin`, `cos` and `tan` of float32 and float64, within 4 ulp. The library takes huge angles."""

import math

from treadle.ir import DType, Expr, Op, apply
from treadle.plugins.elementary._arithmetic import (
    Let,
    Partly,
    bits_of,
    nearest_whole,
    polynomial,
    select,
)

DOUBLE = DType.FLOAT64
_REACH = 2.0**20
# pi / 2 in pieces. All but the last have 33 bits, so their multiples within reach are exact.
_PIECES = "0x1.921fb544p+0 0x1.0b4611a6p-34 0x1.3198a2ep-69 0x1.b839a252049cp-104"
_QUARTER_TURN = tuple(map(float.fromhex, _PIECES.split()))
# Near-minimax fits for |r| < pi / 4, as polynomials in r**2.
_SINE = {
    DType.FLOAT32: (1, -0.166666546, 0.00833216561, -0.00019516306),
    DOUBLE: (
        *(1, -0.16666666666666632, 0.008333333333322368, -0.00019841269829765204),
        *(2.7557313677789333e-06, -2.5050756062406614e-08, 1.5896685448549443e-10),
    ),
}
_COSINE = {
    DType.FLOAT32: (1, -0.5, 0.0416666475, -0.00138873966, 2.44414836e-05),
    DOUBLE: (
        *(1, -0.5, 0.0416666666666666, -0.0013888888888874157, 2.4801587289500643e-05),
        *(-2.755731435691999e-07, 2.087572380323446e-09, -1.1359671379013227e-11),
    ),
}


def _reduced(let: Let, x: Expr) -> tuple[Expr, Expr, Expr]:
    """The nearest number of quarter turns, and the sine and cosine of what they leave."""
    dtype, wide = x.dtype, let(x.cast(DOUBLE))
    turns, count = nearest_whole(let, wide, 2 / math.pi, 0)
    first, second, third, last = _QUARTER_TURN
    rest = let(wide - turns * first)
    if dtype is DOUBLE:
        step = let(turns * second)
        r = let(rest - step)
        rounded_away = (rest - r) - step  # tan could not afford to round r twice
        r = let(r - (turns * third - rounded_away) - turns * last)
    else:
        r = let((rest - turns * (second + third)).cast(dtype))
        count = count.cast(DType.UINT32)
    square = let(r * r)
    sine, cosine = (polynomial(let, square, fits[dtype]) for fits in (_SINE, _COSINE))
    return count, let(r * sine), cosine


def _shifted_sine(let: Let, x: Expr, quarters: int) -> Expr:
    """The sine of an angle that is some quarter turns more than `x`."""
    count, sine, cosine = _reduced(let, x)
    quadrant = let(count + quarters)
    value = select(apply(Op.EQ, quadrant & 1, 0), sine, cosine)
    sign = apply(Op.SHL, quadrant & 2, 8 * x.dtype.itemsize - 2)
    return apply(Op.XOR, bits_of(value), sign).bitcast(x.dtype)


def sin(let: Let, x: Expr) -> Partly:
    return Partly(_shifted_sine(let, x, 0), abs(x) > _REACH)


def cos(let: Let, x: Expr) -> Partly:
    return Partly(_shifted_sine(let, x, 1), abs(x) > _REACH)


def tan(let: Let, x: Expr) -> Partly:
    count, sine, cosine = _reduced(let, x)
    is_even = let(apply(Op.EQ, count & 1, 0))
    quotient = select(is_even, sine, cosine) / select(is_even, cosine, -sine)
    return Partly(quotient, abs(x) > _REACH)
