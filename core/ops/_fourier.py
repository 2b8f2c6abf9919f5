"""The discrete Fourier transform, as a product with a table of sines and cosines."""

import math

from treadle._errors import InputError, UnsupportedError
from treadle.ir import DType, Iota, Op, Value, axes_of, specialise
from treadle.ops._arithmetic import bitwise_or, divide, equal, multiply, where
from treadle.ops._einsum import einsum
from treadle.ops._elementwise import cast, elementwise
from treadle.ops._indexing import pad
from treadle.ops._views import normalise_axis, swap_axes

_LONGEST = 2048  # the table for complex signals then takes 128 MiB


def dft(
    signal: Value, axis: int, length: int, *, inverse: bool = False, onesided: bool = False
) -> Value:
    """The transform along an axis, which is first cut or padded with zeros to fit `length`.

    The last axis holds the real part, and the imaginary one if there is any. The options give
    NumPy's `fft`, `ifft`, `rfft` and `irfft`. The work is quadratic, so `length` is at most 2048.
    """
    rank = len(signal.shape)
    if normalise_axis(axis, rank) == rank - 1:
        raise InputError("the last axis holds the real and imaginary parts")
    if not 0 < length <= _LONGEST:
        raise UnsupportedError(f"the length must be from 1 to {_LONGEST}, not {length}")
    if (parts := specialise(signal.shape[-1])) not in (1, 2):
        raise InputError(f"the last axis of the signal must have length 1 or 2, not {parts}")
    frequencies = length // 2 + 1 if onesided else length
    inputs, outputs = (frequencies, length) if inverse else (length, frequencies)
    is_real = inverse and onesided

    n, source_part, k, part = axes = axes_of([inputs, parts, outputs, 1 if is_real else 2])
    # In quarter turns over `length`. An imaginary part is the real one a quarter turn away.
    phase = 4 * n * k * (1 if inverse else -1) + (source_part - part) * length
    quarters = cast(Iota(axes, phase % (4 * length)).output(), DType.FLOAT64)
    table = elementwise(Op.COS, multiply(quarters, math.pi / (2 * length)))
    # The cosine of a rounded right angle is not quite zero, and would decide the sign of a phase.
    table = where(bitwise_or(equal(quarters, length), equal(quarters, 3 * length)), 0, table)
    if is_real:  # each frequency but the first and the middle one has a mirror image
        alone = equal(Iota(axes, 2 * n % length).output(), 0)
        table = where(alone, table, multiply(table, 2))
    if inverse:
        table = divide(table, length)

    rows = swap_axes(signal, axis, -2)
    rows = pad(rows, [(0, 0)] * (rank - 2) + [(0, inputs - rows.shape[-2]), (0, 0)])
    # A plain sum of `length` terms would lose more in float32 than a fast transform does.
    result = einsum("...np,npkq->...kq", [cast(rows, DType.FLOAT64), table])
    return swap_axes(cast(result, signal.dtype), axis, -2)
