"""ATen's pooling, and its gradients."""

import functools
import math
from collections.abc import Sequence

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
    below,
    ceil_div,
    product,
    specialise,
)
from treadle.ops import Window, add, divide, elementwise
from treadle.plugins.torch._ops._formulas import Table, filled, per_axis, total, typed
from treadle.plugins.torch._steps import Call

Numbers = Sequence[Index]

converts = Table()


def _windows(
    rank: int, size: Numbers, stride: Numbers, padding: Numbers, dilation: Numbers, ceil: bool
) -> list[Window]:
    sizes, steps, pads, gaps = (
        per_axis(n, rank) for n in (size, stride or size, padding, dilation)
    )
    windows = list(map(Window, sizes, steps, gaps, pads, pads))
    return [window.rounded_up() for window in windows] if ceil else windows


def _max_pool(
    rank: int,
    call: Call,
    x: Value,
    size: Numbers,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    ceil: bool,
) -> Sequence[Value]:
    return ops.max_pool(x, _windows(rank, size, stride, padding, dilation, ceil), last_nan=True)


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
    padding = [(w.before, w.before) for w in windows] if with_padding else None
    return ops.window_sizes(space, windows, dtype, counted_padding=padding)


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
    windows = _windows(rank, size, stride, padding, [1], ceil)
    sums = ops.sum_pool(x, windows)
    divisors = _divisors(x.shape[-rank:], windows, with_padding, divisor, sums.dtype)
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
    shares = ops.expand_dims(divide(ops.cast(gradient, wide), divisors), range(-rank, 0))
    patches = ops.broadcast_to(shares, (*gradient.shape, *(w.size for w in windows)))
    return add(ops.overlap_add(patches, windows, x.shape[-rank:]), 0)  # ATen's sum is never -0.0


def _span(place: Index, count: int, extent: int) -> tuple[Index, Index]:
    """Where one of `count` adaptive windows starts and ends."""
    return place * extent // count, ceil_div((place + 1) * extent, count)


def _adaptive_sums(x: Value, counts: Numbers) -> Value:
    """A pixel lies in a window just if that window lies in the pixel's, with their roles swapped.

    So the same sums give the pool and its gradient.
    """
    sides = list(enumerate(map(specialise, counts), len(x.shape) - len(counts)))
    # The last axis has no whole vectors, so it takes its turn when the array is smallest.
    if math.prod(n for _, n in sides) > math.prod(specialise(x.shape[k]) for k, _ in sides):
        sides.reverse()
    for axis, count in sides:
        x = _adaptive_sums_along(x, axis, count)
    return x


def _adaptive_sums_along(x: Value, axis: int, count: int) -> Value:
    extent = specialise(x.shape[axis])
    spans = (_span(place, count, extent) for place in range(count))
    lengths = {specialise(end - start) for start, end in spans}

    def element(at: Sequence[Var]) -> Index:
        return _span(at[axis], count, extent)[0] + at[-1]

    def inside(at: Sequence[Var]) -> Mask:
        return below(element(at), _span(at[axis], count, extent)[1]) if len(lengths) > 1 else ()

    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :], max(lengths, default=0))
    patches = ops.view(x, shape, lambda at: (*at[:axis], element(at), *at[axis + 1 : -1]), inside)
    return add(ops.squeeze(patches, [-1]), 0) if lengths == {1} else total(patches, [-1])


def _adaptive_areas(counts: Numbers, space: Numbers, dtype: DType) -> Value:
    axes = axes_of(counts)
    spans = map(_span, axes, map(specialise, counts), map(specialise, space))
    return ops.cast(Iota(axes, product(end - start for start, end in spans)).output(), dtype)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(call: Call, x: Value, counts: Numbers) -> Value:
    x = ops.widen(x)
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
