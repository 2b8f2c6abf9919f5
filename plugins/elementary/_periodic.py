"""`sin` and `cos` of float32 and float64, within 4 ulp for arguments up to `REACH`."""

import math

from treadle.ir import DType, Expr, Op, apply
from treadle.plugins.elementary._arithmetic import Let, bits_of, polynomial, select
from treadle.plugins.elementary._double import DOUBLE, ROUNDER

REACH = 2.0**20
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


def _shifted_sine(let: Let, x: Expr, quarters: int) -> Expr:
    """The sine of an angle that is some quarter turns more than `x`."""
    dtype, width, rest = x.dtype, 8 * x.dtype.itemsize, let(x.cast(DOUBLE))
    shifted = let(rest * (2 / math.pi) + ROUNDER)
    turns = let(shifted - ROUNDER)
    pieces = _QUARTER_TURN if dtype is DOUBLE else (_QUARTER_TURN[0], sum(_QUARTER_TURN[1:]))
    for piece in pieces:
        rest = let(rest - turns * piece)
    r = let(rest.cast(dtype))
    count = bits_of(shifted) if dtype is DOUBLE else turns.cast(DType.INT32).bitcast(DType.UINT32)
    quadrant, square = let(count + quarters), let(r * r)
    sine, cosine = (polynomial(let, square, fits[dtype]) for fits in (_SINE, _COSINE))
    value = select(apply(Op.EQ, quadrant & 1, 0), r * sine, cosine)
    return apply(Op.XOR, bits_of(value), apply(Op.SHL, quadrant & 2, width - 2)).bitcast(dtype)


def sin(let: Let, x: Expr) -> Expr:
    return _shifted_sine(let, x, 0)


def cos(let: Let, x: Expr) -> Expr:
    return _shifted_sine(let, x, 1)
