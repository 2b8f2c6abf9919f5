"""Operations that some devices have an instruction for, in those that all have."""

from collections.abc import Callable

import numpy as np

from treadle.ir import DType, Expr, Op, apply
from treadle.plugins.cfamily._dialect import SIGNED, UNSIGNED


def _passing_nan(b: Expr, result: Expr) -> Expr:
    return apply(Op.SELECT, apply(Op.NE, b, b), b, result) if b.dtype.kind == "f" else result


def _minimum(a: Expr, b: Expr) -> Expr:
    return _passing_nan(b, apply(Op.SELECT, b < a, b, a))


def _maximum(a: Expr, b: Expr) -> Expr:
    return _passing_nan(b, apply(Op.SELECT, a < b, b, a))


def _integer_magnitude(a: Expr) -> Expr:
    return apply(Op.SELECT, a < 0, -a, a)


def _with_sign_of(a: Expr, value: Expr) -> Expr:
    bits = UNSIGNED[a.dtype.itemsize]
    sign = a.bitcast(bits) & (1 << 8 * bits.itemsize - 1)
    return (abs(value).bitcast(bits) | sign).bitcast(a.dtype)


def _rint(a: Expr) -> Expr:
    rounder, size = 2.0 ** np.finfo(a.dtype.numpy).nmant, abs(a)  # its last place is worth 1
    return apply(Op.SELECT, size < rounder, _with_sign_of(a, (size + rounder) - rounder), a)


def _floor(a: Expr) -> Expr:
    nearest = _rint(a)
    return apply(Op.SELECT, a < nearest, nearest - 1.0, nearest)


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


FORMULAS: dict[Op, Callable[..., Expr]] = {
    Op.MIN: _minimum,
    Op.MAX: _maximum,
    Op.ABS: _integer_magnitude,
    Op.SCALE: _scale,
    Op.RINT: _rint,
    Op.FLOOR: _floor,
    Op.CEIL: lambda a: -_floor(-a),
}
