"""The elementary functions of a complex number, with NumPy's branch cuts.

The sign of a zero chooses the side of a cut. The inverse functions and `tanh` follow Kahan,
"Branch cuts for complex elementary functions" (1987).
"""

import functools
import math
from collections.abc import Callable

from treadle._errors import UnsupportedError
from treadle.ir import Map, Op, Value, View
from treadle.ops._complex import _arithmetic
from treadle.ops._complex._arithmetic import divide, magnitude, multiply, whole_power
from treadle.ops._complex._planes import Pair, Plane

_WHOLE_POWERS = 100  # NumPy multiplies for whole exponents below this
_TANH_IS_ONE = 22.0


def _times_sine(factor: Plane, sine: Plane) -> Plane:
    """The product, which is zero on the real axis even if the factor has overflowed."""
    product = factor * sine
    return (sine.equals(0) & product.is_nan()).choose(sine, product)


def _exp(z: Pair) -> Pair:
    cosine, sine = z.im.map(Op.COS), z.im.map(Op.SIN)
    if z.re.vanishes():  # the radius is 1, or NaN
        radius = z.re + 1
        return Pair(radius * cosine, radius * sine)
    radius = z.re.map(Op.EXP)
    return Pair(radius * cosine, _times_sine(radius, sine))


def _expm1(z: Pair) -> Pair:
    half = (z.im * 0.5).map(Op.SIN)
    real = z.re.map(Op.EXPM1) * z.im.map(Op.COS) - half * half * 2
    return Pair(real, z.re.map(Op.EXP) * z.im.map(Op.SIN))


def _log(z: Pair) -> Pair:
    """The magnitude is never formed, so it neither overflows nor loses its distance from 1."""
    a, b = abs(z.re), abs(z.im)
    large, small = a.map(Op.MAX, b), a.map(Op.MIN, b)
    ratio = large.equals(small).choose(1, small / large)
    real = large.map(Op.LOG) + (ratio * ratio).map(Op.LOG1P) * 0.5
    return Pair(real, z.im.map(Op.ATAN2, z.re))


def _scaled(z: Pair, factor: float) -> Pair:
    return Pair(z.re * factor, z.im * factor)


def _sqrt(z: Pair) -> Pair:
    a, b = z
    large = (abs(a) * 0.5 + magnitude(z) * 0.5).map(Op.SQRT)
    small = (large.equals(0) | abs(b).equals(math.inf)).choose(abs(b), abs(b) / large * 0.5)
    large = abs(b).equals(math.inf).choose(math.inf, large)
    is_left = a < 0
    return Pair(is_left.choose(small, large), is_left.choose(large, small).with_sign_of(b))


def _sinh(z: Pair) -> Pair:
    a, b = z
    return Pair(a.map(Op.SINH) * b.map(Op.COS), _times_sine(a.map(Op.COSH), b.map(Op.SIN)))


def _cosh(z: Pair) -> Pair:
    a, b = z
    return Pair(a.map(Op.COSH) * b.map(Op.COS), _times_sine(a.map(Op.SINH), b.map(Op.SIN)))


def _tanh(z: Pair) -> Pair:
    tangent, sinh = z.im.map(Op.TAN), z.re.map(Op.SINH)
    secant_squared = tangent * tangent + 1
    scale = secant_squared * sinh * sinh + 1
    real = secant_squared * (sinh * sinh + 1).map(Op.SQRT) * sinh / scale
    limit = real.like(1).with_sign_of(z.re)
    return Pair((abs(z.re) > _TANH_IS_ONE).choose(limit, real), tangent / scale)


def _roots_about_one(z: Pair) -> tuple[Pair, Pair]:
    return _sqrt(Pair(1 - z.re, -z.im)), _sqrt(Pair(z.re + 1, z.im))


def _asin(z: Pair) -> Pair:
    (a, b), (c, d) = _roots_about_one(z)
    return Pair(z.re.map(Op.ATAN2, a * c - b * d), (a * d - b * c).map(Op.ASINH))


def _acos(z: Pair) -> Pair:
    (a, b), (c, d) = _roots_about_one(z)
    return Pair(a.map(Op.ATAN2, c) * 2, (b * c - a * d).map(Op.ASINH))


def _acosh(z: Pair) -> Pair:
    (a, b), (c, d) = _sqrt(Pair(z.re - 1, z.im)), _sqrt(Pair(z.re + 1, z.im))
    return Pair((a * c + b * d).map(Op.ASINH), b.map(Op.ATAN2, c) * 2)


def _atanh(z: Pair) -> Pair:
    a, b = abs(z.re), z.im
    rest = 1 - a
    real = (a / (rest * rest + b * b) * 4).map(Op.LOG1P) * 0.25
    return Pair(real.with_sign_of(z.re), b.map(Op.ATAN2, (rest * (a + 1) - b * b) * 0.5) * 0.5)


def _power(z: Pair, w: Pair) -> Pair:
    exponent = w.re.number if w.im.number == 0 else None
    if exponent is not None and abs(exponent) < _WHOLE_POWERS and exponent == int(exponent):
        return whole_power(z, int(exponent))
    if exponent == 0.5:
        return _sqrt(z)
    zero = z.like(0)
    at_zero = z.like(complex(math.nan, math.nan)).unless(w.re > 0, zero)
    result = _exp(multiply(w, _log(z))).unless(_arithmetic.equal(z, zero), at_zero)
    if w.im.number == 0 and _is_from_integers(w.re.value):
        result = result.unless(abs(w.re) < _WHOLE_POWERS, _power_by_bits(z, w.re))
    return result.unless(_arithmetic.equal(w, zero), z.like(1))


def _is_from_integers(value: Value) -> bool:
    node = value.node
    if isinstance(node, View) or (isinstance(node, Map) and node.op is Op.CAST):
        return _is_from_integers(node.inputs[0])
    return value.dtype.kind != "f"


def _power_by_bits(z: Pair, exponent: Plane) -> Pair:
    """For whole exponents below `_WHOLE_POWERS`, which the data decides."""
    result, rest = z.like(1), abs(exponent)
    for _ in range(_WHOLE_POWERS.bit_length()):
        half = (rest * 0.5).map(Op.FLOOR)
        result = result.unless(half * 2 < rest, multiply(result, z))
        z, rest = multiply(z, z), half
    return result.unless(exponent < 0, divide(z.like(1), result))


_FORMULAS: dict[Op, Callable[..., Pair | Plane]] = {
    Op.ADD: _arithmetic.add,
    Op.SUB: _arithmetic.subtract,
    Op.MUL: multiply,
    Op.DIV: divide,
    Op.FMA: lambda z, w, addend: _arithmetic.add(multiply(z, w), addend),
    Op.POW: _power,
    Op.MIN: _arithmetic.minimum,
    Op.MAX: _arithmetic.maximum,
    Op.NEG: lambda z: Pair(-z.re, -z.im),
    Op.ABS: magnitude,
    Op.RINT: lambda z: Pair(z.re.map(Op.RINT), z.im.map(Op.RINT)),
    Op.EQ: _arithmetic.equal,
    Op.NE: lambda z, w: ~_arithmetic.equal(z, w),
    Op.LT: functools.partial(_arithmetic.ordered, Op.LT),
    Op.LE: functools.partial(_arithmetic.ordered, Op.LE),
    Op.SELECT: lambda condition, z, w: w.unless(condition, z),
    Op.SQRT: _sqrt,
    Op.EXP: _exp,
    Op.EXP2: lambda z: _exp(_scaled(z, math.log(2))),
    Op.EXPM1: _expm1,
    Op.LOG: _log,
    Op.LOG2: lambda z: _scaled(_log(z), 1 / math.log(2)),
    Op.LOG10: lambda z: _scaled(_log(z), 1 / math.log(10)),
    Op.LOG1P: lambda z: _log(Pair(z.re + 1, z.im)),
    Op.SINH: _sinh,
    Op.COSH: _cosh,
    Op.TANH: _tanh,
    Op.ASIN: _asin,
    Op.ACOS: _acos,
    Op.ACOSH: _acosh,
    Op.ATANH: _atanh,
    # Swapping the parts before and after turns an odd hyperbolic function circular, and back.
    Op.SIN: lambda z: _sinh(z.swapped).swapped,
    Op.TAN: lambda z: _tanh(z.swapped).swapped,
    Op.ATAN: lambda z: _atanh(z.swapped).swapped,
    Op.ASINH: lambda z: _asin(z.swapped).swapped,
    Op.COS: lambda z: _cosh(Pair(-z.im, z.re)),
}


def complex_map(op: Op, operands: list[Value]) -> Value:
    """An op on complex operands of one type, after a condition if the op is `SELECT`."""
    data = operands[1:] if op is Op.SELECT else operands
    if op not in _FORMULAS or any(value.dtype is not data[0].dtype for value in data):
        dtypes = " and ".join(dict.fromkeys(str(value.dtype) for value in data))
        raise UnsupportedError(f"{op.text} is not defined for {dtypes}")
    conditions = [Plane(value) for value in operands[: len(operands) - len(data)]]
    return _FORMULAS[op](*conditions, *map(Pair.of, data)).value
