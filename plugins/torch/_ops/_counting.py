"""ATen's histograms."""

import math

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Op, Value, specialise
from treadle.ops import add, divide, equal, less, less_equal, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Operand, Table, constant, require, typed
from treadle.plugins.torch._steps import Call

converts = Table()


def _flat(x: Value) -> Value:
    return ops.reshape(x, [x.type.size])


def _extreme(op: Op, x: Value) -> Value:
    return ops.reduce(ops.Fold(op), x, [0])


@converts("bincount")
def _bincount(call: Call, x: Value, weights: Value | None, least: Index) -> Value:
    x = ops.cast(x, DType.INT64)
    x = require(x, less_equal(0, x), "bincount only supports 1-d non-negative integral inputs")
    needed = _extreme(Op.MAX, ops.pad(add(x, 1), [(1, 0)], fill=ops.size_value(least)))
    weights = weights and ops.cast(weights, call.dtype)
    return ops.bin_totals(x, ops.run_time_size(needed), weights)


@converts("histc")
def _histc(call: Call, x: Value, bins: int, first: Operand, last: Operand) -> Value:
    """Equal bounds stand for those of the data. Elements outside go to a bin that is dropped."""
    if x.dtype not in (DType.FLOAT32, DType.FLOAT64):
        raise UnsupportedError(f"it cannot be compiled for {x.dtype}")
    x, bins = _flat(x), specialise(bins)
    low, high = typed(constant(first), x.dtype), typed(constant(last), x.dtype)
    if first == last and x.shape != (0,):
        low, high = _extreme(Op.MIN, x), _extreme(Op.MAX, x)
    is_point = equal(low, high)
    low, high = where(is_point, subtract(low, 1), low), where(is_point, add(high, 1), high)
    places = divide(multiply(subtract(x, low), bins), subtract(high, low))
    inside = ops.bitwise_and(less_equal(low, x), less_equal(x, high))
    places = ops.clip(ops.cast(places, DType.INT64), 0, bins - 1)
    counts = ops.slice_axis(ops.bin_totals(where(inside, places, bins), bins + 1), 0, 0, bins)
    are_finite = ops.bitwise_and(less(-math.inf, low), less(high, math.inf))
    is_valid = ops.bitwise_and(are_finite, less_equal(low, high))
    return require(counts, is_valid, "the range of histc must be finite, and rise")
