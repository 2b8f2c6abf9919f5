"""Functions on the divisors of integers, and on the binary digits of floats."""

import math

import numpy as np

from treadle.ir import DType, Index, Op, Value
from treadle.ops._arithmetic import (
    add,
    bitwise_and,
    bitwise_or,
    copysign,
    equal,
    isnan,
    less,
    multiply,
    signbit,
    subtract,
    where,
)
from treadle.ops._control import loop
from treadle.ops._elementwise import bitcast, cast, constant, elementwise, widen
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import broadcast_shapes, broadcast_to


def _magnitude(x: Value) -> Value:
    """It is unsigned, so that the least integer has one too."""
    if x.dtype.kind == "u":
        return x
    return cast(elementwise(Op.ABS, x), DType(f"uint{8 * x.dtype.itemsize}"))


def gcd(a: Value, b: Value) -> Value:
    """`numpy.gcd`, by Euclid's algorithm on all pairs at once until the last has ended."""

    def goes_on(remainder: Value) -> Value:
        return reduce(Fold(Op.OR), less(0, remainder), range(len(shape)))

    def step(_: Index, __: Value, x: Value, y: Value) -> list[Value]:
        has_ended = equal(y, 0)
        remainder = where(has_ended, 0, elementwise(Op.FLOOR_MOD, x, y))
        return [goes_on(remainder), where(has_ended, x, y), remainder]

    shape = broadcast_shapes(a.shape, b.shape)
    x, y = (broadcast_to(_magnitude(value), shape) for value in (a, b))
    return cast(loop(step, [goes_on(y), x, y], tested=True)[1], a.dtype)


def lcm(a: Value, b: Value) -> Value:
    """`numpy.lcm`."""
    x, y = _magnitude(a), _magnitude(b)
    share = elementwise(Op.FLOOR_DIV, x, elementwise(Op.MAX, gcd(x, y), 1))
    return cast(multiply(share, y), a.dtype)


def frexp(x: Value) -> tuple[Value, Value]:
    """`numpy.frexp`: a fraction of magnitude from 0.5 to under 1, and an int32 power of two."""
    wide = widen(x)
    limits, size = np.finfo(wide.dtype.numpy), elementwise(Op.ABS, wide)
    is_subnormal = less(size, float(limits.smallest_normal))
    normal = where(is_subnormal, multiply(size, 2.0**64), size)
    field = elementwise(Op.SHR, bitcast(normal, DType(f"int{limits.bits}")), limits.nmant)
    exponent = add(cast(field, DType.INT32), limits.minexp)
    exponent = where(is_subnormal, subtract(exponent, 64), exponent)
    exponent = where(bitwise_and(less(0, size), less(size, math.inf)), exponent, 0)
    fraction = elementwise(Op.SCALE, wide, cast(subtract(0, exponent), wide.dtype))
    return cast(fraction, x.dtype), exponent


def nextafter(x: Value, target: Value) -> Value:
    """`numpy.nextafter`. Floats of one sign are in the order of their bits."""
    grows = elementwise(Op.NE, less(x, target), signbit(x))
    bits = bitcast(x, DType(f"int{x.dtype.itemsize * 8}"))
    stepped = where(grows, add(bits, 1), subtract(bits, 1))
    least = bitcast(constant(1, bits.dtype), x.dtype)
    moved = where(equal(x, 0), copysign(least, target), bitcast(stepped, x.dtype))
    moved = where(equal(x, target), target, moved)
    return where(bitwise_or(isnan(x), isnan(target)), math.nan, moved)
