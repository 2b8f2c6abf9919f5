"""Turn floats into integers of the same order, so that one comparison can stand for any test.

`x < t` is `key(x) <= key(t) - 1`, both zeros have one key, and a NaN gets the least or the greatest
integer, whichever sends it the right way. No device treats a tiny key as zero, as some do floats.
"""

import numpy as np

from treadle import ops
from treadle.ir import Array, DType, Op, Value


def key_type(dtype: DType) -> DType:
    return DType.INT64 if dtype is DType.FLOAT64 else DType.INT32


def array_keys(floats: Array, nan: Array | int) -> Array:
    """The keys of float32 or float64 numbers. A NaN gets `nan`."""
    magnitudes = np.abs(floats).view(key_type(DType.of(floats.dtype)).numpy)
    signed = np.where(np.signbit(floats), -magnitudes, magnitudes)
    return np.where(np.isnan(floats), nan, signed).astype(magnitudes.dtype)


def value_keys(floats: Value, nan: int) -> Value:
    """The same in a graph."""
    magnitudes = ops.bitcast(ops.elementwise(Op.ABS, floats), key_type(floats.dtype))
    signed = ops.where(ops.signbit(floats), ops.elementwise(Op.NEG, magnitudes), magnitudes)
    return ops.where(ops.isnan(floats), nan, signed)
