"""NumPy's functions on the bits of numbers."""

from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import DType, Op, Value, ceil_div
from treadle.ops import elementwise
from treadle.plugins.numpy._functions._operands import (
    Converters,
    along,
    array_of,
    extent,
    with_rank,
)
from treadle.plugins.numpy._tracer._base import Trace


def bitwise_count(x: Value) -> Value:
    """Neighbouring counts are added in fields of 2, 4 and 8 bits, and then all the bytes."""
    width = 8 * x.dtype.itemsize
    bits = ops.cast(elementwise(Op.ABS, x), DType(f"uint{width}"))
    for shift in (1, 2, 4):
        low = (2**width - 1) // (2**shift + 1)  # 0x55..., 0x33... and 0x0f...
        high = elementwise(Op.SHR, bits, shift)
        bits = ops.add(ops.bitwise_and(bits, low), ops.bitwise_and(high, low))
    total = ops.multiply(bits, (2**width - 1) // 255)
    return ops.cast(elementwise(Op.SHR, total, width - 8), DType.UINT8)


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
    rows, weights = array_of(trace, ops.swap_axes(value, k, -1)), _weights(trace, bitorder)
    length, parts = value.shape[k], [rows]
    if isinstance(length, int) and length > 8 and length % 8:  # so that only the last byte pads
        parts = [rows[..., : length // 8 * 8], rows[..., length // 8 * 8 :]]
    packed = [_packed_rows(trace, trace.value(part), weights) for part in parts]
    return ops.swap_axes(ops.concatenate(packed, -1), k, -1)


def _packed_rows(trace: Trace, rows: Value, weights: Any) -> Value:
    *others, length = rows.shape
    padded = ops.pad(rows, [*[(0, 0)] * len(others), (0, 8 * ceil_div(length, 8) - length)])
    bits = array_of(trace, ops.reshape(padded, [*others, ceil_div(length, 8), 8]))
    return trace.value(np.where(bits, weights, 0).sum(-1, np.uint8))


def _unpackbits(
    trace: Trace, a: Any, /, axis: Any = None, count: Any = None, bitorder: str = "big"
) -> Value:
    if (given := trace.value(a)).dtype is not DType.UINT8:
        raise InputError(f"unpackbits takes uint8, not {given.dtype}")
    value, k = along(with_rank(given, 1), axis)
    rows = ops.swap_axes(value, k, -1)
    *others, length = rows.shape
    is_last = k == len(others)  # then to copy a row of a table beats a vector of just 8 lanes
    source = array_of(trace, ops.constant([*range(256)], DType.UINT8) if is_last else rows)
    bits = ((source[..., None] & _weights(trace, bitorder)) != 0).astype("u1")
    if is_last:
        bits = np.take(bits, array_of(trace, rows), 0)
    result = ops.reshape(trace.value(bits), [*others, 8 * length])
    if count is not None:
        added = extent(count, "count") - (0 if count < 0 else 8 * length)
        result = ops.pad(result, [*[(0, 0)] * len(others), (0, added)])
    return ops.swap_axes(result, k, -1)


CONVERTERS: Converters = {"packbits": _packbits, "unpackbits": _unpackbits}
