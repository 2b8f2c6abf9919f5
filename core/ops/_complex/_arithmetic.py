"""Products, quotients, magnitudes and the order of complex numbers."""

import math

from treadle.ir import Op
from treadle.ops._complex._planes import Pair, Plane


def add(z: Pair, w: Pair) -> Pair:
    return Pair(z.re + w.re, z.im + w.im)


def subtract(z: Pair, w: Pair) -> Pair:
    return Pair(z.re - w.re, z.im - w.im)


def multiply(z: Pair, w: Pair) -> Pair:
    """NumPy fuses one product of each part for arrays, and Python fuses none for scalars.

    Rounding as they do keeps an iteration such as `z * z + c` on their orbit.
    """
    (a, b), (c, d) = z, w
    if not a.value.shape:
        return Pair(a * c - b * d, a * d + b * c)
    return Pair(a.map(Op.FMA, c, -(b * d)), a.map(Op.FMA, d, b * c))


def divide(z: Pair, w: Pair) -> Pair:
    """Smith's method, which divides by the divisor's larger part first and so does not overflow."""
    (a, b), (c, d) = z, w
    if d.number == 0:
        return Pair((a + b * d) / c, (b - a * d) / c)
    is_steep = abs(c) < abs(d)
    large, small = is_steep.choose(d, c), is_steep.choose(c, d)
    ratio = small.equals(0).choose(small * large.like(1).with_sign_of(large), small / large)
    scale = large + small * ratio
    real = is_steep.choose(a * ratio + b, a + b * ratio)
    imag = is_steep.choose(b * ratio - a, b - a * ratio)
    return Pair(real / scale, imag / scale)


def magnitude(z: Pair) -> Plane:
    """`hypot`, with the parts scaled by a power of two if their squares would leave the range."""
    a, b = abs(z.re), abs(z.im)
    limit, factor = (2.0**450, 2.0**600) if a.is_double else (2.0**50, 2.0**90)
    total, one = a + b, a.like(1)
    is_large, is_small = total > limit, total < 1 / limit
    scale = is_large.choose(1 / factor, is_small.choose(factor, one))
    inverse = is_large.choose(factor, is_small.choose(1 / factor, one))
    x, y = a * scale, b * scale
    length = (x * x + y * y).map(Op.SQRT) * inverse
    return a.equals(math.inf).choose(a, b.equals(math.inf).choose(b, length))


def whole_power(z: Pair, exponent: int) -> Pair:
    """By squaring."""
    if exponent < 0:
        return divide(z.like(1), whole_power(z, -exponent))
    if exponent < 2:
        return z if exponent else z.like(1)
    half = whole_power(multiply(z, z), exponent // 2)
    return multiply(z, half) if exponent % 2 else half


def equal(z: Pair, w: Pair) -> Plane:
    return z.re.equals(w.re) & z.im.equals(w.im)


def is_nan(z: Pair) -> Plane:
    return z.re.is_nan() | z.im.is_nan()


def ordered(op: Op, z: Pair, w: Pair) -> Plane:
    """`LT` or `LE` in NumPy's order: by the real parts, and then by the imaginary ones."""
    is_before = (z.re < w.re) & ~(z.im.is_nan() | w.im.is_nan())
    return is_before | (z.re.equals(w.re) & z.im.map(op, w.im))


def minimum(z: Pair, w: Pair) -> Pair:
    return w.unless(is_nan(z) | ordered(Op.LE, z, w), z)


def maximum(z: Pair, w: Pair) -> Pair:
    return w.unless(is_nan(z) | ordered(Op.LE, w, z), z)
