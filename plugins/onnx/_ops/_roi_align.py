"""ONNX's RoiAlign, which divides each box into bins and pools bilinear samples in each bin.

With a `sampling_ratio` of 0, a bin has about one sample for each pixel, so each box has a number of
its own. A program has no loop whose length the data decides. Each bin therefore reads a window of
pixels that the largest box would need, and masks those that none of its samples touches.
"""

import functools
import math
from collections.abc import Sequence

import attrs

from treadle import InputError, UnsupportedError, ops
from treadle.ir import (
    DType,
    Gather,
    Index,
    Op,
    Value,
    ceil_div,
    expect_equal,
    maximum,
    minimum,
)
from treadle.ops import (
    add,
    checked_positions,
    divide,
    elementwise,
    equal,
    less,
    multiply,
    subtract,
    where,
)
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._ops._formulas import Converters, choice
from treadle.plugins.onnx._ops._taps import (
    Tap,
    channels_first,
    corners,
    length_like,
    neighbours,
    pixel,
)

_MOST_IMAGES = 256  # how many times as long as the image a box may be, if the host can see it


@attrs.frozen
class _Side:
    """The boxes along one axis of the image. Values broadcast over (box, bin, sample)."""

    extent: Index
    bins: int
    start: Value
    bin_size: Value

    def taps(self, count: Value, room: Index) -> tuple[list[Tap], Value]:
        """The pixels around `room` samples, of which a bin has `count`; and which are inside."""
        real = self.start.dtype
        bins = ops.along_axis(ops.cast(ops.arange(self.bins), real), 1, 3)
        middles = add(ops.cast(ops.arange(room), real), 0.5)
        within_bin = divide(multiply(middles, self.bin_size), count)
        x = add(add(self.start, multiply(bins, self.bin_size)), within_bin)
        inside = ops.bitwise_and(
            ops.less_equal(-1, x), ops.less_equal(x, length_like(self.extent, x))
        )
        near = neighbours(ops.clip(x, 0, length_like(self.extent - 1, x)), "linear")
        return [Tap(pixel(place, self.extent), weight) for place, weight, _ in near], inside


def _sides(node: OnnxNode) -> list[_Side]:
    transforms = ["half_pixel", "output_half_pixel"]  # the first is the default
    if node.opset < 16:
        transforms.reverse()
    centred = choice(node, "coordinate_transformation_mode", *transforms) == "half_pixel"
    boxes = multiply(ops.widen(node[1]), node.attribute("spatial_scale", 1))
    if centred:
        boxes = subtract(boxes, 0.5)
    sides = []
    for axis, name in enumerate(("output_height", "output_width")):
        if (bins := node.attribute(name, 1)) < 1:
            raise InputError(f"{name} must be positive, not {bins}")
        start, stop = (ops.along_axis(ops.take_one(boxes, 1, k - axis), 0, 3) for k in (1, 3))
        size = subtract(stop, start) if centred else elementwise(Op.MAX, subtract(stop, start), 1)
        sides.append(_Side(node[0].shape[2 + axis], bins, start, divide(size, bins)))
    return sides


def _on_grid(value: Value, axis: int) -> Value:
    """From one side's (box, bin, sample) to (box, row, column, down, across)."""
    return ops.expand_dims(value, [2 - axis, 4 - axis])


def _pool_fixed(image: Value, batch: Value, sides: Sequence[_Side], op: Op, count: int) -> Value:
    """Every bin has `count` samples along each side."""
    grid = []
    for axis, side in enumerate(sides):
        taps, inside = side.taps(ops.constant(count, side.start.dtype), count)
        inside = _on_grid(inside, axis)
        grid.append(
            [
                Tap(_on_grid(place, axis), weight and _on_grid(weight, axis), inside)
                for place, weight, _ in taps
            ]
        )
    terms = corners(image, ops.along_axis(batch, 0, 5), grid)
    samples = functools.reduce(functools.partial(elementwise, op), terms)
    if op is Op.ADD:
        return ops.mean(samples, [3, 4])
    return ops.reduce(ops.Fold(op), samples, [3, 4])


@attrs.frozen
class _Window:
    """Along one side, the run of pixels that each bin reads."""

    axis: int
    count: Value
    """Over (box, 1, 1): the samples in a bin. It is not positive for an empty or reversed box."""
    first: Value
    """Over (box, bin, 1): the pixel that the window starts at."""
    length: Index
    touches: list[tuple[Value, Value]]
    """For the pixel before a sample and the one after it, over (pixel, box, bin, sample): whether
    it is this pixel of the window, and its weight."""
    has_zero: Value
    """Over (box, bin): whether a sample lies outside the image, or there is none."""

    def weights(self, op: Op, neutral: float) -> Value:
        """The sum, the least or the greatest of the weights that samples give to each pixel."""
        before, after = (where(hit, weight, neutral) for hit, weight in self.touches)
        return self._spread(ops.reduce(ops.Fold(op), elementwise(op, before, after), [3]))

    def is_touched(self) -> Value:
        before, after = (hit for hit, _ in self.touches)
        return self._spread(ops.reduce(ops.Fold(Op.OR), ops.bitwise_or(before, after), [3]))

    def _spread(self, table: Value) -> Value:
        """From (pixel, box, bin) to (box, row, column, down, across, channel)."""
        return ops.expand_dims(_on_grid(ops.transpose(table, [1, 2, 0]), self.axis), [5])


def _checked_count(node: OnnxNode, side: _Side) -> tuple[Value, Index]:
    """The samples in each box's bins, and a bound on that number."""
    count = elementwise(Op.CEIL, side.bin_size)
    # Most detectors clip their boxes to the image, and the others overshoot it a little.
    room = maximum(ceil_div(5 * side.extent, 4 * side.bins), 4)
    most = ops.reduce(ops.Fold(Op.MAX), where(less(0, count), count, 0), range(3))
    factor = ops.clip(elementwise(Op.CEIL, divide(most, length_like(room, most))), 1, _MOST_IMAGES)
    try:
        room *= int(attrs.evolve(node, inputs=[factor]).constant(0))
        limit = f"over {_MOST_IMAGES} times as long as the image"
    except UnsupportedError:  # the boxes come from more data than the host may look at
        limit = "over a quarter longer than the image"
    message = (
        f"a box of RoiAlign is NaN or {limit}, which a sampling_ratio of 0 does not allow. Clip the"
        " boxes to the image, or give a positive sampling_ratio."
    )
    return ops.check(count, ops.less_equal(count, length_like(room, count)), message), room


def _window(node: OnnxNode, side: _Side, axis: int) -> _Window:
    count, room = _checked_count(node, side)
    taps, inside = side.taps(count, room)
    is_sample = less(ops.cast(ops.arange(room), count.dtype), count)
    # The samples lie at most one pixel apart, and each reaches the next pixel too.
    length, first = minimum(room + 2, side.extent), ops.slice_axis(taps[0].place, 2, 0, 1)
    places = add(first, ops.along_axis(ops.cast(ops.arange(length), first.dtype), 0, 4))
    counts = ops.bitwise_and(inside, is_sample)
    touches = [
        (ops.bitwise_and(equal(place, places), counts), weight)
        for place, weight, _ in taps
        if weight
    ]
    is_zero = ops.bitwise_or(
        ops.bitwise_and(elementwise(Op.NOT, inside), is_sample), ops.less_equal(count, 0)
    )
    has_zero = ops.reduce(ops.Fold(Op.OR), is_zero, [2])
    return _Window(axis, count, first, length, touches, has_zero)


def _pixels(image: Value, batch: Value, down: _Window, across: _Window) -> Value:
    """Over (box, row, column, down, across, channel): what lies in the window of each bin."""
    images, channels, height, width = image.shape
    total = images * height * width
    flat = ops.reshape(ops.transpose(image, [0, 2, 3, 1]), [total, channels])
    # A window may run on past an edge, where it is masked. This copy also puts the channels of a
    # pixel side by side, so that they load as vectors.
    spare = [down.length * width + across.length, channels]
    flat = ops.concatenate([flat, ops.broadcast_to(ops.constant(0, image.dtype), spare)], 0)
    windows = ops.view(
        flat,
        [total, down.length, across.length, channels],
        lambda at: (at[0] + at[1] * width + at[2], at[3]),
    )
    top, left = (ops.cast(window.first, DType.INT64) for window in (down, across))
    rows = add(multiply(ops.along_axis(batch, 0, 3), ops.size_value(height)), top)
    starts = add(multiply(rows, ops.size_value(width)), ops.transpose(left, [0, 2, 1]))
    return Gather(windows, starts, 0).output()


def _pool_adaptive(
    node: OnnxNode, image: Value, batch: Value, sides: Sequence[_Side], op: Op
) -> Value:
    """A sample's weight is a product of one for each side, so each side is worked out alone."""
    down, across = (_window(node, side, axis) for axis, side in enumerate(sides))
    pixels = _pixels(image, batch, down, across)

    def weighted(combine: Op, neutral: float) -> Value:
        partly = multiply(pixels, across.weights(combine, neutral))
        return multiply(partly, down.weights(combine, neutral))

    def pooled(terms: Value, neutral: float) -> Value:
        touched = where(down.is_touched(), where(across.is_touched(), terms, neutral), neutral)
        return ops.reduce(ops.Fold(op), touched, [3, 4])

    if op is Op.ADD:
        count = elementwise(Op.MAX, multiply(down.count, across.count), 1)
        return divide(pooled(weighted(Op.ADD, 0), 0), ops.expand_dims(count, [3]))
    # The standard takes the greatest weighted pixel. For a negative one, that has the least weight.
    greatest = pooled(elementwise(Op.MAX, weighted(Op.MAX, 0), weighted(Op.MIN, 1)), -math.inf)
    has_zero = ops.bitwise_or(
        ops.expand_dims(down.has_zero, [2, 3]), ops.expand_dims(across.has_zero, [1, 3])
    )
    return where(has_zero, elementwise(Op.MAX, greatest, 0), greatest)


def _roi_align(node: OnnxNode) -> Value:
    image, boxes = ops.widen(node[0]), node[1]
    problem = "it takes an image of rank 4, and four coordinates for each box"
    if (
        len(image.shape) != 4
        or len(boxes.shape) != 2
        or not expect_equal(boxes.shape[1], 4, problem)
    ):
        raise InputError(problem)
    op = Op.ADD if choice(node, "mode", "avg", "max") == "avg" else Op.MAX
    batch = checked_positions(node[2], image.shape[0], "a batch index of RoiAlign")
    if (count := node.attribute("sampling_ratio", 0)) > 0:
        pooled = _pool_fixed(image, batch, _sides(node), op, count)
    else:
        pooled = _pool_adaptive(node, image, batch, _sides(node), op)
    return channels_first(pooled, node[0].dtype)


CONVERTERS: Converters = {"RoiAlign": _roi_align}
