"""ONNX's convolutions and pooling."""

import functools
from collections.abc import Callable, Sequence

import attrs

from treadle import ModelError, UnsupportedError, ops
from treadle.ir import (
    DType,
    Index,
    Op,
    Value,
    ceil_div,
    holds,
    is_less,
    is_run_time,
    maximum,
    minimum,
    product,
    require,
    specialise,
)
from treadle.ops import Window, add, divide, elementwise, less, subtract, where
from treadle.plugins.onnx._node import OnnxNode, listed
from treadle.plugins.onnx._ops._formulas import Converters

_PADDINGS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def explicit_windows(node: OnnxNode, sizes: Sequence[int]) -> list[Window]:
    """Windows of these sizes, with the node's strides, dilations and pads."""
    rank = len(sizes)
    strides, dilations = (listed(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = listed(node, "pads", [0] * 2 * rank)
    if {len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ModelError("its window, strides, dilations and pads differ in rank")
    return list(map(Window, sizes, strides, dilations, pads[:rank], pads[rank:]))


def _declared(node: OnnxNode, sizes: Sequence[int]) -> tuple[list[Window], str]:
    """The windows before any automatic padding, and the rule for that padding."""
    windows, rule = explicit_windows(node, sizes), node.attribute("auto_pad", "") or "NOTSET"
    if len(node[0].shape) != len(sizes) + 2:
        raise ModelError("its window and its input differ in rank")
    if rule not in _PADDINGS:
        raise ModelError(f"auto_pad cannot be {rule!r}")
    if rule != "NOTSET":
        windows = [attrs.evolve(window, before=0, after=0) for window in windows]
    return windows, rule


def _split_padding(window: Window, total: Index, rule: str) -> Window:
    before = total // 2 if rule == "SAME_UPPER" else total - total // 2
    return attrs.evolve(window, before=before, after=total - before)


def _windows(node: OnnxNode, sizes: Sequence[int]) -> list[Window]:
    windows, rule = _declared(node, sizes)
    if not rule.startswith("SAME"):
        return windows
    extents = node[0].shape[2:]
    return [
        _split_padding(w, _same_padding(w, n), rule) for w, n in zip(windows, extents, strict=True)
    ]


def _same_padding(window: Window, extent: Index) -> Index:
    """All the padding of an axis. A needless maximum would grow in each later layer's extent."""
    if window.span == 1:
        return 0
    total = (ceil_div(extent, window.stride) - 1) * window.stride + window.span - extent
    return total if window.span >= window.stride else maximum(total, 0)


def _kernel_shape(node: OnnxNode) -> list[int]:
    return list(listed(node, "kernel_shape", [*map(specialise, node[1].shape[2:])]))


def _with_bias(result: Value, bias: Value | None) -> Value:
    if bias is None:
        return result
    return add(result, ops.broadcast_to(ops.along_axis(bias, 1, len(result.shape)), result.shape))


def _conv(node: OnnxNode) -> Value:
    windows, groups = _windows(node, _kernel_shape(node)), node.attribute("group", 1)
    return _with_bias(ops.convolve(node[0], node[1], windows, groups), node.optional(2))


def _conv_integer(node: OnnxNode) -> Value:
    def centred(position: int) -> Value:
        wide, zero = ops.cast(node[position], DType.INT32), node.optional(position + 2)
        if zero is None:
            return wide
        zero = ops.reshape(zero, [-1, *[1] * (len(wide.shape) - 1)])
        return subtract(wide, ops.cast(zero, DType.INT32))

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
            w = _split_padding(w, maximum(excess, 0), rule)
            extra -= minimum(excess, 0)  # a result that is too short grows at its end
        windows.append(attrs.evolve(w, after=w.after - extra))
    result = ops.convolve_transposed(node[0], node[1], windows, node.attribute("group", 1))
    return _with_bias(result, node.optional(2))


def _overhanging(window: Window, extent: Index) -> Window:
    """A window that is too long by less than its stride still fits once.

    ONNX's shape inference and ONNX Runtime both round the count of strides towards zero.
    """
    excess = window.span - (window.before + extent + window.after)
    if window.stride > 1 and is_run_time(excess) and not holds(-excess):
        require((-excess,), "an extent that the data decides is shorter than the window of a pool")
        return window
    if window.stride > 1 and is_less(0, excess) and is_less(excess, window.stride):
        return attrs.evolve(window, after=window.after + excess) if is_less(0, extent) else window
    return window


def _pool_windows(node: OnnxNode, rounds_up: bool) -> tuple[list[Window], list[Window]]:
    """The windows as declared, and with any room at the end that one more needs."""
    declared = _windows(node, node.attribute("kernel_shape"))
    if rounds_up:
        return declared, [window.rounded_up() for window in declared]
    return declared, list(map(_overhanging, declared, node[0].shape[2:]))


def _max_pool(node: OnnxNode) -> list[Value]:
    source, by_columns = node[0], node.attribute("storage_order", 0)
    _, windows = _pool_windows(node, node.attribute("ceil_mode", 0))
    maxima, positions = ops.max_pool(source, windows)
    if node.output_count == 1:
        return [maxima]

    # ONNX numbers the elements of the whole array, and may do so by columns within an image.
    (batch, channels, *space), axes = source.shape, range(len(windows))
    area = ops.size_value(product(space))
    has_element = less(positions, area)  # a window may hold only padding
    if by_columns:
        numbers = ops.transpose(ops.reshape(ops.arange(product(space)), space[::-1]), axes[::-1])
        positions = ops.take_points(ops.reshape(numbers, [-1]), [where(has_element, positions, 0)])
    starts = ops.arange(batch * channels, 0, product(space))
    starts = ops.reshape(starts, [batch, channels, *[1] * len(space)])
    return [maxima, where(has_element, add(starts, positions), 0)]


def _average_pool(node: OnnxNode) -> Value:
    source, rounds_up = node[0], node.attribute("ceil_mode", 0)
    declared, windows = _pool_windows(node, rounds_up)
    padding = None
    if node.attribute("count_include_pad", 0):
        # What `ceil_mode` adds is no padding, as in PyTorch. ONNX's evaluator and ONNX Runtime
        # disagree on that, and PyTorch has no dilated form that would settle it.
        if rounds_up and windows != declared and any(window.dilation > 1 for window in windows):
            raise UnsupportedError(
                "dilations with both ceil_mode and count_include_pad are ambiguous"
            )
        padding = [(window.before, window.after) for window in declared]
    totals = ops.sum_pool(source, windows)
    sizes = ops.window_sizes(source.shape[2:], windows, totals.dtype, counted_padding=padding)
    return ops.cast(divide(totals, sizes), node[0].dtype)


def _norm(node: OnnxNode, add_up: Callable[[Value], Value]) -> Value:
    power, sizes = node.attribute("p", 2), ops.widen(node[0])
    total = add_up(elementwise(Op.POW, elementwise(Op.ABS, sizes), power))
    root = elementwise(Op.SQRT, total) if power == 2 else elementwise(Op.POW, total, 1 / power)
    return ops.cast(root, node[0].dtype)


def _lp_pool(node: OnnxNode) -> Value:
    _, windows = _pool_windows(node, node.attribute("ceil_mode", 0))
    return _norm(node, lambda terms: ops.sum_pool(terms, windows))


def _globally(op: Op, source: Value) -> Value:
    return ops.reduce(ops.Fold(op), source, range(2, len(source.shape)), keepdims=True)


CONVERTERS: Converters = {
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
}
