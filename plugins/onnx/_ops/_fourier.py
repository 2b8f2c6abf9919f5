"""ONNX's Fourier transforms."""

from treadle import InputError, ops
from treadle.ir import Value, expect_at_most, specialise
from treadle.ops import multiply
from treadle.plugins.onnx._node import OnnxNode, integer
from treadle.plugins.onnx._ops._formulas import Converters


def _dft(node: OnnxNode) -> Value:
    signal, rank = node[0], len(node[0].shape)
    inverse, onesided = node.attribute("inverse", 0), node.attribute("onesided", 0)
    default = node.attribute("axis", 1 if node.opset < 20 else -2)
    axis = ops.normalise_axis(node.constant(2).item() if node.optional(2) else default, rank)
    extent = signal.shape[axis]
    natural = 2 * (extent - 1) if inverse and onesided else extent
    length = integer(node, 1) if node.optional(1) else specialise(natural)
    return ops.dft(signal, axis, length, inverse=bool(inverse), onesided=bool(onesided))


def _stft(node: OnnxNode) -> Value:
    signal, step, window = node[0], integer(node, 1), node.optional(2)
    if len(signal.shape) == 2:  # speech front ends export real signals without the axis of parts
        signal = ops.expand_dims(signal, [2])
    if len(signal.shape) != 3:
        raise InputError(f"the signal must have rank 2 or 3, not {len(signal.shape)}")
    default = window.shape[0] if window else signal.shape[1]
    length = integer(node, 3) if node.optional(3) else specialise(default)
    problem = f"the signal is shorter than a frame of {length}"
    if not expect_at_most(length, signal.shape[1], problem):
        raise InputError(problem)
    frames = ops.slide(signal, [ops.Window(length, step)], 1)
    if window:
        frames = multiply(frames, ops.along_axis(window, 2, 4))
    return ops.dft(frames, 2, length, onesided=bool(node.attribute("onesided", 1)))


CONVERTERS: Converters = {"DFT": _dft, "STFT": _stft}
