"""ATen's pooling, and its gradients."""

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from treadle import ops
from treadle.ir import (
    DType,
    Index,
    Iota,
    Mask,
    Op,
    Value,
    Var,
    axes_of,
    ceil_div,
    maximum,
    minimum,
    product,
    specialise,
)
from treadle.ops import Window, elementwise
from treadle.plugins.torch._ops._formulas import (
    Table,
    along,
    divide,
    equal,
    filled,
    is_nan,
    multiply,
    per_axis,
    total,
    typed,
    where,
)
from treadle.plugins.torch._part import Call

Numbers = Sequence[Index]

converts = Table()


def _windows(
    rank: int, size: Numbers, stride: Numbers, padding: Numbers, dilation: Numbers, ceil: bool
) -> list[Window]:
    sizes, steps, pads, gaps = (
        per_axis(n, rank) for n in (size, stride or size, padding, dilation)
    )
    windows = list(map(Window, sizes, steps, gaps, pads, pads))
    if not ceil:
        return windows
    # There is room for one more window, unless it would start in the padding.
    return [attrs.evolve(w, after=minimum(w.after + w.stride, w.span) - 1) for w in windows]


def _patches(x: Value, windows: Sequence[Window]) -> Value:
    return ops.slide(x, windows, len(x.shape) - len(windows))


def _max_pool(
    rank: int,
    call: Call,
    x: Value,
    size: Numbers,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    ceil: bool,
) -> list[Value]:
    windows, space = _windows(rank, size, stride, padding, dilation, ceil), x.shape[-rank:]
    inside, taps = _patches(filled(space, True, DType.BOOL), windows), range(-rank, 0)
    least = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype.numpy).min
    patches = where(inside, _patches(x, windows), least)
    peaks = ops.reduce(ops.Fold(Op.MAX), patches, taps)
    # The first peak wins, but the last NaN.
    places = _patches(ops.reshape(ops.arange(product(space)), space), windows)
    wins = elementwise(Op.AND, inside, equal(patches, ops.expand_dims(peaks, taps)))
    bids = where(wins, places, ops.size_value(product(space)))
    bids = where(is_nan(patches), elementwise(Op.NEG, places), bids)
    return [peaks, elementwise(Op.ABS, ops.reduce(ops.Fold(Op.MIN), bids, taps))]


def _max_pool_gradient(rank: int, call: Call, gradient: Value, x: Value, *rest: Value) -> Value:
    def rows(value: Value) -> Value:
        return ops.reshape(value, [*x.shape[:-rank], product(value.shape[-rank:])])

    zeros = rows(filled(x.shape, 0, gradient.dtype))
    return ops.reshape(
        ops.put_along_axis(zeros, rows(rest[-1]), rows(gradient), -1, Op.ADD), x.shape
    )


def _divisors(
    space: Numbers, windows: Sequence[Window], with_padding: bool, given: int | None, dtype: DType
) -> Value:
    """What each window's sum is divided by. The room that `ceil_mode` adds never counts."""
    if given is not None:
        return typed(given, dtype)
    factors = []
    for axis, (extent, w) in enumerate(zip(space, windows, strict=True)):
        (place,) = axes = axes_of([w.count(extent)])
        start, margin = place * w.stride - w.before, w.before if with_padding else 0
        length = minimum(start + w.size, extent + margin) - maximum(start, -margin)
        is_even = isinstance(length, int)
        lengths = Iota(axes, length).output()
        factors.append(typed(length if is_even else along(lengths, axis, len(space)), dtype))
    return functools.reduce(multiply, factors)


def _average_pool(
    rank: int,
    call: Call,
    x: Value,
    size: Numbers,
    stride: Numbers,
    padding: Numbers,
    ceil: bool,
    with_padding: bool,
    divisor: int | None,
) -> Value:
    windows, x = _windows(rank, size, stride, padding, [1], ceil), ops.cast(x, x.dtype.accumulator)
    sums = total(_patches(x, windows), range(-rank, 0))
    divisors = _divisors(x.shape[-rank:], windows, with_padding, divisor, x.dtype)
    return elementwise(Op.DIV if x.dtype.kind == "f" else Op.TRUNC_DIV, sums, divisors)


def _average_pool_gradient(
    rank: int,
    call: Call,
    gradient: Value,
    x: Value,
    size: Numbers,
    stride: Numbers,
    padding: Numbers,
    ceil: bool,
    with_padding: bool,
    divisor: int | None,
) -> Value:
    windows, wide = _windows(rank, size, stride, padding, [1], ceil), x.dtype.accumulator
    divisors = _divisors(x.shape[-rank:], windows, with_padding, divisor, wide)
    shares, lead = divide(ops.cast(gradient, wide), divisors), len(x.shape) - rank

    def covering(at: Sequence[Var]) -> list[Index]:
        """The windows that may hold a pixel, from the last one back."""
        return [(at[lead + k] + w.before) // w.stride - at[k - rank] for k, w in enumerate(windows)]

    def holds(at: Sequence[Var]) -> Mask:
        conditions: list[Index] = []
        for k, (w, place) in enumerate(zip(windows, covering(at), strict=True)):
            tap = (at[lead + k] + w.before) % w.stride + at[k - rank] * w.stride
            conditions += place, shares.shape[lead + k] - 1 - place, w.size - 1 - tap
        return tuple(conditions)

    shape = (*x.shape, *(ceil_div(w.size, w.stride) for w in windows))
    return total(
        ops.view(shares, shape, lambda at: (*at[:lead], *covering(at)), holds), range(-rank, 0)
    )


def _span(place: Index, count: int, extent: int) -> tuple[Index, Index]:
    """Where one of `count` adaptive windows starts and ends."""
    return place * extent // count, ceil_div((place + 1) * extent, count)


def _adaptive_sums(x: Value, counts: Numbers) -> Value:
    """A pixel lies in a window just if that window lies in the pixel's, with their roles swapped.

    So the same sums give the pool and its gradient.
    """
    rank, lead = len(counts), len(x.shape) - len(counts)
    pairs = [(specialise(m), specialise(n)) for m, n in zip(counts, x.shape[lead:], strict=True)]
    taps = [n // m if m and n % m == 0 else n // max(m, 1) + 2 for m, n in pairs]

    def spans(at: Sequence[Var]) -> list[tuple[Index, Index]]:
        found = (_span(at[lead + k], *pair) for k, pair in enumerate(pairs))
        return [(start + at[k - rank], end) for k, (start, end) in enumerate(found)]

    patches = ops.view(
        x,
        (*x.shape[:lead], *counts, *taps),
        lambda at: (*at[:lead], *(place for place, _ in spans(at))),
        lambda at: tuple(end - 1 - place for place, end in spans(at)),
    )
    return total(patches, range(-rank, 0))


def _adaptive_areas(counts: Numbers, space: Numbers, dtype: DType) -> Value:
    axes = axes_of(counts)
    spans = map(_span, axes, map(specialise, counts), map(specialise, space))
    return ops.cast(Iota(axes, product(end - start for start, end in spans)).output(), dtype)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(call: Call, x: Value, counts: Numbers) -> Value:
    x = ops.cast(x, x.dtype.accumulator)
    areas = _adaptive_areas(counts, x.shape[-len(counts) :], x.dtype)
    return divide(_adaptive_sums(x, counts), areas)


def _adaptive_pool_gradient(rank: int, call: Call, gradient: Value, x: Value) -> Value:
    gradient, space = ops.cast(gradient, x.dtype.accumulator), x.shape[-rank:]
    areas = _adaptive_areas(gradient.shape[-rank:], space, gradient.dtype)
    return _adaptive_sums(divide(gradient, areas), space)


for _rank in (2, 3):
    for _name, _converter in (
        ("max_pool{}d_with_indices", _max_pool),
        ("max_pool{}d_with_indices_backward", _max_pool_gradient),
        ("avg_pool{}d", _average_pool),
        ("avg_pool{}d_backward", _average_pool_gradient),
        ("_adaptive_avg_pool{}d_backward", _adaptive_pool_gradient),
    ):
        converts(_name.format(_rank))(functools.partial(_converter, _rank))
