"""Read an image between its pixels, as a weighted sum of those around each point."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from treadle import ops
from treadle.ir import DType, Index, Op, Value
from treadle.ops import add, elementwise, less, multiply, subtract, where


class Tap(NamedTuple):
    """A pixel's place along one axis, its weight, and whether it counts at all."""

    place: Value
    weight: Value | None
    inside: Value | None = None


def length_like(extent: Index, like: Value) -> Value:
    return ops.cast(ops.size_value(extent), like.dtype)


def pixel(place: Value, extent: Index) -> Value:
    """A whole float as an index. One that is outside, or NaN, becomes an edge."""
    above = where(less(0, place), place, 0)
    return ops.cast(elementwise(Op.MIN, above, length_like(extent - 1, place)), DType.INT32)


def neighbours(x: Value, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [Tap(elementwise(Op.RINT, x), None)]
    left = elementwise(Op.FLOOR, x)
    rest = subtract(x, left)
    if mode == "linear":
        return [Tap(left, subtract(1, rest)), Tap(add(left, 1), rest)]
    gaps = {k: elementwise(Op.ABS, subtract(rest, k)) for k in range(-1, 3)}
    return [Tap(add(left, k), ops.cubic_weight(gap)) for k, gap in gaps.items()]


def corners(image: Value, batch: Value, taps: Sequence[Sequence[Tap]]) -> list[Value]:
    """The weighted pixel of each corner, with the channels last."""
    pixels, terms = ops.transpose(image, [0, *range(2, len(image.shape)), 1]), []
    for corner in itertools.product(*taps):
        term = ops.take_points(pixels, [batch, *(tap.place for tap in corner)])
        if weights := [tap.weight for tap in corner if tap.weight]:
            term = multiply(term, ops.expand_dims(functools.reduce(multiply, weights), [-1]))
        if tests := [tap.inside for tap in corner if tap.inside]:
            term = where(ops.expand_dims(functools.reduce(ops.bitwise_and, tests), [-1]), term, 0)
        terms.append(term)
    return terms


def channels_first(samples: Value, dtype: DType) -> Value:
    last = len(samples.shape) - 1
    return ops.cast(ops.transpose(samples, [0, last, *range(1, last)]), dtype)
