"""ATen's `grid_sample` of images and volumes, and its gradients.

Along each axis a point reads a few pixels, its taps. A corner is one tap from every axis. The
pixels are copied with their channels last, so that a corner is one row. A corner outside the image
reads a row of zeros, so a NaN reaches only the points around it.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import attrs

from treadle import UnsupportedError, ops
from treadle.ir import DType, Gather, Index, Op, Value, is_less, product
from treadle.ops import add, elementwise, less, less_equal, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Table, filled, total, typed
from treadle.plugins.torch._steps import Call

converts = Table()

# ATen's numbers for the modes of interpolation, and for those of padding.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_LANES = 4  # a row that fills no vector would need masked stores, which are slow
_KEYS = -0.75  # the parameter of the cubic kernel


@attrs.frozen(eq=False)
class _Tap:
    position: Value
    weight: Value
    slope: Value
    """The derivative of the weight by the grid's coordinate."""


@attrs.frozen(eq=False)
class _Axis:
    """One axis of the image. Pixel k is centred on position k."""

    extent: Value
    padding: int
    align_corners: bool
    of_volume: bool
    """ATen's kernels for images and for volumes differ on a position that is not finite."""

    @property
    def _width(self) -> Value:
        """What the coordinates from -1 to 1 span."""
        return subtract(self.extent, 1) if self.align_corners else self.extent

    def _padded(self, positions: Value) -> tuple[Value, Value]:
        """Moved into the image unless zeros surround it, and the slope of that move."""
        slope = typed(1, positions.dtype)
        if self.padding == _ZEROS:
            is_finite = less(elementwise(Op.ABS, positions), math.inf)
            return where(is_finite, positions, -2) if self.of_volume else positions, slope
        if self.padding == _REFLECTION:
            edge, period = 0 if self.align_corners else -0.5, multiply(self._width, 2)
            distance = elementwise(Op.ABS, subtract(positions, edge))
            rest = subtract(
                distance, multiply(elementwise(Op.FLOOR, ops.divide(distance, period)), period)
            )
            back = subtract(period, rest)
            is_flipped = elementwise(Op.XOR, less(back, rest), less(positions, edge))
            positions, slope = (
                add(elementwise(Op.MIN, rest, back), edge),
                where(is_flipped, -1, slope),
            )
        last, is_past_start = subtract(self.extent, 1), less(0, positions)
        slope = where(ops.bitwise_and(is_past_start, less(positions, last)), slope, 0)
        if self.of_volume:  # in an image, a NaN moves to the start
            return where(less(positions, last), elementwise(Op.MAX, positions, 0), last), slope
        return elementwise(Op.MIN, where(is_past_start, positions, 0), last), slope

    def taps(self, coordinates: Value, mode: int) -> list[_Tap]:
        scale = multiply(self._width, 0.5)
        positions = multiply(add(coordinates, 1), scale)
        if not self.align_corners:
            positions = subtract(positions, 0.5)
        if mode == _CUBIC:
            left = elementwise(Op.FLOOR, positions)
            share = subtract(positions, left)
            return [
                _Tap(self._padded(add(left, k))[0], weight, multiply(slope, scale))
                for k in range(-1, 3)
                for weight, slope in [_cubic(share, k)]
            ]
        positions, slope = self._padded(positions)
        if mode == _NEAREST:
            return [_Tap(elementwise(Op.RINT, positions), typed(1, scale.dtype), slope)]
        left, slope = elementwise(Op.FLOOR, positions), multiply(slope, scale)
        share = subtract(positions, left)
        return [
            _Tap(left, subtract(1, share), elementwise(Op.NEG, slope)),
            _Tap(add(left, 1), share, slope),
        ]


def _cubic(share: Value, tap: int) -> tuple[Value, Value]:
    """The weight of the pixel at `tap` for a point at `share`, and its derivative by `share`."""
    x, sign = (subtract(share, tap), 1) if tap <= 0 else (subtract(tap, share), -1)
    is_near = tap in (0, 1)
    a, b, c, d = (_KEYS + 2, -_KEYS - 3, 0, 1) if is_near else (_KEYS * k for k in (1, -5, 8, -4))
    weight = add(multiply(add(multiply(add(multiply(x, a), b), x), c), x), d)
    return weight, add(multiply(add(multiply(x, 3 * a * sign), 2 * b * sign), x), c * sign)


@attrs.frozen(eq=False)
class _Corner:
    """For all points of the batch, in vectors."""

    taps: Sequence[_Tap]
    row: Value
    """The number of its pixel in the batch, or if it is outside that of the row after the last."""

    def weight(self, derived: int | None = None) -> Value:
        """As a column, to scale rows of channels. Or else its derivative along one axis."""
        factors = (tap.slope if k == derived else tap.weight for k, tap in enumerate(self.taps))
        return ops.expand_dims(functools.reduce(multiply, factors), [-1])


def _blend(pixels: Value, corners: Sequence[_Corner], derived: int | None = None) -> Value:
    terms = (multiply(Gather(pixels, c.row, 0).output(), c.weight(derived)) for c in corners)
    return functools.reduce(add, terms)


def _corners(image: Value, grid: Value, mode: int, *options: int) -> list[_Corner]:
    (batch, _, *space), (padding, align_corners) = image.shape, options
    if mode == _CUBIC and len(space) != 2:
        raise UnsupportedError("only images have a bicubic mode")
    rows, count = batch * product(space), product(grid.shape[:-1])
    numbers = DType.INT32 if is_less(rows, 2**31 - 1) else DType.INT64
    points = ops.reshape(ops.widen(grid), [count, len(space)])
    images = ops.expand_dims(ops.cast(ops.arange(batch), numbers), range(1, len(space) + 1))
    images = ops.reshape(ops.broadcast_to(images, grid.shape[:-1]), [count])
    axes = [
        _Axis(typed(extent, points.dtype), padding, bool(align_corners), len(space) == 3)
        for extent in space
    ]
    # The grid lists its coordinates from the last axis back.
    taps = [axis.taps(ops.take_one(points, 1, -1 - k), mode) for k, axis in enumerate(axes)]
    corners = []
    for own in itertools.product(*taps):
        row, tests = images, []
        for axis, extent, tap in zip(axes, space, own, strict=True):
            tests += [less_equal(0, tap.position), less(tap.position, axis.extent)]
            row = add(multiply(row, typed(extent, numbers)), ops.cast(tap.position, numbers))
        inside = functools.reduce(ops.bitwise_and, tests)
        corners.append(_Corner(own, where(inside, row, typed(rows, numbers))))
    return corners


def _stored(x: Value, shape: Sequence[Index]) -> Value:
    """An array of its own, with zeros at its ends. A view would be read where its source lies."""
    return ops.update(filled(shape, 0, x.dtype), x, lambda at: at)


def _as_rows(x: Value) -> Value:
    """A row of channels for each pixel, padded to fill vectors, and then a row of zeros."""
    batch, channels, *space = x.shape
    count, planes = batch * product(space), ops.reshape(x, [batch, channels, product(space)])
    width = channels + -channels % _LANES if is_less(2, channels) else channels
    rows = ops.pad(ops.swap_axes(ops.widen(planes)), [(0, 0), (0, 0), (0, width - channels)])
    return _stored(ops.reshape(rows, [count, width]), [count + 1, width])


def _from_rows(rows: Value, shape: Sequence[Index]) -> Value:
    batch, channels, *space = shape
    plane = product(space)
    planes = ops.view(rows, [batch, channels, plane], lambda at: [at[0] * plane + at[2], at[1]])
    return ops.reshape(planes, shape)


@converts("grid_sampler_2d grid_sampler_3d")
def _sample(call: Call, image: Value, grid: Value, *options: int) -> Value:
    shape = (*image.shape[:2], *grid.shape[1:-1])
    if product(shape) == 0:
        return filled(shape, 0, image.dtype)
    sums = _blend(_as_rows(image), _corners(image, grid, *options))
    return _from_rows(_stored(sums, [sums.shape[0] + 1, sums.shape[1]]), shape)


@converts("grid_sampler_2d_backward grid_sampler_3d_backward")
def _gradients(
    call: Call, gradient: Value, image: Value, grid: Value, *options: int
) -> list[Value]:
    if gradient.type.size == 0:
        return [filled(x.shape, 0, x.dtype) for x in (image, grid)]
    corners, pixels = _corners(image, grid, *options[:3]), _as_rows(image)
    shares = ops.pad(_as_rows(gradient), [(0, -1), (0, 0)])
    sums = filled(pixels.shape, 0, pixels.dtype)
    for corner in corners:
        sums = ops.put_points(sums, [corner.row], multiply(shares, corner.weight()), Op.ADD)
    if options[0] == _NEAREST:
        return [_from_rows(sums, image.shape), filled(grid.shape, 0, grid.dtype)]
    axes = reversed(range(len(image.shape) - 2))
    slopes = [total(multiply(_blend(pixels, corners, axis), shares), [1]) for axis in axes]
    return [_from_rows(sums, image.shape), ops.reshape(ops.stack(slopes, 1), grid.shape)]
