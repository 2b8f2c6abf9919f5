"""The kin of the error function, which describe the normal distribution."""

import math

from treadle.ir import Op, Value
from treadle.ops._arithmetic import add, copysign, divide, equal, less, multiply, subtract, where
from treadle.ops._elementwise import elementwise
from treadle.ops._special._fits import fitted

_ROOT_HALF = math.sqrt(0.5)


def _scaled_tail(x: Value) -> Value:
    """`erfcx(abs(x))`."""
    size = elementwise(Op.ABS, x)
    return divide(fitted("erfcx", divide(3, add(size, 3))), add(size, 0.5))


def erfcx(x: Value) -> Value:
    """`exp(x**2) * erfc(x)`."""
    tail = _scaled_tail(x)
    mirrored = subtract(multiply(elementwise(Op.EXP, multiply(x, x)), 2), tail)
    return where(less(x, 0), mirrored, tail)


def log_ndtr(x: Value) -> Value:
    """The logarithm of the normal distribution function, which does not underflow in the tail."""
    tail, exponent = _scaled_tail(multiply(x, _ROOT_HALF)), multiply(multiply(x, -0.5), x)
    left = add(elementwise(Op.LOG, multiply(tail, 0.5)), exponent)
    right = elementwise(Op.LOG1P, multiply(multiply(tail, -0.5), elementwise(Op.EXP, exponent)))
    return where(less(x, 0), left, right)


def _inverse(x: Value, tail: Value) -> Value:
    """`erfinv(x)`, given `1 - abs(x)` without cancellation. Where that is negative, it is NaN."""
    w = elementwise(Op.NEG, elementwise(Op.LOG, tail))
    far = where(equal(tail, 0), math.inf, fitted("erfinv far", elementwise(Op.SQRT, w)))
    return where(less(w, 4), multiply(x, fitted("erfinv near", w)), copysign(far, x))


def erfinv(x: Value) -> Value:
    return _inverse(x, subtract(1, elementwise(Op.ABS, x)))


def erfcinv(x: Value) -> Value:
    return _inverse(subtract(1, x), elementwise(Op.MIN, x, subtract(2, x)))


def ndtri(p: Value) -> Value:
    """The inverse of the normal distribution function."""
    twice = add(p, p)
    tail = elementwise(Op.MIN, twice, subtract(2, twice))
    return multiply(_inverse(subtract(twice, 1), tail), math.sqrt(2))
