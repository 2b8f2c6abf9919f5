"""ONNX's convolutions, pooling and batch norm."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from treadle import ModelError, UnsupportedError, ops
from treadle.ir import (
    DType,
    Gather,
    Index,
    Op,
    Value,
    ceil_div,
    is_less,
    maximum,
    minimum,
    product,
    specialise,
)
from treadle.ops import Window, elementwise
from treadle.plugins.onnx._node import OnnxNode, listed, operands

_PADDINGS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_LONG_WINDOW = 16  # taps along an axis. A shorter window gains more from its constant size


def _declared(node: OnnxNode, sizes: Sequence[int]) -> tuple[list[Window], str]:
    """The windows with their explicit padding, and the rule for automatic padding."""
    rank = len(sizes)
    strides, dilations = (listed(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads, rule = listed(node, "pads", [0] * 2 * rank), node.attribute("auto_pad", "") or "NOTSET"
    if {len(strides), len(dilations), len(pads) / 2, len(node[0].shape) - 2} != {rank}:
        raise ModelError("its window, strides, dilations, pads and input differ in rank")
    if rule not in _PADDINGS:
        raise ModelError(f"auto_pad cannot be {rule!r}")
    pads = pads if rule == "NOTSET" else [0] * 2 * rank
    return list(map(Window, sizes, strides, dilations, pads[:rank], pads[rank:])), rule


def _shared_out(window: Window, total: Index, rule: str) -> Window:
    before = total // 2 if rule == "SAME_UPPER" else total - total // 2
    return attrs.evolve(window, before=before, after=total - before)


def _windows(node: OnnxNode, sizes: Sequence[int]) -> list[Window]:
    windows, rule = _declared(node, sizes)
    if not rule.startswith("SAME"):
        return windows
    extents = node[0].shape[2:]
    return [_shared_out(w, _same(w, n), rule) for w, n in zip(windows, extents, strict=True)]


def _same(window: Window, extent: Index) -> Index:
    """All the padding of an axis. A needless maximum would grow in each later layer's extent."""
    if window.span == 1:
        return 0
    total = (ceil_div(extent, window.stride) - 1) * window.stride + window.span - extent
    return total if window.span >= window.stride else maximum(total, 0)


def _kernel_shape(node: OnnxNode) -> list[int]:
    return list(listed(node, "kernel_shape", [*map(specialise, node[1].shape[2:])]))


def _per_channel(vector: Value, rank: int) -> Value:
    return ops.expand_dims(vector, range(1, rank - 1))


def _with_bias(result: Value, bias: Value | None) -> Value:
    if bias is None:
        return result
    spread = ops.broadcast_to(_per_channel(bias, len(result.shape)), result.shape)
    return elementwise(Op.ADD, result, spread)


def _conv(node: OnnxNode) -> Value:
    windows, groups = _windows(node, _kernel_shape(node)), node.attribute("group", 1)
    return _with_bias(ops.convolve(node[0], node[1], windows, groups), node.optional(2))


def _conv_integer(node: OnnxNode) -> Value:
    def centred(position: int) -> Value:
        wide, zero = ops.cast(node[position], DType.INT32), node.optional(position + 2)
        if zero is None:
            return wide
        zero = ops.reshape(zero, [-1, *[1] * (len(wide.shape) - 1)])
        return elementwise(Op.SUB, wide, ops.cast(zero, DType.INT32))

    windows = _windows(node, _kernel_shape(node))
    return ops.convolve(centred(0), centred(1), windows, node.attribute("group", 1))


def _conv_transpose(node: OnnxNode) -> Value:
    (declared, rule), space = _declared(node, _kernel_shape(node)), node[0].shape[2:]
    extras = listed(node, "output_padding", [0] * len(space))
    wanted = listed(node, "output_shape", None)
    if wanted is None and rule.startswith("SAME"):
        wanted = [extent * w.stride for extent, w in zip(space, declared, strict=True)]
    windows = []
    for axis, (w, extent, extra) in enumerate(zip(declared, space, extras, strict=True)):
        if wanted is not None:
            excess = (extent - 1) * w.stride + w.span + extra - wanted[axis - len(space)]
            w = _shared_out(w, maximum(excess, 0), rule)
            extra -= minimum(excess, 0)  # a result that is too short grows at its end
        windows.append(attrs.evolve(w, after=w.after - extra))
    result = ops.convolve_transposed(node[0], node[1], windows, node.attribute("group", 1))
    return _with_bias(result, node.optional(2))


def _overhanging(window: Window, extent: Index) -> Window:
    """A window that is too long by less than its stride still fits once.

    ONNX's shape inference and ONNX Runtime both round the count of strides towards zero.
    """
    excess = window.span - (window.before + extent + window.after)
    if window.stride > 1 and is_less(0, excess) and is_less(excess, window.stride):
        return attrs.evolve(window, after=window.after + excess) if is_less(0, extent) else window
    return window


def _pool_windows(node: OnnxNode, rounds_up: bool) -> tuple[list[Window], list[Window]]:
    """The windows as declared, and with any room at the end that one more needs."""
    declared = _windows(node, node.attribute("kernel_shape"))
    if not rounds_up:
        return declared, list(map(_overhanging, declared, node[0].shape[2:]))
    # No window may start in the padding at the end.
    return declared, [
        attrs.evolve(w, after=min(specialise(w.after) + w.stride - 1, w.span - 1)) for w in declared
    ]


def _patches(source: Value, windows: Sequence[Window], first: int) -> Value:
    """`slide` over the last axes, without the taps that are always past the end of the input.

    Some models pool globally with `ceil_mode` and a window far larger than any image.
    """
    patches = ops.slide(source, windows, first)
    taps = [
        minimum(w.size, maximum(ceil_div(n + w.before, w.dilation), 1))
        if w.size > _LONG_WINDOW
        else w.size
        for n, w in zip(source.shape[first:], windows, strict=True)
    ]
    return ops.view(patches, (*patches.shape[: len(source.shape)], *taps), lambda out: out)


def _fold(op: Op, patches: Value, rank: int) -> Value:
    return ops.reduce(ops.Fold(op), patches, range(-rank, 0))


def _inside(space: Sequence[Index], windows: Sequence[Window], dtype: DType) -> Value:
    """One where an element of a window is no padding."""
    return _patches(ops.broadcast_to(ops.constant(1, dtype), space), windows, 0)


def _max_pool(node: OnnxNode) -> list[Value]:
    source, by_columns = node[0], node.attribute("storage_order", 0)
    _, windows = _pool_windows(node, node.attribute("ceil_mode", 0))
    least = -math.inf if source.dtype.kind == "f" else np.iinfo(source.dtype.numpy).min
    inside, rank = _inside(source.shape[2:], windows, DType.BOOL), len(windows)
    patches = elementwise(Op.SELECT, inside, _patches(source, windows, 2), least)
    peaks = _fold(Op.MAX, patches, rank)
    if node.output_count == 1:
        return [peaks]

    order = [0, 1, *(range(rank + 1, 1, -1) if by_columns else range(2, rank + 2))]
    numbered = ops.reshape(ops.arange(source.type.size), [source.shape[k] for k in order])
    places = _patches(ops.transpose(numbered, order), windows, 2)
    # The first tap that holds the peak, which is never one in the padding.
    wins = elementwise(Op.EQ, patches, ops.expand_dims(peaks, range(-rank, 0)))
    wins = elementwise(
        Op.AND, elementwise(Op.OR, wins, elementwise(Op.NE, patches, patches)), inside
    )
    tap = ops.reduce(ops.ArgExtreme(Op.MAX), ops.cast(wins, DType.UINT8), range(-rank, 0))
    taps = ops.size_value(product(places.shape[-rank:]))
    starts = elementwise(Op.MUL, ops.reshape(ops.arange(peaks.type.size), peaks.shape), taps)
    flat = ops.reshape(places, [places.type.size])
    return [peaks, Gather(flat, elementwise(Op.ADD, starts, tap), 0).output()]


def _average_pool(node: OnnxNode) -> Value:
    source, rounds_up = node[0], node.attribute("ceil_mode", 0)
    declared, windows = _pool_windows(node, rounds_up)
    wide, rank, space = source.dtype.accumulator, len(windows), source.shape[2:]
    totals = _fold(Op.ADD, ops.cast(_patches(source, windows, 2), wide), rank)
    if node.attribute("count_include_pad", 0):
        # What `ceil_mode` adds is no padding, as in PyTorch. ONNX's evaluator and ONNX Runtime
        # disagree on that, and PyTorch has no dilated form that would settle it.
        if rounds_up and windows != declared and any(window.dilation > 1 for window in windows):
            raise UnsupportedError(
                "dilations with both ceil_mode and count_include_pad are ambiguous"
            )
        space = tuple(n + w.before + w.after for n, w in zip(space, declared, strict=True))
        pairs = zip(windows, declared, strict=True)
        windows = [attrs.evolve(w, before=0, after=w.after - own.after) for w, own in pairs]
    if all(window.before == window.after == 0 for window in windows):
        counts = ops.constant(math.prod(window.size for window in windows), wide)
    else:
        counts = _fold(Op.ADD, _inside(space, windows, wide), rank)
    return ops.cast(elementwise(Op.DIV, totals, counts), source.dtype)


def _norm(node: OnnxNode, add_up: Callable[[Value], Value]) -> Value:
    power, sizes = node.attribute("p", 2), ops.cast(node[0], node[0].dtype.accumulator)
    total = add_up(elementwise(Op.POW, elementwise(Op.ABS, sizes), power))
    root = elementwise(Op.SQRT, total) if power == 2 else elementwise(Op.POW, total, 1 / power)
    return ops.cast(root, node[0].dtype)


def _lp_pool(node: OnnxNode) -> Value:
    _, windows = _pool_windows(node, node.attribute("ceil_mode", 0))
    return _norm(node, lambda terms: _fold(Op.ADD, _patches(terms, windows, 2), len(windows)))


def _globally(op: Op, source: Value) -> Value:
    return ops.reduce(ops.Fold(op), source, range(2, len(source.shape)), keepdims=True)


def _batch_norm(node: OnnxNode) -> list[Value]:
    source, rank = node[0], len(node[0].shape)
    momentum, training = node.attribute("momentum", 0.9), node.attribute("training_mode", 0)
    if not node.attribute("spatial", 1):
        raise UnsupportedError("statistics for each pixel are not supported")
    dtype = max((v.dtype.accumulator for v in operands(node)), key=lambda d: d.itemsize)
    x, gain, bias, mean, variance = (ops.cast(node[k], dtype) for k in range(5))
    running = []
    if training:
        axes = [axis for axis in range(rank) if axis != 1]
        given, (mean, variance) = (mean, variance), (ops.mean(x, axes), ops.variance(x, axes))
        for old, new in zip(given, (mean, variance), strict=True):
            kept, added = elementwise(Op.MUL, old, momentum), elementwise(Op.MUL, new, 1 - momentum)
            running.append(ops.cast(elementwise(Op.ADD, kept, added), node[3].dtype))
    deviation = elementwise(Op.SQRT, elementwise(Op.ADD, variance, node.attribute("epsilon", 1e-5)))
    for op, vector in (
        (Op.SUB, mean),
        (Op.MUL, elementwise(Op.DIV, gain, deviation)),
        (Op.ADD, bias),
    ):
        x = elementwise(op, x, ops.broadcast_to(_per_channel(vector, rank), x.shape))
    return [ops.cast(x, source.dtype), *running]


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Conv": _conv,
    "ConvInteger": _conv_integer,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "GlobalAveragePool": lambda node: ops.mean(
        node[0], range(2, len(node[0].shape)), keepdims=True
    ),
    "GlobalMaxPool": lambda node: _globally(Op.MAX, node[0]),
    "GlobalLpPool": lambda node: _norm(node, functools.partial(_globally, Op.ADD)),
    "BatchNormalization": _batch_norm,
}
