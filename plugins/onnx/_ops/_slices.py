"""ONNX's Slice and Range, whose lengths follow from a start, an end and a step."""

import math
from collections.abc import Sequence

from treadle import InputError, ops
from treadle.ir import DType, Index, Op, Value, ceil_div, is_less, is_run_time, maximum
from treadle.ops import add, elementwise, less, multiply, subtract, where
from treadle.plugins.onnx._node import OnnxNode, as_value, integers
from treadle.plugins.onnx._ops._formulas import Converters

_UNBOUNDED = 2**62  # exporters write INT64_MAX, or about that, for "to the end"
_ZERO_STEP = "the step is zero"


def _slice(node: OnnxNode) -> Value:
    result = node[0]
    starts, ends = (
        node.integers(k) if node.opset >= 10 else node.attribute(name)
        for k, name in ((1, "starts"), (2, "ends"))
    )
    axes: Sequence[int] = integers(node, 3, "axes") or range(len(starts))
    steps = (node.integers(4) if node.optional(4) else None) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = ops.normalise_axis(axis, len(result.shape))
        if isinstance(start, Value) or isinstance(end, Value) or not isinstance(step, int):
            result = _computed_slice(node, result, axis, *map(as_value, (start, end, step)))
            continue
        # Going backwards, ONNX clamps to the first element, where Python would take nothing.
        if step < 0 and is_run_time(start + result.shape[axis]):
            start = maximum(start, -result.shape[axis])
        elif step < 0 and is_less(start + result.shape[axis], 0):
            start = 0
        if isinstance(end, int) and end * (1 if step > 0 else -1) >= _UNBOUNDED:
            end = None
        result = ops.slice_axis(result, axis, start, end, step)
    return result


def _computed_slice(
    node: OnnxNode, source: Value, axis: int, start: Value, end: Value, step: Value
) -> Value:
    """The program clamps the bounds before they become sizes, so they may be of any magnitude."""
    extent = source.shape[axis]
    length, goes_back = ops.size_value(extent), less(step, 0)
    high = where(goes_back, subtract(length, 1), length)

    def clamped(bound: Value, low: Value | int) -> Value:
        return ops.clip(where(less(bound, 0), add(bound, length), bound), low, high)

    first, last = clamped(start, 0), clamped(end, where(goes_back, ops.size_value(-1), 0))
    (stride,) = node.integers(step)
    if not isinstance(stride, int) or abs(stride) > 1:
        step = ops.clip(step, ops.size_value(-1 - extent), ops.size_value(extent + 1))
        (stride,) = node.extents(step)
    count = node.size(_count(first, last, step), at_most=extent)
    offset = node.size(elementwise(Op.MAX, first, 0), at_most=extent)
    shape = (*source.shape[:axis], count, *source.shape[axis + 1 :])
    return ops.view(
        source, shape, lambda at: (*at[:axis], offset + at[axis] * stride, *at[axis + 1 :])
    )


def _count(start: Value, end: Value, step: Value) -> Value:
    """`len(range(start, end, step))` for int64 values."""
    steps = elementwise(Op.NEG, elementwise(Op.FLOOR_DIV, subtract(start, end), step))
    return ops.check(elementwise(Op.MAX, steps, 0), elementwise(Op.NE, step, 0), _ZERO_STEP)


def _float_range(node: OnnxNode) -> Value:
    start, limit, delta = (ops.reshape(node[k], []) for k in range(3))
    span = subtract(ops.cast(limit, DType.FLOAT64), ops.cast(start, DType.FLOAT64))
    steps = elementwise(Op.CEIL, ops.divide(span, ops.cast(delta, DType.FLOAT64)))
    has_end = less(elementwise(Op.ABS, steps), math.inf)
    count = ops.cast(elementwise(Op.MAX, steps, 0), DType.INT64)
    numbers = ops.arange(node.size(ops.check(count, has_end, "the range has no end")))
    wide = start.dtype.accumulator
    products = multiply(ops.cast(numbers, wide), ops.widen(delta))
    return ops.cast(add(products, ops.widen(start)), start.dtype)


def _range(node: OnnxNode) -> Value:
    node.attribute("stash_type", None)  # each element is computed afresh, so nothing accumulates
    if node[0].dtype.kind == "f":
        return _float_range(node)
    (start,), (limit,), (step,) = map(node.integers, range(3))
    if step == 0:
        raise InputError(_ZERO_STEP)
    if isinstance(start, Value) or isinstance(limit, Value) or not isinstance(step, int):
        first, end, stride = map(as_value, (start, limit, step))
        numbers = ops.arange(node.size(_count(first, end, stride)))
        return ops.cast(add(multiply(numbers, stride), first), node[0].dtype)
    count: Index = ceil_div(maximum((limit - start) * (1 if step > 0 else -1), 0), abs(step))
    return ops.cast(ops.arange(count, start, step), node[0].dtype)


CONVERTERS: Converters = {"Slice": _slice, "Range": _range}
