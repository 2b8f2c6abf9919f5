"""Resize some axes of an array, by the nearest element or by interpolation.

Positions in the source are exact fractions of indices, so lengths may stay symbolic.
"""

import functools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction

import attrs

from treadle._errors import InputError, near_match
from treadle.ir import (
    Gather,
    Index,
    Iota,
    Op,
    Value,
    axes_of,
    is_run_time,
    maximum,
    minimum,
    require,
)
from treadle.ops._arithmetic import add, clip, divide, equal, less_equal, multiply, subtract, where
from treadle.ops._elementwise import cast, elementwise, integer_power, size_value, widen
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import expand_dims, normalise_axes, take_one, view

_UNROLLED_TAPS = 4
# For a denominator `d`, what is added to a position before it is rounded down, in units of 1 / 2d.
_ROUNDINGS: dict[str, Callable[[Index], Index]] = {
    "half_up": lambda d: d,
    "half_down": lambda d: d - 1,
    "floor": lambda d: 0,
    "ceil": lambda d: 2 * d - 1,
}


@attrs.frozen
class Samples:
    """Evenly spaced positions on an axis: number `k` is `(start + k * step) / denominator`.

    To go from `m` to `n` elements with the edges aligned, use `Samples(n, m - n, 2 * m, 2 * n)`.
    """

    count: Index
    start: Index
    step: Index
    denominator: Index = 1
    stretch: Fraction | int = 1
    """How much `resize` widens its filter, so that an axis shrunk by this factor does not alias."""

    def __attrs_post_init__(self) -> None:
        if self.stretch < 1 or (isinstance(self.denominator, int) and self.denominator < 1):
            raise InputError("the denominator and the stretch of samples must be at least 1")


def _by_axis(source: Value, samples: Mapping[int, Samples]) -> dict[int, Samples]:
    axes = normalise_axes(list(samples), len(source.shape))
    for axis, own in zip(axes, samples.values(), strict=True):
        if is_run_time(room := source.shape[axis] - minimum(own.count, 1)):
            require((room,), f"axis {axis} is empty, and cannot grow")
    return dict(zip(axes, samples.values(), strict=True))


def resize_nearest(
    source: Value, samples: Mapping[int, Samples], *, rounding: str = "half_up"
) -> Value:
    """A view of the elements nearest to the samples, which are given by axis. The edges repeat.

    `rounding` is `half_up` or `half_down` to settle ties, or `floor` or `ceil`.
    """
    if rounding not in _ROUNDINGS:
        raise InputError(f"there is no rounding {rounding!r}. {near_match(rounding, _ROUNDINGS)}")
    resized = _by_axis(source, samples)

    def nearest(axis: int, k: Index) -> Index:
        if (own := resized.get(axis)) is None:
            return k
        nudge = _ROUNDINGS[rounding](own.denominator)
        place = (2 * (own.start + k * own.step) + nudge) // (2 * own.denominator)
        return minimum(maximum(place, 0), source.shape[axis] - 1)

    shape = [resized[k].count if k in resized else old for k, old in enumerate(source.shape)]
    return view(source, shape, lambda out: [nearest(axis, k) for axis, k in enumerate(out)])


def cubic_weight(distance: Value, a: float = -0.75) -> Value:
    """Keys' cubic convolution kernel with the parameter `a`, for distances of zero or more."""
    x = elementwise(Op.MIN, distance, 2)
    near = add(multiply(subtract(multiply(x, a + 2), a + 3), multiply(x, x)), 1)
    far = multiply(multiply(subtract(x, 1), a), integer_power(subtract(x, 2), 2))
    return where(less_equal(x, 1), near, far)


def resize(
    source: Value,
    samples: Mapping[int, Samples],
    *,
    cubic: float | None = None,
    exclude_outside: bool = False,
) -> Value:
    """Interpolate floats at the samples, which are given by axis, starting with the last given.

    It is linear, or by `cubic_weight` with `cubic` as its `a`. The edges repeat, unless
    `exclude_outside` shares out the weights that fall outside among the others.
    """
    if source.dtype.kind != "f":
        raise InputError(f"resize takes floats, not {source.dtype}")
    result = widen(source)
    for axis, own in reversed(_by_axis(source, samples).items()):
        result = _interpolate(result, axis, own, cubic, exclude_outside)
    return cast(result, source.dtype)


def _interpolate(
    x: Value, axis: int, samples: Samples, cubic: float | None, exclude_outside: bool
) -> Value:
    unit, stretch = samples.denominator, samples.stretch
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    tap, k = grid = axes_of([2 * reach, samples.count])
    position, offset = samples.start + k * samples.step, tap + 1 - reach
    places = Iota(grid, position // unit + offset).output()
    inside = clip(places, 0, size_value(x.shape[axis] - 1))

    gaps = elementwise(Op.ABS, Iota(grid, offset * unit - position % unit).output())
    width = multiply(cast(size_value(unit), x.dtype), float(stretch))
    distances = divide(cast(gaps, x.dtype), width)
    if cubic is None:
        weights = elementwise(Op.MAX, subtract(1, distances), 0)
    else:
        weights = cubic_weight(distances, cubic)
    if exclude_outside:
        weights = where(equal(places, inside), weights, 0)
    if exclude_outside or stretch != 1:
        weights = divide(weights, reduce(Fold(Op.ADD), weights, [0]))
    weights = expand_dims(weights, range(2, len(x.shape) + 1 - axis))

    def weighted(indices: Value, factors: Value) -> Value:
        terms = multiply(Gather(x, indices, axis).output(), factors)
        # Some taps of a stretched filter lie beyond its reach, and must not bring in a NaN.
        return terms if stretch == 1 else where(equal(factors, 0), 0, terms)

    if 2 * reach > _UNROLLED_TAPS:
        return reduce(Fold(Op.ADD), weighted(inside, weights), [axis])
    terms = (weighted(take_one(inside, 0, n), take_one(weights, 0, n)) for n in range(2 * reach))
    return functools.reduce(add, terms)
