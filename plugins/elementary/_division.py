"""Floor division and remainders of integers and floats, by arithmetic on floats.

No common processor divides vectors of integers, and the C library's `fmod` is a loop over bits.
The results here are exact.
"""

import numpy as np

from treadle.ir import DType, Expr, Literal, Op, apply
from treadle.plugins.elementary._arithmetic import (
    Let,
    Partly,
    leading_bits,
    select,
    with_sign_of,
)

SINGLE, DOUBLE = DType.FLOAT32, DType.FLOAT64
_INTEGER_REACH = 2**48  # the rounding errors of a quotient stay below half of `1 / b` up to here
_QUOTIENT_BITS = 26  # such a quotient times either half of a float64 is exact


def _rounder(dtype: DType) -> tuple[float, int]:
    """A float whose last place is worth 1, and its bits."""
    rounder = np.array(1.5 * 2.0 ** np.finfo(dtype.numpy).nmant, dtype.numpy)
    return rounder.item(), rounder.view(f"i{dtype.itemsize}").item()


def _as_float(x: Expr) -> Expr:
    """Exactly. AVX2 converts only int32, so wider integers go into the low bits of a float."""
    if x.dtype.itemsize < 4 or x.dtype is DType.INT32:
        return x.cast(SINGLE if x.dtype.itemsize < 4 else DOUBLE)
    rounder, bits = _rounder(DOUBLE)
    return (x.cast(DType.INT64) + bits).bitcast(DOUBLE) - rounder


def _floor_quotient(let: Let, a: Expr, b: Expr) -> Expr:
    """`a / b + 1 / |2 * b|` has the same floor, and is never within rounding of a whole number.

    So a product with the reciprocal will do, which for a scalar `b` is taken outside the loop.
    """
    divisor = let(_as_float(b))
    reciprocal = let(select(apply(Op.EQ, divisor, 0.0), 0.0, 1.0 / divisor))
    lowered = apply(Op.FMA, _as_float(a), reciprocal, abs(reciprocal) * 0.5 - 0.5)
    rounder, bits = _rounder(divisor.dtype)
    whole = (lowered + rounder).bitcast(DType.INT32 if divisor.dtype is SINGLE else DType.INT64)
    return let((whole - bits if a.dtype.itemsize == 8 else whole).cast(a.dtype))


def _fixed_quotient(let: Let, a: Expr, b: Expr) -> Expr:
    """By a positive constant, for which the C compiler multiplies. `a // b` is `~(~a // b)`."""
    assert isinstance(b, Literal)
    unsigned, flips = DType(f"uint{8 * a.dtype.itemsize}"), let(-(a < 0).cast(a.dtype))
    quotient = apply(Op.TRUNC_DIV, apply(Op.XOR, a, flips).cast(unsigned), int(b.value))
    return let(apply(Op.XOR, quotient.cast(a.dtype), flips))


def _beyond_reach(x: Expr) -> Expr:
    if x.dtype.kind == "u":
        return x >= _INTEGER_REACH
    return apply(Op.NE, (x + _INTEGER_REACH) & -2 * _INTEGER_REACH, 0)


def of_integers(op: Op, let: Let, a: Expr, b: Expr) -> Expr | Partly:
    """`FLOOR_DIV`, `FLOOR_MOD` or `TRUNC_DIV`."""
    divisor = int(b.value) if isinstance(b, Literal) else 0
    if op is not Op.TRUNC_DIV and divisor > 0 and divisor.bit_count() == 1:
        return a & divisor - 1 if op is Op.FLOOR_MOD else apply(Op.SHR, a, divisor.bit_length() - 1)
    is_fixed = divisor > 0 and a.dtype.itemsize < 8
    result = (_fixed_quotient if is_fixed else _floor_quotient)(let, a, b)
    if op is Op.FLOOR_MOD:
        result = select(apply(Op.EQ, b, 0), 0, a - result * b)
    elif op is Op.TRUNC_DIV:
        result = select((result < 0) & apply(Op.NE, result * b, a), result + 1, result)
    return Partly(result, _beyond_reach(a) | _beyond_reach(b)) if a.dtype.itemsize == 8 else result


def _truncated_remainder(let: Let, a: Expr, b: Expr) -> Partly:
    x, y = (let(abs(operand).cast(DOUBLE)) for operand in (a, b))
    quotient = let(apply(Op.FLOOR, x / y))  # rounding may have made it one too large
    if a.dtype is SINGLE:
        rest = let(x - quotient * y)
    else:
        high = let(leading_bits(y, _QUOTIENT_BITS))
        rest = let(x - quotient * high - quotient * (y - high))
    size = select(rest < 0.0, rest + y, rest).cast(a.dtype)
    is_ordinary = (quotient < 2.0**_QUOTIENT_BITS) & (x + y < 2.0**1000)
    return Partly(let(with_sign_of(a, size)), let(~is_ordinary))


def of_floats(op: Op, let: Let, a: Expr, b: Expr) -> Partly:
    """`FMOD`, and from it `FLOOR_MOD` and `FLOOR_DIV` by the steps that Python and NumPy take."""
    rest, unless = _truncated_remainder(let, a, b)
    if op is Op.FMOD:
        return Partly(rest, unless)
    is_opposed = let(select(b < 0.0, -rest, rest) < 0.0)
    if op is Op.FLOOR_MOD:
        return Partly(with_sign_of(b, abs(select(is_opposed, rest + b, rest))), unless)
    quotient = let((a - rest) / b - is_opposed.cast(a.dtype))
    below = let(apply(Op.FLOOR, quotient))
    whole = select(quotient - below > 0.5, below + 1.0, below)
    return Partly(with_sign_of(a * b, abs(whole)), unless)
