"""Random numbers from Philox 4x32-10, a counter-based generator (Salmon et al., SC 2011).

Each element is a pure function of a key, a nonce and its position, computed by integer ops. So
every backend draws the same bits, in any order and with any number of threads.
"""

import math
from collections.abc import Sequence

from treadle._errors import InputError
from treadle.ir import DType, Index, Op, Value, product
from treadle.ir._indices._run_time import open_regions
from treadle.ops._arithmetic import add, bitwise_or, multiply, subtract
from treadle.ops._elementwise import arange, cast, elementwise, size_value
from treadle.ops._views import reshape

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_SIGNIFICANT_BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}


def _halves(word: Value) -> tuple[Value, Value]:
    """The low and the high half of a uint64."""
    return cast(word, DType.UINT32), cast(elementwise(Op.SHR, word, 32), DType.UINT32)


def _joined(low: Value, high: Value) -> Value:
    return bitwise_or(cast(low, DType.UINT64), elementwise(Op.SHL, cast(high, DType.UINT64), 32))


def _philox(key: Value, low: Value, high: Value) -> tuple[Value, Value]:
    """Encrypt a counter of two uint64 words."""
    (a, b), (c, d), keys = _halves(low), _halves(high), _halves(key)
    for number in range(_ROUNDS):
        first, second = (add(k, number * s % 2**32) for k, s in zip(keys, _KEY_STEPS, strict=True))
        a_low, a_high = _halves(multiply(cast(a, DType.UINT64), _MULTIPLIERS[0]))
        c_low, c_high = _halves(multiply(cast(c, DType.UINT64), _MULTIPLIERS[1]))
        a = elementwise(Op.XOR, elementwise(Op.XOR, c_high, b), first)
        c = elementwise(Op.XOR, elementwise(Op.XOR, a_high, d), second)
        b, d = c_low, a_low
    return _joined(a, b), _joined(c, d)


def random_bits(key: Value, nonce: Value, shape: Sequence[Index]) -> tuple[Value, Value]:
    """Two arrays of random uint64. `key` and `nonce` are uint64 of rank 0.

    Equal keys and nonces give equal bits, except that each trip of an enclosing loop draws anew.
    """
    for word in (key, nonce):
        if word.dtype is not DType.UINT64 or word.shape:
            raise InputError(f"a key and a nonce must each be one uint64, not {word.type}")
    for region in open_regions():
        if region and region.counter is not None:
            nonce, _ = _philox(key, cast(size_value(region.counter), DType.UINT64), nonce)
    return _philox(key, cast(reshape(arange(product(shape)), shape), DType.UINT64), nonce)


def _fraction(bits: Value, dtype: DType) -> Value:
    """The leading bits as a number in [0, 1) that the dtype holds exactly."""
    if dtype.kind != "f":
        raise InputError(f"random numbers are floats, not {dtype}")
    count = _SIGNIFICANT_BITS[dtype]
    whole = cast(elementwise(Op.SHR, bits, 64 - count), DType.INT32 if count < 32 else DType.INT64)
    return cast(multiply(cast(whole, dtype.accumulator), 2.0**-count), dtype)


def random_uniform(key: Value, nonce: Value, shape: Sequence[Index], dtype: DType) -> Value:
    """Floats that are uniform in [0, 1), from `random_bits`."""
    return _fraction(random_bits(key, nonce, shape)[0], dtype)


def random_normal(key: Value, nonce: Value, shape: Sequence[Index], dtype: DType) -> Value:
    """Floats of mean 0 and variance 1, from `random_bits` by the Box-Muller transform."""
    first, second = (_fraction(bits, dtype.accumulator) for bits in random_bits(key, nonce, shape))
    radius = elementwise(Op.SQRT, multiply(elementwise(Op.LOG, subtract(1, first)), -2))
    return cast(multiply(radius, elementwise(Op.COS, multiply(second, 2 * math.pi))), dtype)
