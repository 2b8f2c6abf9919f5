"""Operations on floats that some devices have an instruction for, in those that all have."""

import numpy as np

from treadle.ir import DType, Expr, Op, apply
from treadle.plugins.cfamily._dialect import SIGNED, UNSIGNED


def _minimum(a: Expr, b: Expr) -> Expr:
    return apply(Op.SELECT, apply(Op.NE, b, b), b, apply(Op.SELECT, b < a, b, a))


def _maximum(a: Expr, b: Expr) -> Expr:
    return apply(Op.SELECT, apply(Op.NE, b, b), b, apply(Op.SELECT, a < b, b, a))


def _scale(a: Expr, b: Expr) -> Expr:
    """Three powers of two span every exponent. The farthest comes last, so only it rounds."""
    limits, rest, powers = np.finfo(a.dtype.numpy), apply(Op.FLOOR, b), []
    for _ in range(3):
        part = apply(Op.MIN, apply(Op.MAX, rest, limits.minexp), limits.maxexp - 1)
        bias = 2.0**limits.nmant + limits.maxexp - 1
        biased = (part + bias).bitcast(UNSIGNED[a.dtype.itemsize])
        powers.append(apply(Op.SHL, biased, limits.nmant).bitcast(a.dtype))
        rest = rest - part
    return a * powers[2] * powers[1] * powers[0]


def fitted(x: Expr, signed: DType) -> Expr:
    """A float that C can convert to `int32` or `int64`, with the result that `Op.CAST` has."""
    limit = 2.0 ** (8 * signed.itemsize - 1)
    return apply(Op.SELECT, abs(x) < limit, x, -limit)


def through_signed(x: Expr, dtype: DType) -> Expr:
    """A float as any other integer."""
    if dtype.itemsize < 4:
        return x.cast(DType.INT32).cast(dtype)
    top = 2 ** (8 * dtype.itemsize - 1)
    is_high = x >= top
    low = apply(Op.SELECT, is_high, x - top, x).cast(SIGNED[dtype.itemsize]).bitcast(dtype)
    return apply(Op.SELECT, is_high, apply(Op.XOR, low, top), low)


FORMULAS = {Op.MIN: _minimum, Op.MAX: _maximum, Op.SCALE: _scale}
