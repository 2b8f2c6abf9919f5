"""ONNX's Fourier transforms, as products with a table of sines and cosines.

The work is quadratic in the length, which suits the short frames of audio models. It is done in
float64: a plain sum of `n` terms would lose more in float32 than a fast transform does.
"""

import math

from treadle import InputError, UnsupportedError, ops
from treadle.ir import DType, Iota, Op, Value, axes_of, is_less, specialise
from treadle.ops import elementwise
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._ops._formulas import (
    Converters,
    along,
    divide,
    either,
    equal,
    multiply,
    where,
)

_LONGEST = 2048  # the table for complex signals then takes 128 MiB


def _transform(signal: Value, length: int, inverse: bool, onesided: bool) -> Value:
    """Along the axis before the last, which holds a real part and maybe an imaginary one."""
    if not 0 < length <= _LONGEST:
        raise UnsupportedError(f"the length must be from 1 to {_LONGEST}, not {length}")
    if (parts := specialise(signal.shape[-1])) not in (1, 2):
        raise InputError(f"the last axis of the signal must have length 1 or 2, not {parts}")
    half, rank = length // 2 + 1, len(signal.shape)
    taken = half if onesided and inverse else length
    made = (length, 1) if onesided and inverse else (half if onesided else length, 2)
    signal = ops.pad(signal, [(0, 0)] * (rank - 2) + [(0, taken - signal.shape[-2]), (0, 0)])
    n, source_part, k, part = axes = axes_of([taken, parts, *made])
    # In quarter turns over `length`. An imaginary part is the real one a quarter turn away.
    phase = 4 * n * k * (1 if inverse else -1) + (source_part - part) * length
    quarters = ops.cast(Iota(axes, phase % (4 * length)).output(), DType.FLOAT64)
    table = elementwise(Op.COS, multiply(quarters, math.pi / (2 * length)))
    # The cosine of a rounded right angle is not quite zero, and would decide the sign of a phase.
    table = where(either(equal(quarters, length), equal(quarters, 3 * length)), 0, table)
    if inverse and onesided:  # each frequency but the first and the middle one has a mirror image
        alone = equal(Iota(axes, 2 * n % length).output(), 0)
        table = where(alone, table, multiply(table, 2))
    if inverse:
        table = divide(table, length)
    wide = ops.cast(signal, DType.FLOAT64)
    return ops.cast(ops.einsum("...np,npkq->...kq", [wide, table]), signal.dtype)


def _dft(node: OnnxNode) -> Value:
    signal, rank = node[0], len(node[0].shape)
    inverse, onesided = node.attribute("inverse", 0), node.attribute("onesided", 0)
    default = node.attribute("axis", 1 if node.opset < 20 else -2)
    axis = ops.normalise_axis(node.constant(2).item() if node.optional(2) else default, rank)
    if axis == rank - 1:
        raise InputError("the last axis holds the real and imaginary parts")
    extent = signal.shape[axis]
    natural = 2 * (extent - 1) if inverse and onesided else extent
    length = specialise(node.extents(1)[0] if node.optional(1) else natural)
    order = list(range(rank))
    order[axis], order[-2] = order[-2], order[axis]
    return ops.transpose(_transform(ops.transpose(signal, order), length, inverse, onesided), order)


def _stft(node: OnnxNode) -> Value:
    signal, step, window = node[0], specialise(node.extents(1)[0]), node.optional(2)
    if len(signal.shape) == 2:  # speech front ends export real signals without the axis of parts
        signal = ops.expand_dims(signal, [2])
    if len(signal.shape) != 3:
        raise InputError(f"the signal must have rank 2 or 3, not {len(signal.shape)}")
    default = window.shape[0] if window else signal.shape[1]
    length = specialise(node.extents(3)[0] if node.optional(3) else default)
    if is_less(signal.shape[1], length):
        raise InputError(f"the signal is shorter than a frame of {length}")
    frames = ops.slide(signal, [ops.Window(length, step)], 1)
    if window:
        frames = multiply(frames, along(window, 2, 4))
    return _transform(frames, length, False, node.attribute("onesided", 1))


CONVERTERS: Converters = {"DFT": _dft, "STFT": _stft}
