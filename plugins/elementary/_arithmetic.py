"""The steps that the definitions of elementary functions share."""

from collections.abc import Callable, Sequence

from treadle.ir import DType, Expr, Literal, Op, apply

Let = Callable[[Expr], Expr]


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


def bits_of(x: Expr) -> Expr:
    """Unsigned, because AVX2 cannot shift signed 64-bit lanes right."""
    return x.bitcast(DType.UINT64 if x.dtype.itemsize == 8 else DType.UINT32)


def with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    sign = bits_of(x) & 2 ** (8 * x.dtype.itemsize - 1)
    return apply(Op.OR, bits_of(magnitude), sign).bitcast(x.dtype)
