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
    expect_at_most,
    holds,
    is_equal,
    is_less,
    is_run_time,
    is_surely_equal,
    maximum,
    minimum,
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
_FINE_UNIT = 2**30  # the denominator of any other fraction
_WHOLE = (Fraction(0), Fraction(1))


def _fraction(number: float) -> Fraction:
    """The simple fraction that a float32 stands for: 0.7 is 7/10, and not a little less."""
    if not math.isfinite(number):
        raise InputError(f"a scale or a region cannot hold {number}")
    simple = Fraction(number).limit_denominator(_MOST_DENOMINATOR)
    return (
        simple if np.float32(simple) == number else Fraction(round(number * _FINE_UNIT), _FINE_UNIT)
    )


@attrs.frozen
class _Axis:
    """An axis that goes from `old` to `new` elements, at a scale of `up / down`."""

    number: int
    old: Index
    new: Index
    up: Index
    down: Index
    region: tuple[Fraction, Fraction] = _WHOLE
    rounded_scale: float | Value | None = None
    """The float32 that the model gives, if that is only close to `up / down`."""

    def samples(self, transform: str) -> ops.Samples:
        """Where the outputs lie in the source."""
        old, new, up, down = self.old, self.new, self.up, self.down
        if transform in (_CROP, "align_corners"):
            unit = math.lcm(*(end.denominator for end in self.region))
            start, stop = (int(end * unit) * (old - 1) for end in self.region)
            if holds(new - 2):
                return ops.Samples(new, start * (new - 1), stop - start, unit * (new - 1))
            # A single output lies in the middle of a region, and else at the first corner.
            gaps, middle = maximum(new - 1, 1), (stop - start) * (1 - _has_several(new))
            first = 2 * start * gaps + (middle if transform == _CROP else 0)
            return ops.Samples(new, first, 2 * (stop - start), 2 * unit * gaps)
        if transform == "pytorch_half_pixel":
            return ops.Samples(new, (down - up) * _has_several(new), 2 * down, 2 * up)
        shifts = {
            "asymmetric": 0,
            "tf_half_pixel_for_nn": down,
            "half_pixel_symmetric": down - up + old * up - new * down,
        }
        return ops.Samples(new, shifts.get(transform, down - up), 2 * down, 2 * up)


def _has_several(extent: Index) -> Index:
    """1 if the extent is more than 1, and else 0."""
    if holds(extent - 2):
        return 1
    return minimum(maximum(extent - 1, 0), 1) if is_run_time(extent) else 0


def _scaled_axes(
    node: OnnxNode, scales: Sequence[float | Value], numbers: Sequence[int]
) -> list[_Axis]:
    axes = [_scaled_axis(node, *pair) for pair in zip(numbers, scales, strict=True)]
    if not any(isinstance(scale, Value) for scale in scales):
        return axes
    # What `_changed` says of scales that change no length, the program must decide.
    kept = (ops.equal(ops.size_value(a.new), ops.size_value(a.old)) for a in axes)
    is_same = functools.reduce(ops.bitwise_and, kept)
    return [
        _with_computed_scale(node, axis, where(is_same, 1, scale))
        if isinstance(scale, Value)
        else axis
        for axis, scale in zip(axes, scales, strict=True)
    ]


def _with_computed_scale(node: OnnxNode, axis: _Axis, scale: Value) -> _Axis:
    units = elementwise(Op.RINT, ops.multiply(ops.cast(scale, DType.FLOAT64), _FINE_UNIT))
    up = maximum(node.size(ops.cast(units, DType.INT64)), 1)
    return attrs.evolve(axis, up=up, down=_FINE_UNIT, rounded_scale=scale)


def _scaled_axis(node: OnnxNode, number: int, scale: float | Value) -> _Axis:
    old = node[0].shape[number]
    if isinstance(scale, Value):
        scale = ops.check(scale, less(0, scale), "a scale of a Resize must be positive")
        new = _computed_length(node, old, scale)
        return _Axis(number, old, new, new, old)
    up, down = _fraction(scale).as_integer_ratio()
    if up <= 0:
        raise InputError("a scale must be positive")
    if Fraction(scale).limit_denominator(_MOST_DENOMINATOR) == scale:
        return _Axis(number, old, old * up // down, up, down)
    new = _float32_length(node, old, scale, Fraction(up, down))
    return _Axis(number, old, new, up, down, rounded_scale=scale)


def _float32_length(node: OnnxNode, old: Index, scale: float, simple: Fraction) -> Index:
    """`floor(old * scale)`, where the product is rounded to float32 first.

    A product rounds up to a whole number that lies within half an ulp, which is between 2**-25 and
    2**-24 of the product. Where both ends give the simple fraction's length, that is the formula.
    """
    if isinstance(old, int):
        with np.errstate(over="ignore"):
            length = np.float32(old) * np.float32(scale)
        if np.isinf(length):
            raise InputError(f"a scale of {scale} is too large")
        return int(length)
    ends = [Fraction(scale) * (1 + Fraction(1, 2**bits)) for bits in (25, 24)]
    expected = old * simple.numerator // simple.denominator
    if old % simple.denominator == 0 and simple <= ends[0]:
        return expected  # a whole number, which the product cannot round below
    if not is_run_time(old) and all(
        is_equal(old * end.numerator // end.denominator, expected) for end in ends
    ):
        return expected
    return _computed_length(node, old, scale)


def _computed_length(node: OnnxNode, old: Index, scale: float | Value) -> Index:
    length = ops.multiply(ops.cast(ops.size_value(old), DType.FLOAT32), scale)
    return node.size(ops.cast(length, DType.INT64))


def _fitted_axis(source: Value, number: int, scale: Fraction) -> _Axis:
    """An axis that keeps the aspect ratio, whose length is rounded to the nearest."""
    old, (up, down) = source.shape[number], scale.as_integer_ratio()
    if up <= 0:
        raise InputError("a size must be positive to keep the aspect ratio")
    return _Axis(number, old, (2 * old * up + down) // (2 * down), up, down)


def _sized_axis(source: Value, number: int, new: Index) -> _Axis:
    old = source.shape[number]
    factor, rest = split_multiple(new, old) if old != 0 else (1, 0)
    return _Axis(number, old, new, *((factor, 1) if rest == 0 else (new, old)))


def _float32_nearest(axis: _Axis, scale: float | Value, transform: str, rounding: str) -> Value:
    """The source position of each output. The rounding of the scale decides those on a border."""
    before, after = _SHIFTS[transform]
    outputs = ops.cast(ops.arange(axis.new), DType.FLOAT32)
    x = subtract(divide(add(outputs, before), scale), after)
    if transform == "pytorch_half_pixel":
        x = where(less(1, ops.size_value(axis.new)), x, 0)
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
        if axis.rounded_scale and transform in _SHIFTS:
            places = _float32_nearest(axis, axis.rounded_scale, transform, rounding)
            source = Gather(source, places, axis.number).output()
        else:
            exact[axis.number] = axis.samples(transform)
    return ops.resize_nearest(source, exact, rounding=rounding)


def _changed(axes: Sequence[_Axis]) -> list[_Axis]:
    for axis in axes:
        problem = f"axis {axis.number} is empty, and cannot grow"
        if not expect_at_most(minimum(axis.new, 1), axis.old, problem):
            raise InputError(problem)
    # As in ONNX Runtime, scales that change no length leave the image as it is.
    if all(a.region == _WHOLE and is_surely_equal(a.old, a.new) for a in axes):
        return []
    return [
        a
        for a in axes
        if a.region != _WHOLE or a.rounded_scale or not is_surely_equal(a.up, a.down)
    ]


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
    source, scales = node[0], node.attribute("scales") if node.opset < 9 else node.numbers(1)
    if (count := len(scales)) != len(source.shape):
        raise InputError(f"{count} scales cannot resize an array of rank {len(source.shape)}")
    axes = _changed(_scaled_axes(node, scales, range(count)))
    if choice(node, "mode", "nearest", "linear") == "linear":
        return _interpolated(source, axes, "asymmetric")
    for axis in axes:  # a growing axis rounds down, and a shrinking one up
        if isinstance(scale := axis.rounded_scale, Value):
            up, down = (_float32_nearest(axis, scale, "asymmetric", r) for r in ("ceil", "floor"))
            source = Gather(source, where(less(scale, 1), up, down), axis.number).output()
        else:
            rounding = "ceil" if is_less(axis.up, axis.down) else "floor"
            source = _nearest(source, [axis], "asymmetric", rounding)
    return source


def _resized_axes(node: OnnxNode, antialias: bool) -> list[_Axis]:
    """An antialiasing filter's width is part of the program, so it needs a known scale."""
    source, rank = node[0], len(node[0].shape)
    numbers = ops.normalise_axes(listed(node, "axes", range(rank)), rank)
    policy = choice(node, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    given = [k for k in (2, 3) if node.optional(k) and specialise(node[k].type.size)]
    if len(given) != 1 or [*map(specialise, node[given[0]].shape)] != [len(numbers)]:
        raise ModelError(f"it needs either {len(numbers)} scales or {len(numbers)} sizes")
    if given == [2]:
        scales = node.constant(2).tolist() if antialias else node.numbers(2)
        return _scaled_axes(node, scales, numbers)
    sizes = node.constant(3).tolist() if antialias or policy != "stretch" else node.sizes(3)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise InputError("a size is negative")
    axes = list(map(functools.partial(_sized_axis, source), numbers, sizes))
    if policy == "stretch":
        return axes
    ratios = (Fraction(specialise(axis.up), specialise(axis.down)) for axis in axes)
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [_fitted_axis(source, number, scale) for number in numbers]


def _resize(node: OnnxNode) -> Value:
    if node.opset < 11:
        return _upsample(node)
    antialias, exclude = node.attribute("antialias", 0), node.attribute("exclude_outside", 0)
    result, axes = node[0], _resized_axes(node, antialias)
    transform = choice(node, "coordinate_transformation_mode", *_TRANSFORMS)
    mode = choice(node, "mode", "nearest", "linear", "cubic")
    rounding = _ROUNDINGS[choice(node, "nearest_mode", *_ROUNDINGS)]
    outside = node.attribute("extrapolation_value", 0)
    cubic = node.attribute("cubic_coeff_a", -0.75)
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
