"""ONNX's Resize and Upsample, one axis at a time.

Source coordinates are exact fractions of indices, so sizes may stay symbolic and the nearest
neighbour is a view. A scale that float32 has rounded, such as 0.7, is the exception: there the
result's length and the nearest neighbour follow ONNX Runtime's float32 arithmetic.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import attrs
import numpy as np

from treadle import InputError, ModelError, ops
from treadle.ir import (
    DType,
    Gather,
    Index,
    Iota,
    Op,
    Value,
    axes_of,
    is_equal,
    is_less,
    maximum,
    minimum,
    specialise,
    split_multiple,
)
from treadle.ops import elementwise
from treadle.plugins.onnx._node import OnnxNode, listed
from treadle.plugins.onnx._ops._formulas import (
    Converters,
    add,
    along,
    at_most,
    both,
    choice,
    clamp,
    divide,
    equal,
    less,
    multiply,
    saturated,
    subtract,
    where,
)

_CROP = "tf_crop_and_resize"
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", _CROP),
)
# For these transforms, output `y` lies at `(y + before) / scale - after` in the source.
_SHIFTS = {
    "asymmetric": (0.0, 0.0),
    "half_pixel": (0.5, 0.5),
    "pytorch_half_pixel": (0.5, 0.5),
    "tf_half_pixel_for_nn": (0.5, 0.0),
}
_TIE = 1e-6  # ONNX Runtime takes a coordinate this close to the middle of two pixels for a tie
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_UNROLLED_TAPS = 4
_MOST_DENOMINATOR = 1000  # of a fraction that counts as simple
_WHOLE = (Fraction(0), Fraction(1))


def _fraction(number: float) -> Fraction:
    """The simple fraction that a float32 stands for: 0.7 is 7/10, and not a little less."""
    if not math.isfinite(number):
        raise InputError(f"a scale or a region cannot hold {number}")
    simple = Fraction(number).limit_denominator(_MOST_DENOMINATOR)
    return simple if np.float32(simple) == number else Fraction(round(number * 2**30), 2**30)


@attrs.frozen
class _Axis:
    """An axis that goes from `old` to `new` elements, at a scale of `up / down`."""

    number: int
    old: Index
    new: Index
    up: Index
    down: Index
    region: tuple[Fraction, Fraction] = _WHOLE
    rounded_scale: float | None = None
    """The float32 that the model gives, if that is only close to `up / down`."""

    def line(self, transform: str) -> tuple[Index, Index, Index]:
        """(a, b, d), where output `y` lies at `(a * y + b) / d` in the source."""
        old, new, up, down = self.old, self.new, self.up, self.down
        if transform in (_CROP, "align_corners"):
            unit = math.lcm(*(end.denominator for end in self.region))
            start, stop = (int(end * unit) * (old - 1) for end in self.region)
            if is_less(1, new):
                return stop - start, start * (new - 1), unit * (new - 1)
            return (0, start + stop, 2 * unit) if transform == _CROP else (0, 0, 1)
        if transform == "pytorch_half_pixel" and not is_less(1, new):
            return 0, 0, 1
        shifts = {
            "asymmetric": 0,
            "tf_half_pixel_for_nn": down,
            "half_pixel_symmetric": down - up + old * up - new * down,
        }
        return 2 * down, shifts.get(transform, down - up), 2 * up


def _scaled_axis(source: Value, number: int, scale: float) -> _Axis:
    old, (up, down) = source.shape[number], _fraction(scale).as_integer_ratio()
    if up <= 0:
        raise InputError("a scale must be positive")
    if Fraction(scale).limit_denominator(_MOST_DENOMINATOR) == scale:
        return _Axis(number, old, old * up // down, up, down)
    new = _float32_length(old, scale, old * up // down)
    return _Axis(number, old, new, up, down, rounded_scale=scale)


def _float32_length(old: Index, scale: float, expected: Index) -> Index:
    """`floor(old * scale)`, where the product is rounded to float32 first.

    A product rounds up to a whole number that lies within half an ulp, which is between 2**-25 and
    2**-24 of the product. Where both ends give the expected length, that can stay symbolic.
    """
    if not isinstance(old, int):
        ends = (Fraction(scale) * (1 + Fraction(1, 2**bits)) for bits in (24, 25))
        if all(is_equal(old * end.numerator // end.denominator, expected) for end in ends):
            return expected
    with np.errstate(over="ignore"):
        length = np.float32(specialise(old)) * np.float32(scale)
    if np.isinf(length):
        raise InputError(f"a scale of {scale} is too large")
    return int(length)


def _fitted_axis(source: Value, number: int, scale: Fraction) -> _Axis:
    """An axis that keeps the aspect ratio, whose length is rounded to the nearest."""
    old, (up, down) = source.shape[number], scale.as_integer_ratio()
    if up <= 0:
        raise InputError("a size must be positive to keep the aspect ratio")
    return _Axis(number, old, (2 * old * up + down) // (2 * down), up, down)


def _sized_axis(source: Value, number: int, new: Index) -> _Axis:
    old = source.shape[number]
    if is_less(new, 0):
        raise InputError("a size is negative")
    factor, rest = split_multiple(new, old) if old != 0 else (1, 0)
    return _Axis(number, old, new, *((factor, 1) if rest == 0 else (new, old)))


def _float32_nearest(axis: _Axis, scale: float, transform: str, rounding: str) -> Value:
    """The source position of each output. The rounding of the scale decides those on a border."""
    before, after = _SHIFTS[transform]
    outputs = ops.cast(ops.arange(axis.new), DType.FLOAT32)
    x = subtract(divide(add(outputs, before), scale), after)
    below = elementwise(Op.FLOOR, x)
    rest = subtract(x, below)
    past_middle = subtract(rest, 0.5)
    goes_up = {
        "round_prefer_floor": less(_TIE, past_middle),
        "round_prefer_ceil": at_most(-_TIE, past_middle),
        "floor": ops.constant(False),
        "ceil": less(0, rest),
    }[rounding]
    places = ops.cast(where(goes_up, add(below, 1), below), DType.INT64)
    return clamp(places, 0, ops.size_value(axis.old - 1))


def _nearest(
    source: Value, axes: Sequence[_Axis], transform: str, rounding: Callable[[_Axis], str]
) -> Value:
    resized = {}
    for axis in axes:
        if axis.rounded_scale and transform in _SHIFTS and is_less(1, axis.new):
            places = _float32_nearest(axis, axis.rounded_scale, transform, rounding(axis))
            source = Gather(source, places, axis.number).output()
        else:
            resized[axis.number] = axis

    def nearest(number: int, y: Index) -> Index:
        if (axis := resized.get(number)) is None:
            return y
        a, b, d = axis.line(transform)
        nudge = dict(zip(_ROUNDINGS, (d - 1, d, 0, 2 * d - 1), strict=True))[rounding(axis)]
        return minimum(maximum((2 * (a * y + b) + nudge) // (2 * d), 0), axis.old - 1)

    shape = [resized[k].new if k in resized else old for k, old in enumerate(source.shape)]
    return ops.view(source, shape, lambda out: [nearest(*pair) for pair in enumerate(out)])


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' convolution kernel, for distances that are not negative."""
    x = elementwise(Op.MIN, distance, 2)
    near = add(multiply(subtract(multiply(x, a + 2), a + 3), multiply(x, x)), 1)
    far = multiply(multiply(subtract(x, 1), a), ops.integer_power(subtract(x, 2), 2))
    return where(at_most(x, 1), near, far)


def linear_weight(distance: Value) -> Value:
    return elementwise(Op.MAX, subtract(1, distance), 0)


@attrs.frozen
class _Filter:
    weight: Callable[[Value], Value]
    radius: int
    antialias: bool
    exclude_outside: bool

    def apply(self, source: Value, axis: _Axis, transform: str) -> Value:
        (a, b, d), rank, dtype = axis.line(transform), len(source.shape), source.dtype
        stretch = Fraction(1)
        if self.antialias and is_less(0, axis.up) and is_less(axis.up, axis.down):
            stretch = Fraction(specialise(axis.down), specialise(axis.up))
        reach = math.ceil(self.radius * stretch)
        tap, y = grid = axes_of([2 * reach, axis.new])
        places = Iota(grid, (a * y + b) // d + tap + 1 - reach).output()
        gaps = Iota(grid, (tap + 1 - reach) * d - (a * y + b) % d).output()
        unit = multiply(ops.cast(ops.size_value(d), dtype), float(stretch))
        weights = self.weight(divide(ops.cast(elementwise(Op.ABS, gaps), dtype), unit))
        inside = clamp(places, 0, ops.size_value(axis.old - 1))
        if self.exclude_outside:
            weights = where(equal(places, inside), weights, 0)
        if self.exclude_outside or stretch != 1:
            weights = divide(weights, ops.reduce(ops.Fold(Op.ADD), weights, [0]))
        weights = ops.expand_dims(weights, range(2, rank + 1 - axis.number))

        def weighted(indices: Value, weights: Value) -> Value:
            terms = multiply(Gather(source, indices, axis.number).output(), weights)
            # Some taps of a stretched filter lie beyond its reach, and must not bring in a NaN.
            return terms if stretch == 1 else where(equal(weights, 0), 0, terms)

        if 2 * reach > _UNROLLED_TAPS:
            return ops.reduce(ops.Fold(Op.ADD), weighted(inside, weights), [axis.number])
        taps = ((ops.take_one(v, 0, k) for v in (inside, weights)) for k in range(2 * reach))
        return functools.reduce(add, (weighted(*pair) for pair in taps))


def _changed(axes: Sequence[_Axis]) -> list[_Axis]:
    for axis in axes:
        if is_equal(axis.old, 0) and not is_equal(axis.new, 0):
            raise InputError(f"axis {axis.number} is empty, and cannot grow")
    # As in ONNX Runtime, scales that change no length leave the image as it is.
    if all(a.region == _WHOLE and is_equal(a.old, a.new) for a in axes):
        return []
    return [a for a in axes if a.region != _WHOLE or a.rounded_scale or not is_equal(a.up, a.down)]


def _interpolated(source: Value, axes: Sequence[_Axis], transform: str, filter_: _Filter) -> Value:
    result = ops.cast(source, source.dtype if source.dtype is DType.FLOAT64 else DType.FLOAT32)
    for axis in reversed(axes):
        result = filter_.apply(result, axis, transform)
    return saturated(result, source.dtype)


def _upsample(node: OnnxNode) -> Value:
    """Also Resize in opset 10."""
    source, scales = node[0], node.constant(1).tolist()
    if len(scales) != len(source.shape):
        raise InputError(f"{len(scales)} scales cannot resize an array of rank {len(source.shape)}")
    axes = _changed([_scaled_axis(source, k, s) for k, s in enumerate(scales)])
    if choice(node, "mode", "nearest", "linear") == "linear":
        return _interpolated(source, axes, "asymmetric", _Filter(linear_weight, 1, False, False))
    return _nearest(
        source, axes, "asymmetric", lambda a: "ceil" if is_less(a.up, a.down) else "floor"
    )


def _resized_axes(node: OnnxNode) -> list[_Axis]:
    source, rank = node[0], len(node[0].shape)
    numbers = ops.normalise_axes(listed(node, "axes", range(rank)), rank)
    policy = choice(node, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    given = [k for k in (2, 3) if node.optional(k) and specialise(node[k].type.size)]
    if len(given) != 1 or [*map(specialise, node[given[0]].shape)] != [len(numbers)]:
        raise ModelError(f"it needs either {len(numbers)} scales or {len(numbers)} sizes")
    if given == [2]:
        scales = node.constant(2).tolist()
        return list(map(functools.partial(_scaled_axis, source), numbers, scales))
    axes = list(map(functools.partial(_sized_axis, source), numbers, node.extents(3)))
    if policy == "stretch":
        return axes
    ratios = (Fraction(specialise(axis.up), specialise(axis.down)) for axis in axes)
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [_fitted_axis(source, number, scale) for number in numbers]


def _resize(node: OnnxNode) -> Value:
    if node.opset < 11:
        return _upsample(node)
    result, axes = node[0], _resized_axes(node)
    transform = choice(node, "coordinate_transformation_mode", *_TRANSFORMS)
    mode = choice(node, "mode", "nearest", "linear", "cubic")
    rounding = choice(node, "nearest_mode", *_ROUNDINGS)
    outside = node.attribute("extrapolation_value", 0)
    cubic = functools.partial(cubic_weight, a=node.attribute("cubic_coeff_a", -0.75))
    flags = node.attribute("antialias", 0), node.attribute("exclude_outside", 0)
    if transform == _CROP:
        ends = [_fraction(end) for end in node.constant(1).tolist()]
        if len(ends) != 2 * len(axes):
            raise InputError(f"the region needs {2 * len(axes)} numbers, not {len(ends)}")
        axes = [attrs.evolve(a, region=(ends[k], ends[len(axes) + k])) for k, a in enumerate(axes)]
    axes = _changed(axes)
    if mode == "nearest":
        result = _nearest(result, axes, transform, lambda _: rounding)
    elif axes:
        filter_ = (
            _Filter(cubic, 2, *flags) if mode == "cubic" else _Filter(linear_weight, 1, *flags)
        )
        result = _interpolated(result, axes, transform, filter_)
    for axis in axes if transform == _CROP else ():
        a, b, d = axis.line(transform)
        places = along(ops.arange(axis.new, b, a), axis.number, len(result.shape))
        inside = both(at_most(0, places), at_most(places, ops.size_value((axis.old - 1) * d)))
        result = where(inside, result, outside)
    return result


CONVERTERS: Converters = {"Resize": _resize, "Upsample": _upsample}
