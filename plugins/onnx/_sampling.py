"""ONNX's ops that read an image between its pixels, or put values back on them."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from treadle import InputError, UnsupportedError, ops
from treadle.ir import DType, Index, Iota, Op, Value, axes_of, is_equal, product, specialise
from treadle.ops import elementwise
from treadle.plugins.onnx._formulas import (
    Converters,
    add,
    along,
    at_most,
    both,
    choice,
    clamp,
    divide,
    less,
    multiply,
    subtract,
    where,
    widened,
)
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._positions import from_zero
from treadle.plugins.onnx._resize import cubic_weight


class _Tap(NamedTuple):
    """A pixel's place along one axis, its weight, and whether it counts at all."""

    place: Value
    weight: Value | None
    inside: Value | None = None


def _length(extent: Index, like: Value) -> Value:
    return ops.cast(ops.size_value(extent), like.dtype)


def _pixel(place: Value, extent: Index) -> Value:
    """A whole float as an index. One that is outside, or NaN, becomes an edge."""
    above = where(less(0, place), place, 0)
    return ops.cast(elementwise(Op.MIN, above, _length(extent - 1, place)), DType.INT32)


def _neighbours(x: Value, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(elementwise(Op.RINT, x), None)]
    left = elementwise(Op.FLOOR, x)
    rest = subtract(x, left)
    if mode == "linear":
        return [_Tap(left, subtract(1, rest)), _Tap(add(left, 1), rest)]
    gaps = {k: elementwise(Op.ABS, subtract(rest, k)) for k in range(-1, 3)}
    return [_Tap(add(left, k), cubic_weight(gap, -0.75)) for k, gap in gaps.items()]


def _corners(image: Value, batch: Value, taps: Sequence[Sequence[_Tap]]) -> list[Value]:
    """The weighted pixel of each corner, with the channels last."""
    pixels, terms = ops.transpose(image, [0, *range(2, len(image.shape)), 1]), []
    for corner in itertools.product(*taps):
        term = ops.take_points(pixels, [batch, *(tap.place for tap in corner)])
        if weights := [tap.weight for tap in corner if tap.weight]:
            term = multiply(term, ops.expand_dims(functools.reduce(multiply, weights), [-1]))
        if tests := [tap.inside for tap in corner if tap.inside]:
            term = where(ops.expand_dims(functools.reduce(both, tests), [-1]), term, 0)
        terms.append(term)
    return terms


def _channels_first(samples: Value, dtype: DType) -> Value:
    last = len(samples.shape) - 1
    return ops.cast(ops.transpose(samples, [0, last, *range(1, last)]), dtype)


def _grid_sample(node: OnnxNode) -> Value:
    image, grid, space = node[0], widened(node[1]), node[0].shape[2:]
    modes = ("linear", "nearest", "cubic", "bilinear", "bicubic")
    mode, aligned = (
        choice(node, "mode", *modes).removeprefix("bi"),
        node.attribute("align_corners", 0),
    )
    padding = choice(node, "padding_mode", "zeros", "border", "reflection")
    ends = zip((grid.shape[0], grid.shape[-1]), (image.shape[0], len(space)), strict=True)
    if len(grid.shape) != len(image.shape) or not all(is_equal(*pair) for pair in ends):
        raise InputError(f"the grid must have the image's batch and {len(space)} coordinates")
    real = image.dtype.accumulator if image.dtype.kind == "f" else DType.FLOAT64

    def reflected(place: Value, extent: Index) -> Value:
        span, margin = _length(extent - aligned, place), 0 if aligned else 0.5
        period = elementwise(Op.MAX, add(span, span), 1)
        phase = elementwise(Op.FLOOR_MOD, add(place, margin), period)
        return subtract(elementwise(Op.MIN, phase, subtract(period, phase)), margin)

    def taps(axis: int, extent: Index) -> list[_Tap]:
        unit = add(ops.cast(ops.take_one(grid, -1, len(space) - 1 - axis), real), 1)
        x = multiply(unit, _length(extent - aligned, unit))
        x = multiply(x if aligned else subtract(x, 1), 0.5)
        if padding == "border" and mode == "linear":
            x = clamp(x, 0, _length(extent - 1, x))
        found = []
        for place, weight, _ in _neighbours(x, mode):
            inside = both(at_most(0, place), less(place, _length(extent, place)))
            pixel = _pixel(reflected(place, extent) if padding == "reflection" else place, extent)
            found.append(_Tap(pixel, weight, inside if padding == "zeros" else None))
        return found

    batch = along(ops.arange(image.shape[0]), 0, len(space) + 1)
    source = image if mode == "nearest" else ops.cast(image, real)
    corners = _corners(source, batch, [taps(*axis) for axis in enumerate(space)])
    return _channels_first(functools.reduce(add, corners), image.dtype)


def _roi_align(node: OnnxNode) -> Value:
    image, samples = widened(node[0]), node.attribute("sampling_ratio", 0)
    if samples < 1:
        raise UnsupportedError("a sampling_ratio of 0, which adapts to each box, is not supported")
    transforms = ("half_pixel", "output_half_pixel")[:: 1 if node.opset >= 16 else -1]
    centred = choice(node, "coordinate_transformation_mode", *transforms) == "half_pixel"
    boxes = multiply(widened(node[1]), node.attribute("spatial_scale", 1))

    def taps(axis: int, bins: int) -> list[_Tap]:
        """Over (box, row, column, sample down, sample across)."""
        start, stop = (along(ops.take_one(boxes, 1, k - axis), 0, 5) for k in (1, 3))
        size, extent = subtract(stop, start), image.shape[2 + axis]
        if centred:
            start = subtract(start, 0.5)
        else:
            size = elementwise(Op.MAX, size, 1)
        steps = (
            along(ops.arange(bins, 0, samples), 1 + axis, 5),
            along(ops.arange(samples), 3 + axis, 5),
        )
        shares = divide(add(ops.cast(add(*steps), size.dtype), 0.5), bins * samples)
        x = add(start, multiply(shares, size))
        inside = both(at_most(-1, x), at_most(x, _length(extent, x)))
        near = _neighbours(clamp(x, 0, _length(extent - 1, x)), "linear")
        return [_Tap(_pixel(place, extent), weight, inside) for place, weight, _ in near]

    bins = (node.attribute(f"output_{side}", 1) for side in ("height", "width"))
    batch = along(from_zero(node[2], image.shape[0]), 0, 5)
    corners = _corners(image, batch, [taps(*axis) for axis in enumerate(bins)])
    if choice(node, "mode", "avg", "max") == "avg":
        pooled = ops.mean(functools.reduce(add, corners), [3, 4])
    else:
        greatest = functools.reduce(functools.partial(elementwise, Op.MAX), corners)
        pooled = ops.reduce(ops.Fold(Op.MAX), greatest, [3, 4])
    return _channels_first(pooled, node[0].dtype)


def _windows(node: OnnxNode, sizes: Sequence[int]) -> list[ops.Window]:
    rank = len(sizes)
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attribute("pads", [0] * 2 * rank)
    return [
        ops.Window(*w)
        for w in zip(sizes, strides, dilations, pads[:rank], pads[rank:], strict=True)
    ]


def _max_unpool(node: OnnxNode) -> Value:
    source, windows = node[0], _windows(node, node.attribute("kernel_shape"))
    pairs = zip(windows, source.shape[2:], strict=True)
    shape = [
        *source.shape[:2],
        *((n - 1) * w.stride + w.span - w.before - w.after for w, n in pairs),
    ]
    if node.optional(2):
        shape = node.extents(2)
    zeros = ops.broadcast_to(ops.constant(0, source.dtype), [product(shape)])
    return ops.reshape(ops.put_points(zeros, [from_zero(node[1], product(shape))], source), shape)


def _col2im(node: OnnxNode) -> Value:
    columns, space = node[0], node.extents(1)
    windows = _windows(node, [*map(specialise, node.extents(2))])
    sizes, rank = [window.size for window in windows], len(windows)
    counts = [window.count(extent) for window, extent in zip(windows, space, strict=True)]
    planes = [columns.shape[0], columns.shape[1] // product(sizes)]
    blocks = ops.reshape(columns, [*planes, *sizes, *counts])
    axes = axes_of([*sizes, *counts])
    places = [
        Iota(axes, axes[k] * w.dilation + axes[rank + k] * w.stride).output()
        for k, w in enumerate(windows)
    ]
    padded = [w.before + extent + w.after for w, extent in zip(windows, space, strict=True)]
    zeros = ops.broadcast_to(ops.constant(0, columns.dtype), [*padded, *planes])
    updates = ops.transpose(blocks, [*range(2, 2 + 2 * rank), 0, 1])
    image = ops.transpose(ops.put_points(zeros, places, updates, Op.ADD), [-2, -1, *range(rank)])
    return ops.pad(image, [(0, 0), (0, 0), *((-w.before, -w.after) for w in windows)])


CONVERTERS: Converters = {
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
    "MaxUnpool": _max_unpool,
    "Col2Im": _col2im,
}
