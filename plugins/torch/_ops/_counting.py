"""ATen's histograms, and its reductions over segments."""

import functools
import math
from collections.abc import Sequence

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Op, Value, specialise
from treadle.ops import add, divide, elementwise, equal, less, less_equal, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import (
    Operand,
    Table,
    constant,
    filled,
    require,
    total,
    typed,
)
from treadle.plugins.torch._ops._slices import replaced
from treadle.plugins.torch._steps import Call

converts = Table()
_SEGMENT_OPS = {"sum": (Op.ADD, 0.0), "mean": (Op.ADD, 0.0), "prod": (Op.MUL, 1.0)}
_SEGMENT_OPS |= {"max": (Op.MAX, -math.inf), "min": (Op.MIN, math.inf)}


def _flat(x: Value) -> Value:
    return ops.reshape(x, [x.type.size])


def _extreme(op: Op, x: Value) -> Value:
    return ops.reduce(ops.Fold(op), x, [0])


def _wide_floats(x: Value) -> Value:
    if x.dtype not in (DType.FLOAT32, DType.FLOAT64):
        raise UnsupportedError(f"it cannot be compiled for {x.dtype}")
    return x


def _rising(value: Value, low: Value, high: Value) -> Value:
    are_finite = ops.bitwise_and(less(-math.inf, low), less(high, math.inf))
    is_valid = ops.bitwise_and(are_finite, less_equal(low, high))
    return require(value, is_valid, "the range of a histogram must be finite, and must not fall")


@converts("bincount")
def _bincount(call: Call, x: Value, weights: Value | None, least: Index) -> Value:
    x = ops.cast(x, DType.INT64)
    needed = elementwise(Op.MAX, _extreme(Op.MAX, add(x, 1)), ops.size_value(least))
    needed = require(
        needed, less_equal(0, _extreme(Op.MIN, x)), "bincount takes no negative number"
    )
    weights = weights and ops.cast(weights, call.dtype)
    return ops.bin_totals(x, ops.run_time_size(needed), weights)


@converts("histc")
def _histc(call: Call, x: Value, bins: int, first: Operand, last: Operand) -> Value:
    """Equal bounds stand for those of the data. Elements outside go to a bin that is dropped."""
    x, bins = _flat(_wide_floats(x)), specialise(bins)
    low, high = typed(constant(first), x.dtype), typed(constant(last), x.dtype)
    if first == last and x.shape != (0,):
        low, high = _extreme(Op.MIN, x), _extreme(Op.MAX, x)
    is_point = equal(low, high)
    low, high = where(is_point, subtract(low, 1), low), where(is_point, add(high, 1), high)
    places = divide(multiply(subtract(x, low), bins), subtract(high, low))
    inside = ops.bitwise_and(less_equal(low, x), less_equal(x, high))
    places = ops.clip(ops.cast(places, DType.INT64), 0, bins - 1)
    counts = ops.slice_axis(ops.bin_totals(where(inside, places, bins), bins + 1), 0, 0, bins)
    return _rising(counts, low, high)


def _even_edges(x: Value, bins: int, bounds: Sequence[float] | None) -> Value:
    """Like `linspace`, it counts from the nearer end."""
    low, high = (typed(bound, x.dtype) for bound in bounds or (0, 1))
    if not bounds and x.shape != (0,):
        low, high = _extreme(Op.MIN, x), _extreme(Op.MAX, x)
    margin = where(equal(low, high), typed(0.5, x.dtype), 0)
    low, high = subtract(_rising(low, low, high), margin), add(high, margin)
    places = ops.arange(bins + 1)
    step, is_early = divide(subtract(high, low), bins), less(places, (bins + 1) // 2)
    steps = ops.cast(where(is_early, places, subtract(places, bins)), x.dtype)
    return elementwise(Op.FMA, step, steps, where(is_early, low, high))


def _coordinates(points: Value) -> list[Value]:
    count = specialise(_wide_floats(points).shape[-1])
    return [_flat(ops.take_one(points, -1, k)) for k in range(count)]


@converts("_histogramdd_bin_edges")
def _edges(
    call: Call, points: Value, bins: Sequence[int], range: Sequence[float] | None, **_: object
) -> list[Value]:
    return [
        _even_edges(x, specialise(bins[k]), range and range[2 * k : 2 * k + 2])
        for k, x in enumerate(_coordinates(points))
    ]


@converts("_histogramdd_from_bin_tensors")
def _count_between(
    call: Call, points: Value, edges: Sequence[Value], weight: Value | None, density: bool
) -> Value:
    """The last bin includes its upper edge. Points outside go to one more, which is dropped."""
    shape, places = [own.shape[0] - 1 for own in edges], []
    for x, own, count in zip(_coordinates(points), edges, shape, strict=True):
        low, high, spare = ops.take_one(own, 0, 0), ops.take_one(own, 0, -1), ops.size_value(count)
        place = elementwise(Op.MIN, ops.search_sorted(own, x, right=True), spare)
        inside = ops.bitwise_and(less_equal(low, x), less_equal(x, high))
        places.append(where(inside, subtract(place, 1), spare))
    weights = _flat(weight) if weight else typed(1, DType.INT64)
    sums = ops.put_points(filled([n + 1 for n in shape], 0, weights.dtype), places, weights, Op.ADD)
    sums = ops.cast(ops.view(sums, shape, lambda at: at), points.dtype)
    if not density:
        return sums
    widths = (subtract(ops.pad(own, [(-1, 0)]), ops.pad(own, [(0, -1)])) for own in edges)
    spread = [ops.along_axis(width, k, len(shape)) for k, width in enumerate(widths)]
    return functools.reduce(divide, spread, divide(sums, total(_flat(sums), [0])))


@converts("_histogramdd_from_bin_cts")
def _count_evenly(
    call: Call,
    points: Value,
    bins: Sequence[int],
    range: Sequence[float] | None,
    weight: Value | None,
    density: bool,
) -> Value:
    return _count_between(call, points, _edges(call, points, bins, range), weight, density)


@converts("histogram.bins_tensor histogram.bin_ct")
def _histogram(
    call: Call,
    x: Value,
    bins: Value | int,
    weight: Value | None,
    density: bool,
    range: Sequence[float] | None = None,
) -> list[Value]:
    points = ops.expand_dims(x, [-1])
    edges = [bins] if isinstance(bins, Value) else _edges(call, points, [bins], range)
    return [_count_between(call, points, edges, weight, density), *edges]


@converts("segment_reduce")
def _segment_reduce(
    call: Call,
    x: Value,
    how: str,
    lengths: Value | None,
    indices: Value | None,
    offsets: Value | None,
    axis: int,
    unsafe: bool,
    initial: Operand | None,
) -> Value:
    """Elements before the first offset, or after the last, go to segments that are dropped."""
    axis, x = ops.normalise_axis(axis, len(x.shape)), ops.widen(x)
    if indices or how not in _SEGMENT_OPS or x.dtype.kind != "f":
        raise UnsupportedError("it needs floats, and lengths or offsets")
    others, length = [(0, 0)] * axis, x.shape[axis]
    offsets = ops.cast(offsets, DType.INT64) if offsets else _offsets(lengths, length, unsafe)
    marks = filled([*offsets.shape[:-1], length + 1], 0, DType.INT64)
    marks = ops.put_along_axis(marks, offsets, typed(1, DType.INT64), axis, Op.ADD)
    segments = ops.scan(ops.Fold(Op.ADD), ops.pad(marks, [*others, (0, -1)]), axis)
    trailing, (op, start) = range(axis + 1, len(x.shape)), _SEGMENT_OPS[how]
    shape = replaced(x.shape, axis, offsets.shape[-1] + 1)
    results = filled(shape, start if initial is None else initial, x.dtype)
    segments = ops.broadcast_to(ops.expand_dims(segments, trailing), x.shape)
    results = ops.slice_axis(ops.put_along_axis(results, segments, x, axis, op), axis, 1, -1)
    if how != "mean":
        return results
    counts = subtract(*(ops.pad(offsets, [*others, crop]) for crop in ((-1, 0), (0, -1))))
    counts = counts if initial is None else elementwise(Op.MAX, counts, 1)
    return divide(results, ops.cast(ops.expand_dims(counts, trailing), x.dtype))


def _offsets(lengths: Value | None, length: Index, unsafe: bool) -> Value:
    if lengths is None:
        raise UnsupportedError("it needs lengths or offsets")
    lengths = ops.cast(lengths, DType.INT64)
    if not unsafe:
        adds_up = equal(total(lengths, [-1], keepdims=True), ops.size_value(length))
        are_valid = ops.bitwise_and(less_equal(0, lengths), adds_up)
        lengths = require(lengths, are_valid, "the lengths must divide the axis among the segments")
    padded = ops.pad(lengths, [*[(0, 0)] * (len(lengths.shape) - 1), (1, 0)])
    return ops.scan(ops.Fold(Op.ADD), padded, -1)
