"""Evaluate polynomials, and the rational functions that were fitted to special functions."""

from collections.abc import Sequence

from treadle.ir import Op, Value
from treadle.ops._arithmetic import divide, subtract
from treadle.ops._elementwise import constant, elementwise
from treadle.ops._special._coefficients import FITS


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The highest power comes first."""
    result = constant(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        result = elementwise(Op.FMA, result, x, coefficient)
    return result


def fitted(name: str, x: Value) -> Value:
    """Outside the interval of the fit the result is meaningless, and may be NaN."""
    origin, numerator, denominator = FITS[name][x.dtype.value]
    distance = subtract(x, origin) if origin else x
    return divide(polynomial(distance, numerator), polynomial(distance, denominator))
