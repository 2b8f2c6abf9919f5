"""ATen's convolution, its gradient, and its patches (`unfold` and `fold`)."""

from collections.abc import Sequence

import attrs

from treadle import ops
from treadle.ir import DType, Index, Value, product, specialise
from treadle.ops import Window, add
from treadle.plugins.torch._ops._formulas import Table, per_axis, total
from treadle.plugins.torch._steps import Call

Numbers = Sequence[Index]

converts = Table()


def _windows(weights: Value, stride: Numbers, padding: Numbers, dilation: Numbers) -> list[Window]:
    sizes = [*map(specialise, weights.shape[2:])]
    steps, pads, gaps = (per_axis(numbers, len(sizes)) for numbers in (stride, padding, dilation))
    return list(map(Window, sizes, steps, gaps, pads, pads))


def _extended(windows: Sequence[Window], extras: Numbers) -> list[Window]:
    """For a transposed convolution whose result is longer at its end."""
    return [attrs.evolve(w, after=w.after - n) for w, n in zip(windows, extras, strict=True)]


@converts("convolution")
def _convolution(
    call: Call,
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    transposed: bool,
    output_padding: Numbers,
    groups: Index,
) -> Value:
    windows = _windows(weights, stride, padding, dilation)
    if transposed:
        windows = _extended(windows, per_axis(output_padding, len(windows)))
    convolve = ops.convolve_transposed if transposed else ops.convolve
    result = convolve(x, weights, windows, specialise(groups))
    return add(result, ops.along_axis(bias, 1, len(x.shape))) if bias else result


@converts("convolution_backward")
def _convolution_gradient(
    call: Call,
    gradient: Value,
    x: Value,
    weights: Value,
    bias_shape: Numbers | None,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    transposed: bool,
    output_padding: Numbers,
    groups: Index,
    wanted: Sequence[bool],
) -> list[Value]:
    windows, count = _windows(weights, stride, padding, dilation), specialise(groups)
    if transposed:
        of_input = ops.convolve(gradient, weights, windows, count)
        of_input = ops.view(of_input, x.shape, lambda at: at)
        of_weights = ops.weight_gradient(gradient, x, windows, count)
    else:
        unread = [
            n + w.before + w.after - (places - 1) * w.stride - w.span
            for w, n, places in zip(windows, x.shape[2:], gradient.shape[2:], strict=True)
        ]
        of_input = ops.convolve_transposed(gradient, weights, _extended(windows, unread), count)
        of_weights = ops.weight_gradient(x, gradient, windows, count)
    return [of_input, of_weights, total(gradient, [0, *range(2, len(x.shape))])]


def _patch_windows(
    size: Numbers, dilation: Numbers, padding: Numbers, stride: Numbers
) -> list[Window]:
    sizes, steps, gaps, pads = (per_axis(n, 2) for n in (size, stride, dilation, padding))
    return list(map(Window, sizes, steps, gaps, pads, pads))


@converts("im2col")
def _unfold(call: Call, x: Value, *geometry: Numbers) -> Value:
    lead = len(x.shape) - 2
    patches = ops.slide(x, _patch_windows(*geometry), lead)
    patches = ops.transpose(patches, [*range(lead), lead + 2, lead + 3, lead, lead + 1])
    sides = product(patches.shape[lead - 1 : -2]), product(patches.shape[-2:])
    return ops.reshape(patches, (*x.shape[: lead - 1], *sides))


@converts("col2im")
def _fold(call: Call, x: Value, space: Numbers, *geometry: Numbers) -> Value:
    windows, lead = _patch_windows(*geometry), len(x.shape) - 1
    rows, columns = (window.size for window in windows)
    channels, places = x.shape[-2] // (rows * columns), map(Window.count, windows, space)
    patches = ops.reshape(x, (*x.shape[:-2], channels, rows, columns, *places))
    patches = ops.transpose(patches, [*range(lead), lead + 2, lead + 3, lead, lead + 1])
    patches = ops.cast(patches, DType.INT32) if x.dtype is DType.BOOL else ops.widen(patches)
    return ops.cast(add(ops.overlap_add(patches, windows, space), 0), x.dtype)
