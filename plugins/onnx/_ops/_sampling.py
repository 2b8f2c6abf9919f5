"""ONNX's ops that read an image between its pixels, or put values back on them."""

import functools

from treadle import InputError, ops
from treadle.ir import DType, Index, Op, Value, expect_equal, product
from treadle.ops import add, checked_positions, elementwise, less, multiply, subtract
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._ops._convolution import explicit_windows
from treadle.plugins.onnx._ops._formulas import Converters, choice
from treadle.plugins.onnx._ops._taps import (
    Tap,
    channels_first,
    corners,
    length_like,
    neighbours,
    pixel,
)


def _grid_sample(node: OnnxNode) -> Value:
    image, grid, space = node[0], ops.widen(node[1]), node[0].shape[2:]
    modes = ("linear", "nearest", "cubic", "bilinear", "bicubic")
    mode = choice(node, "mode", *modes).removeprefix("bi")
    aligned = node.attribute("align_corners", 0)
    padding = choice(node, "padding_mode", "zeros", "border", "reflection")
    ends = zip((grid.shape[0], grid.shape[-1]), (image.shape[0], len(space)), strict=True)
    problem = f"the grid must have the image's batch and {len(space)} coordinates"
    if len(grid.shape) != len(image.shape) or not all(expect_equal(*p, problem) for p in ends):
        raise InputError(problem)
    real = image.dtype.accumulator if image.dtype.kind == "f" else DType.FLOAT64

    def reflected(place: Value, extent: Index) -> Value:
        span, margin = length_like(extent - aligned, place), 0 if aligned else 0.5
        period = elementwise(Op.MAX, add(span, span), 1)
        phase = elementwise(Op.FLOOR_MOD, add(place, margin), period)
        return subtract(elementwise(Op.MIN, phase, subtract(period, phase)), margin)

    def taps(axis: int, extent: Index) -> list[Tap]:
        unit = add(ops.cast(ops.take_one(grid, -1, len(space) - 1 - axis), real), 1)
        x = multiply(unit, length_like(extent - aligned, unit))
        x = multiply(x if aligned else subtract(x, 1), 0.5)
        if padding == "border" and mode == "linear":
            x = ops.clip(x, 0, length_like(extent - 1, x))
        found = []
        for place, weight, _ in neighbours(x, mode):
            inside = ops.bitwise_and(
                ops.less_equal(0, place), less(place, length_like(extent, place))
            )
            at = pixel(reflected(place, extent) if padding == "reflection" else place, extent)
            found.append(Tap(at, weight, inside if padding == "zeros" else None))
        return found

    batch = ops.along_axis(ops.arange(image.shape[0]), 0, len(space) + 1)
    source = image if mode == "nearest" else ops.cast(image, real)
    terms = corners(source, batch, [taps(*axis) for axis in enumerate(space)])
    return channels_first(functools.reduce(add, terms), image.dtype)


def _max_unpool(node: OnnxNode) -> Value:
    source, windows = node[0], explicit_windows(node, node.attribute("kernel_shape"))
    pairs = zip(windows, source.shape[2:], strict=True)
    space = [(n - 1) * w.stride + w.span - w.before - w.after for w, n in pairs]
    shape = node.sizes(2) if node.optional(2) else [*source.shape[:2], *space]
    zeros = ops.broadcast_to(ops.constant(0, source.dtype), [product(shape)])
    places = checked_positions(node[1], product(shape), "an index of MaxUnpool")
    return ops.reshape(ops.put_points(zeros, [places], source), shape)


def _col2im(node: OnnxNode) -> Value:
    columns, space = node[0], node.sizes(1)
    windows = explicit_windows(node, node.constant(2).tolist())
    sizes, rank = [window.size for window in windows], len(windows)
    counts = [window.count(extent) for window, extent in zip(windows, space, strict=True)]
    planes = [columns.shape[0], columns.shape[1] // product(sizes)]
    blocks = ops.reshape(columns, [*planes, *sizes, *counts])
    order = [0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)]
    return ops.overlap_add(ops.transpose(blocks, order), windows, space)


CONVERTERS: Converters = {
    "GridSample": _grid_sample,
    "MaxUnpool": _max_unpool,
    "Col2Im": _col2im,
}
