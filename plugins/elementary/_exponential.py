"""`exp`, `exp2`, `expm1`, `sinh` and `cosh` of float32 and float64, within 4 ulp."""

import math

import numpy as np

from treadle.ir import DType, Expr, Op, apply
from treadle.plugins.elementary._arithmetic import (
    LN2,
    Let,
    clamped,
    long_polynomial,
    nearest_whole,
    polynomial,
    power_of_two,
    select,
    with_sign_of,
)

# Near-minimax fits for |r| < .347.
_SINGLE_EXP = (1, 0.99999946, 0.49999142, 0.16668175, 0.041898876, 0.008262535)
EXP_TAIL = {  # (exp(r) - 1 - r) / r**2
    DType.FLOAT32: (0.5, 0.16666548, 0.041666836, 0.008366127, 0.0013899782),
    DType.FLOAT64: (
        *(0.5000000000000011, 0.16666666666666477, 0.04166666666652479, 0.008333333333459777),
        *(0.001388888894479982, 0.0001984126957502058, 2.4801492047053525e-05),
        *(2.7557528895837993e-06, 2.763058278941128e-07, 2.501745739175214e-08),
    ),
}
_HYPERBOLIC_DEGREE = {DType.FLOAT32: 7, DType.FLOAT64: 13}  # of Taylor's series, in that range


def _top(x: Expr) -> int:
    """The least power of two that overflows."""
    return int(np.finfo(x.dtype.numpy).maxexp)


def _remainder(let: Let, x: Expr, whole: Expr) -> Expr:
    high, low = LN2[x.dtype]
    return let(apply(Op.FMA, whole, -low, apply(Op.FMA, whole, -high, x)))


def _near_zero(let: Let, r: Expr) -> Expr:
    if r.dtype is DType.FLOAT32:
        return polynomial(let, r, _SINGLE_EXP)
    return long_polynomial(let, r, (1, 1, *EXP_TAIL[r.dtype]))


def scaled(let: Let, mantissa: Expr, whole: Expr, twice_biased: Expr, *, scales: bool) -> Expr:
    if scales:
        return apply(Op.SCALE, mantissa, whole)
    half = let(apply(Op.SHR, twice_biased, 1))  # two steps reach both subnormals and infinity
    first, second = (power_of_two(part, whole.dtype) for part in (half, twice_biased - half))
    return mantissa * first * second


def exp(let: Let, x: Expr, *, scales: bool) -> Expr:
    """`scales` says that `SCALE` is one instruction."""
    # Masked attention scores land at the lower bound. It is far enough down to give a plain zero,
    # since a subnormal result costs some processors a microcode assist.
    x = clamped(let, x, -1.125 * _top(x), 0.75 * _top(x))
    whole, biased = nearest_whole(let, x, 1 / math.log(2), 2 * (_top(x) - 1))
    return scaled(let, _near_zero(let, _remainder(let, x, whole)), whole, biased, scales=scales)


def exp2(let: Let, x: Expr, *, scales: bool) -> Expr:
    x = clamped(let, x, -1.625 * _top(x), 1.125 * _top(x))
    whole, biased = nearest_whole(let, x, 1, 2 * (_top(x) - 1))
    return scaled(
        let, _near_zero(let, let((x - whole) * math.log(2))), whole, biased, scales=scales
    )


def exp_of_sum(let: Let, x: Expr, small: Expr, factor: Expr) -> Expr:
    """`factor * exp(x + small)`, without rounding the sum. `x` may just underflow, but no more."""
    whole, biased = nearest_whole(let, x + small, 1 / math.log(2), 2 * (_top(x) - 1))
    r = let(_remainder(let, x, whole) + small)
    less_one = apply(Op.FMA, r * r, long_polynomial(let, r, EXP_TAIL[x.dtype]), r)
    return scaled(let, apply(Op.FMA, factor, less_one, factor), whole, biased, scales=False)


def moderate_exp(let: Let, x: Expr) -> Expr:
    """For an argument whose result is a normal number."""
    whole, biased = nearest_whole(let, x, 1 / math.log(2), _top(x) - 1)
    return _near_zero(let, _remainder(let, x, whole)) * power_of_two(biased, x.dtype)


def expm1(let: Let, x: Expr) -> Expr:
    """It computes half of the result, because the whole scale may overflow before that does."""
    within = clamped(let, x, -40.0, (_top(x) + 0.25) * math.log(2))
    whole, biased = nearest_whole(let, within, 1 / math.log(2), _top(x) - 2)
    r, scale = _remainder(let, within, whole), let(power_of_two(biased, x.dtype))
    small = apply(Op.FMA, r * r, long_polynomial(let, r, EXP_TAIL[x.dtype]), r)
    half = let(apply(Op.FMA, scale, small, scale - 0.5))
    return select(abs(x) < 2.0**-60, x, half + half)


def _hyperbolic(let: Let, x: Expr, *, odd: bool) -> Expr:
    """`sinh(|x|)` or `cosh(x)`, by the formula for a sum, at `k * log(2) + r`.

    As `expm1` does, it computes half of the result.
    """
    size = let(apply(Op.MIN, abs(x), (_top(x) + 1.25) * math.log(2)))
    k, rising = nearest_whole(let, size, 1 / math.log(2), _top(x) - 3)
    _, falling = nearest_whole(let, apply(Op.MIN, k, 64.0), -1, _top(x) - 3)  # or it underflows
    up, down = (let(power_of_two(biased, x.dtype)) for biased in (rising, falling))
    own, other = (let(up - down), up + down) if odd else (let(up + down), up - down)
    square = let((r := _remainder(let, size, k)) * r)
    series = [1 / math.factorial(n) for n in range(_HYPERBOLIC_DEGREE[x.dtype] + 1)]
    sinh_r = apply(Op.FMA, r * square, polynomial(let, square, series[3::2]), r)
    cosh_r_less_one = square * polynomial(let, square, series[2::2])
    half = let(own + apply(Op.FMA, other, sinh_r, own * cosh_r_less_one))
    return half + half


def sinh(let: Let, x: Expr) -> Expr:
    return select(abs(x) < 2.0**-60, x, with_sign_of(x, _hyperbolic(let, x, odd=True)))


def cosh(let: Let, x: Expr) -> Expr:
    return _hyperbolic(let, x, odd=False)
