"""NumPy's functions on the bits of numbers, and on the divisors of integers."""

from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import DType, Index, Op, Value, ceil_div
from treadle.ops import elementwise
from treadle.plugins.numpy._functions._operands import (
    Converters,
    along,
    array_of,
    extent,
    with_rank,
)
from treadle.plugins.numpy._tracer._base import Trace


def _magnitude(x: Value) -> Value:
    """It is unsigned, so that the least integer has one too."""
    if x.dtype.kind == "u":
        return x
    return ops.cast(elementwise(Op.ABS, x), DType(f"uint{8 * x.dtype.itemsize}"))


def gcd(a: Value, b: Value) -> Value:
    """Euclid's algorithm, on all pairs at once until the last has ended."""

    def goes_on(remainder: Value) -> Value:
        return ops.reduce(ops.Fold(Op.OR), ops.less(0, remainder), range(len(shape)))

    def step(_: Index, __: Value, x: Value, y: Value) -> list[Value]:
        has_ended = ops.equal(y, 0)
        remainder = ops.where(has_ended, 0, elementwise(Op.FLOOR_MOD, x, y))
        return [goes_on(remainder), ops.where(has_ended, x, y), remainder]

    shape = ops.broadcast_shapes(a.shape, b.shape)
    x, y = (ops.broadcast_to(_magnitude(value), shape) for value in (a, b))
    return ops.cast(ops.loop(step, [goes_on(y), x, y], tested=True)[1], a.dtype)


def lcm(a: Value, b: Value) -> Value:
    x, y = _magnitude(a), _magnitude(b)
    share = elementwise(Op.FLOOR_DIV, x, elementwise(Op.MAX, gcd(x, y), 1))
    return ops.cast(ops.multiply(share, y), a.dtype)


def bitwise_count(x: Value) -> Value:
    """Neighbouring counts are added in fields of 2, 4 and 8 bits, and then all the bytes."""
    bits, width = _magnitude(x), 8 * x.dtype.itemsize
    for shift in (1, 2, 4):
        low = (2**width - 1) // (2**shift + 1)  # 0x55..., 0x33... and 0x0f...
        high = elementwise(Op.SHR, bits, shift)
        bits = ops.add(ops.bitwise_and(bits, low), ops.bitwise_and(high, low))
    total = ops.multiply(bits, (2**width - 1) // 255)
    return ops.cast(elementwise(Op.SHR, total, width - 8), DType.UINT8)


def frexp(x: Value) -> tuple[Value, Value]:
    wide = ops.widen(x)
    limits, size = np.finfo(wide.dtype.numpy), elementwise(Op.ABS, wide)
    is_subnormal = ops.less(size, float(limits.smallest_normal))
    normal = ops.where(is_subnormal, ops.multiply(size, 2.0**64), size)
    field = elementwise(Op.SHR, ops.bitcast(normal, DType(f"int{limits.bits}")), limits.nmant)
    exponent = ops.add(ops.cast(field, DType.INT32), limits.minexp)
    exponent = ops.where(is_subnormal, ops.subtract(exponent, 64), exponent)
    exponent = ops.where(ops.bitwise_and(ops.less(0, size), ops.less(size, np.inf)), exponent, 0)
    fraction = elementwise(Op.SCALE, wide, ops.cast(ops.subtract(0, exponent), wide.dtype))
    return ops.cast(fraction, x.dtype), exponent


def _weights(trace: Trace, bitorder: str) -> Any:
    """What each of eight bits is worth in its byte."""
    if bitorder not in ("big", "little"):
        raise InputError(f"bitorder must be 'big' or 'little', not {bitorder!r}")
    weights = [2**place for place in range(8)]
    return array_of(trace, ops.constant(weights[:: -1 if bitorder == "big" else 1], DType.UINT8))


def _packbits(trace: Trace, a: Any, /, axis: Any = None, bitorder: str = "big") -> Any:
    if (given := trace.value(a)).dtype.kind not in "biu":
        raise InputError(f"packbits takes integers or booleans, not {given.dtype}")
    value, k = along(with_rank(ops.cast(given, DType.BOOL), 1), axis)
    rows = ops.swap_axes(value, k, -1)
    *others, length = rows.shape
    padded = ops.pad(rows, [*[(0, 0)] * len(others), (0, 8 * ceil_div(length, 8) - length)])
    bits = array_of(trace, ops.reshape(padded, [*others, ceil_div(length, 8), 8]))
    return np.where(bits, _weights(trace, bitorder), 0).sum(-1, np.uint8).swapaxes(k, -1)


def _unpackbits(
    trace: Trace, a: Any, /, axis: Any = None, count: Any = None, bitorder: str = "big"
) -> Value:
    if (given := trace.value(a)).dtype is not DType.UINT8:
        raise InputError(f"unpackbits takes uint8, not {given.dtype}")
    value, k = along(with_rank(given, 1), axis)
    rows = ops.swap_axes(value, k, -1)
    *others, length = rows.shape
    bits = ((array_of(trace, rows)[..., None] & _weights(trace, bitorder)) != 0).astype("u1")
    result = ops.reshape(trace.value(bits), [*others, 8 * length])
    if count is not None:
        added = extent(count, "count") - (0 if count < 0 else 8 * length)
        result = ops.pad(result, [*[(0, 0)] * len(others), (0, added)])
    return ops.swap_axes(result, k, -1)


CONVERTERS: Converters = {"packbits": _packbits, "unpackbits": _unpackbits}
