"""ONNX's Resize and Upsample: where their attributes put the samples along each axis.

Positions are exact fractions. A scale that float32 has rounded, such as 0.7, is the exception:
there the result's length and the nearest neighbour follow ONNX Runtime's float32 arithmetic.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

from treadle import InputError, ModelError, ops
from treadle.ir import (
    DType,
    Gather,
    Index,
    Op,
    Value,
    is_equal,
    is_less,
    specialise,
    split_multiple,
)
from treadle.ops import add, divide, elementwise, less, subtract, where
from treadle.plugins.onnx._node import OnnxNode, listed
from treadle.plugins.onnx._ops._formulas import Converters, choice, saturated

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
_ROUNDINGS = {
    **{"round_prefer_floor": "half_down", "round_prefer_ceil": "half_up"},
    **{"floor": "floor", "ceil": "ceil"},
}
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

    def samples(self, transform: str) -> ops.Samples:
        """Where the outputs lie in the source."""
        old, new, up, down = self.old, self.new, self.up, self.down
        if transform in (_CROP, "align_corners"):
            unit = math.lcm(*(end.denominator for end in self.region))
            start, stop = (int(end * unit) * (old - 1) for end in self.region)
            if is_less(1, new):
                return ops.Samples(new, start * (new - 1), stop - start, unit * (new - 1))
            return ops.Samples(new, start + stop if transform == _CROP else 0, 0, 2 * unit)
        if transform == "pytorch_half_pixel" and not is_less(1, new):
            return ops.Samples(new, 0, 0)
        shifts = {
            "asymmetric": 0,
            "tf_half_pixel_for_nn": down,
            "half_pixel_symmetric": down - up + old * up - new * down,
        }
        return ops.Samples(new, shifts.get(transform, down - up), 2 * down, 2 * up)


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
        "half_down": less(_TIE, past_middle),
        "half_up": ops.less_equal(-_TIE, past_middle),
        "floor": ops.constant(False),
        "ceil": less(0, rest),
    }[rounding]
    places = ops.cast(where(goes_up, add(below, 1), below), DType.INT64)
    return ops.clip(places, 0, ops.size_value(axis.old - 1))


def _nearest(source: Value, axes: Sequence[_Axis], transform: str, rounding: str) -> Value:
    exact = {}
    for axis in axes:
        if axis.rounded_scale and transform in _SHIFTS and is_less(1, axis.new):
            places = _float32_nearest(axis, axis.rounded_scale, transform, rounding)
            source = Gather(source, places, axis.number).output()
        else:
            exact[axis.number] = axis.samples(transform)
    return ops.resize_nearest(source, exact, rounding=rounding)


def _changed(axes: Sequence[_Axis]) -> list[_Axis]:
    for axis in axes:
        if is_equal(axis.old, 0) and not is_equal(axis.new, 0):
            raise InputError(f"axis {axis.number} is empty, and cannot grow")
    # As in ONNX Runtime, scales that change no length leave the image as it is.
    if all(a.region == _WHOLE and is_equal(a.old, a.new) for a in axes):
        return []
    return [a for a in axes if a.region != _WHOLE or a.rounded_scale or not is_equal(a.up, a.down)]


def _interpolated(
    source: Value, axes: Sequence[_Axis], transform: str, antialias: bool = False, **options: Any
) -> Value:
    """The options are those of `ops.resize`."""
    samples = {axis.number: axis.samples(transform) for axis in axes}
    for axis in axes:
        if antialias and is_less(0, axis.up) and is_less(axis.up, axis.down):
            stretch = Fraction(specialise(axis.down), specialise(axis.up))
            samples[axis.number] = attrs.evolve(samples[axis.number], stretch=stretch)
    real = ops.cast(source, source.dtype if source.dtype is DType.FLOAT64 else DType.FLOAT32)
    return saturated(ops.resize(real, samples, **options), source.dtype)


def _upsample(node: OnnxNode) -> Value:
    """Also Resize in opset 10."""
    source, scales = node[0], node.constant(1).tolist()
    if len(scales) != len(source.shape):
        raise InputError(f"{len(scales)} scales cannot resize an array of rank {len(source.shape)}")
    axes = _changed([_scaled_axis(source, k, s) for k, s in enumerate(scales)])
    if choice(node, "mode", "nearest", "linear") == "linear":
        return _interpolated(source, axes, "asymmetric")
    shrinking = [axis for axis in axes if is_less(axis.up, axis.down)]
    growing = [axis for axis in axes if axis not in shrinking]
    shrunk = _nearest(source, shrinking, "asymmetric", "ceil")
    return _nearest(shrunk, growing, "asymmetric", "floor")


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
    rounding = _ROUNDINGS[choice(node, "nearest_mode", *_ROUNDINGS)]
    outside = node.attribute("extrapolation_value", 0)
    cubic = node.attribute("cubic_coeff_a", -0.75)
    antialias, exclude = node.attribute("antialias", 0), node.attribute("exclude_outside", 0)
    if transform == _CROP:
        ends = [_fraction(end) for end in node.constant(1).tolist()]
        if len(ends) != 2 * len(axes):
            raise InputError(f"the region needs {2 * len(axes)} numbers, not {len(ends)}")
        axes = [attrs.evolve(a, region=(ends[k], ends[len(axes) + k])) for k, a in enumerate(axes)]
    axes = _changed(axes)
    if mode == "nearest":
        result = _nearest(result, axes, transform, rounding)
    elif axes:
        options = {"cubic": cubic if mode == "cubic" else None, "exclude_outside": exclude}
        result = _interpolated(result, axes, transform, antialias, **options)
    for axis in axes if transform == _CROP else ():
        samples = axis.samples(transform)
        places = ops.arange(axis.new, samples.start, samples.step)
        last = ops.size_value((axis.old - 1) * samples.denominator)
        inside = ops.bitwise_and(ops.less_equal(0, places), ops.less_equal(places, last))
        result = where(ops.along_axis(inside, axis.number, len(result.shape)), result, outside)
    return result


CONVERTERS: Converters = {"Resize": _resize, "Upsample": _upsample}
