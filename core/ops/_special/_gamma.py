"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from treadle.ir import DType, Op, Value
from treadle.ops._arithmetic import (
    add,
    bitwise_and,
    divide,
    equal,
    less,
    less_equal,
    multiply,
    subtract,
    where,
)
from treadle.ops._control import cond
from treadle.ops._elementwise import constant, elementwise, integer_power
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._special._fits import fitted, polynomial

_FAR = 8  # where the fits near zero end, and those in powers of 1 / x start
_DIGAMMA_ROOT = Fraction("1.4616321449683623412626595423257213")
# How many terms of zeta's series are added one by one, and how many then correct its integral.
_ZETA_TERMS = {DType.FLOAT32: (5, 4), DType.FLOAT64: (10, 9)}


def _off_integer(x: Value) -> Value:
    return subtract(x, elementwise(Op.RINT, x))


def _is_pole(x: Value) -> Value:
    return bitwise_and(less_equal(x, 0), equal(elementwise(Op.FLOOR, x), x))


def gammaln(x: Value) -> Value:
    """`log(abs(gamma(x)))`. Its zeros at 1 and 2 are factors, so it is accurate beside them."""
    size = elementwise(Op.ABS, x)
    logarithm, is_small = elementwise(Op.LOG, size), less(size, 1)
    less_one = subtract(size, 1)
    # Below 1 this is the value at `size + 1`, which exceeds that at `size` by the logarithm.
    zeros = multiply(less_one, where(is_small, size, subtract(size, 2)))
    near = multiply(zeros, fitted("lgamma near", where(is_small, add(size, 1), size)))
    near = where(is_small, subtract(near, logarithm), near)
    stirling = multiply(subtract(size, 0.5), subtract(logarithm, 1))
    positive = where(less(size, _FAR), near, add(stirling, fitted("lgamma far", divide(1, size))))
    # gamma(x) * gamma(-x) = -pi / (x * sin(pi * x))
    gap = elementwise(Op.ABS, _off_integer(x))
    sine = elementwise(Op.LOG, multiply(gap, fitted("sinc", multiply(gap, gap))))
    mirrored = subtract(elementwise(Op.NEG, sine), add(positive, logarithm))
    return where(_is_pole(x), math.inf, where(less(x, 0), mirrored, positive))


def digamma(x: Value) -> Value:
    """The derivative of `gammaln`. It is NaN at the negative integers."""
    is_negative = less(x, 0)
    y = where(is_negative, subtract(1, x), x)
    root = float(x.dtype.numpy.type(_DIGAMMA_ROOT))
    from_root = subtract(subtract(y, root), float(_DIGAMMA_ROOT - Fraction(root)))
    near = divide(multiply(from_root, fitted("digamma near", y)), y)
    far = add(subtract(elementwise(Op.LOG, y), 2), fitted("digamma far", divide(1, y)))
    positive, gap = where(less(y, _FAR), near, far), _off_integer(x)
    mirrored = subtract(positive, divide(math.pi, elementwise(Op.TAN, multiply(gap, math.pi))))
    return where(is_negative, where(equal(gap, 0), math.nan, mirrored), positive)


@functools.cache
def _bernoulli(n: int) -> Fraction:
    """The Bernoulli number over `n!`."""
    earlier = (_bernoulli(k) / math.factorial(n + 1 - k) for k in range(n))
    return -sum(earlier, Fraction(0)) if n else Fraction(1)


def _hurwitz(s: Value, q: Value, term: Callable[[Value], Value]) -> Value:
    """The sum of `term(q + k) = (q + k)**-s` over all k, by Euler and Maclaurin's formula."""
    direct, corrections = _ZETA_TERMS[q.dtype]
    end = add(q, direct)
    step = divide(1, end)
    square, rest = multiply(step, step), constant(float(_bernoulli(2 * corrections)), q.dtype)
    for n in range(2 * corrections - 2, 0, -2):
        factor = multiply(multiply(add(s, n - 1), add(s, n)), square)
        rest = elementwise(Op.FMA, rest, factor, float(_bernoulli(n)))
    rest = add(divide(end, subtract(s, 1)), add(0.5, multiply(multiply(rest, s), step)))
    last = term(end)
    tail = where(equal(last, 0), 0, multiply(last, rest))
    return functools.reduce(add, (term(add(q, k)) for k in reversed(range(direct))), tail)


def zeta(s: Value, q: Value) -> Value:
    """Hurwitz's: the sum of `(q + k)**-s` from k = 0. A negative `q` needs a whole `s`."""
    exponent = elementwise(Op.NEG, s)

    def series(start: Value) -> Value:
        return _hurwitz(s, start, lambda base: elementwise(Op.POW, base, exponent))

    def with_negative_terms() -> list[Value]:
        """Those are the difference of two series, up to their sign."""
        is_negative, part = less(q, 0), subtract(q, elementwise(Op.FLOOR, q))
        rest = series(where(is_negative, part, q))
        first = subtract(series(subtract(elementwise(Op.CEIL, q), q)), series(subtract(1, q)))
        return [where(is_negative, add(rest, multiply(elementwise(Op.POW, -1, s), first)), rest)]

    is_whole = equal(elementwise(Op.FLOOR, s), s)
    needs_more = bitwise_and(less(q, 0), is_whole)
    if needs_more.shape:
        needs_more = reduce(Fold(Op.OR), needs_more, range(len(needs_more.shape)))
    (result,) = cond(needs_more, with_negative_terms, lambda: [series(q)])
    result = where(less(q, 0), where(is_whole, result, math.nan), result)
    result = where(_is_pole(q), math.inf, result)
    return where(equal(s, 1), math.inf, where(less(s, 1), math.nan, result))


def polygamma(order: int, x: Value) -> Value:
    """A derivative of `digamma`. At its poles it has the infinity that lies to their right."""
    if order == 0:
        return digamma(x)
    is_negative, sign = less(x, 0), (-1) ** (order + 1)
    series = _hurwitz(
        constant(order + 1, x.dtype),
        where(is_negative, subtract(1, x), x),
        lambda base: integer_power(divide(1, base), order + 1),
    )
    with np.errstate(over="ignore", invalid="ignore"):
        size = multiply(series, np.arange(1.0, order + 1).prod())
        # Each derivative of pi * cot(pi * x) is a polynomial in that function itself.
        slope = np.array([1.0, 0.0])
        for _ in range(order):
            slope = np.convolve(np.polyder(slope), [-1, 0, -(math.pi**2)])
    cotangent = divide(math.pi, elementwise(Op.TAN, multiply(_off_integer(x), math.pi)))
    mirrored = elementwise(Op.NEG, add(size, polynomial(cotangent, slope.tolist())))
    return where(_is_pole(x), sign * math.inf, where(is_negative, mirrored, multiply(size, sign)))
