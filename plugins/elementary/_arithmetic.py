"""The steps that the definitions of elementary functions share."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from treadle.ir import DType, Expr, Literal, Op, apply

Let = Callable[[Expr], Expr]


class Partly(NamedTuple):
    """A result that holds for all but rare operands. Those are left to the scalar operation."""

    result: Expr
    unless: Expr


# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
LN2 = {
    DType.FLOAT32: (0.693359375, math.log(2) - 0.693359375),
    DType.FLOAT64: (0.6931471803691238, 1.9082149292705877e-10),
}


def polynomial(let: Let, x: Expr, coefficients: Sequence[float]) -> Expr:
    """By Horner's rule, with the lowest coefficient first."""
    result: Expr = Literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = let(apply(Op.FMA, result, x, coefficient))
    return result


def long_polynomial(let: Let, x: Expr, coefficients: Sequence[float]) -> Expr:
    """Estrin's scheme, whose steps overlap. The two lowest terms come last, for accuracy."""
    terms: list[Expr] = [Literal(coefficient, x.dtype) for coefficient in coefficients[2:]]
    power = x
    while len(terms) > 1:
        pairs = [terms[k : k + 2] for k in range(0, len(terms), 2)]
        terms = [let(apply(Op.FMA, p[1], power, p[0])) if len(p) == 2 else p[0] for p in pairs]
        power = let(power * power) if len(terms) > 1 else power
    return let(apply(Op.FMA, apply(Op.FMA, terms[0], x, coefficients[1]), x, coefficients[0]))


def select(condition: Expr, a: Expr | float, b: Expr | float) -> Expr:
    return apply(Op.SELECT, condition, a, b)


def clamped(let: Let, x: Expr, low: float, high: float) -> Expr:
    return let(apply(Op.MIN, apply(Op.MAX, x, low), high))


def bits_of(x: Expr) -> Expr:
    """Unsigned, because AVX2 cannot shift signed 64-bit lanes right."""
    return x.bitcast(DType.UINT64 if x.dtype.itemsize == 8 else DType.UINT32)


def leading_bits(x: Expr, count: int) -> Expr:
    """The float with all but the first bits of its significand cleared."""
    dropped = int(np.finfo(x.dtype.numpy).nmant) + 1 - count
    return (bits_of(x) & (1 << 8 * x.dtype.itemsize) - (1 << dropped)).bitcast(x.dtype)


def with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    sign = bits_of(x) & 2 ** (8 * x.dtype.itemsize - 1)
    return apply(Op.OR, bits_of(magnitude), sign).bitcast(x.dtype)


def nearest_whole(let: Let, x: Expr, factor: float, bias: int) -> tuple[Expr, Expr]:
    """The whole number nearest to `x * factor`, and an integer that ends in that plus `bias`."""
    rounder = 1.5 * 2.0 ** np.finfo(x.dtype.numpy).nmant + bias  # its last place is worth 1
    shifted = let(apply(Op.FMA, x, factor, rounder))
    return let(shifted - rounder), bits_of(shifted)


def power_of_two(biased: Expr, dtype: DType) -> Expr:
    """The float with this exponent field. The integer's high bits do not matter."""
    return apply(Op.SHL, biased, np.finfo(dtype.numpy).nmant).bitcast(dtype)
