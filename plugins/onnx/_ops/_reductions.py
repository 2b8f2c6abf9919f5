"""ONNX's reductions and scans."""

import functools
from collections.abc import Callable, Sequence

from treadle import InputError, ops
from treadle.ir import DType, Op, Value, expect_at_most, product
from treadle.ops import elementwise, multiply, subtract
from treadle.plugins.onnx._node import OnnxNode, integer, integers
from treadle.plugins.onnx._ops._formulas import Converters


def _fold(op: Op, source: Value, axes: Sequence[int]) -> Value:
    return ops.reduce(ops.Fold(ops.op_for(op, source.dtype)), source, axes)


_sum = functools.partial(_fold, Op.ADD)


def _mean(source: Value, axes: Sequence[int]) -> Value:
    if source.dtype.kind == "f":
        return ops.mean(source, axes)
    wide = DType.UINT64 if source.dtype.kind == "u" else DType.INT64
    count = ops.size_value(product(source.shape[axis] for axis in axes))
    return elementwise(Op.TRUNC_DIV, _sum(ops.cast(source, wide), axes), ops.cast(count, wide))


def _real(source: Value) -> Value:
    return source if source.dtype.kind == "f" else ops.cast(source, DType.FLOAT64)


def _sum_of_squares(source: Value, axes: Sequence[int]) -> Value:
    return _sum(multiply(source, source), axes)


_REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "ReduceSum": _sum,
    "ReduceProd": functools.partial(_fold, Op.MUL),
    "ReduceMin": functools.partial(_fold, Op.MIN),
    "ReduceMax": functools.partial(_fold, Op.MAX),
    "ReduceMean": _mean,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, axes: _sum(elementwise(Op.ABS, x), axes),
    "ReduceL2": lambda x, axes: elementwise(Op.SQRT, _sum_of_squares(_real(x), axes)),
    "ReduceLogSum": lambda x, axes: elementwise(Op.LOG, _sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: ops.reduce(ops.LogSumExp(), _real(x), axes),
}


def _reduce(reduction: Callable[[Value, Sequence[int]], Value], node: OnnxNode) -> Value:
    source, rank = node[0], len(node[0].shape)
    axes, skip = integers(node, 1, "axes"), node.attribute("noop_with_empty_axes", 0)
    # An axis may be named twice.
    chosen = sorted({ops.normalise_axis(k, rank) for k in axes or range(0 if skip else rank)})
    result = ops.cast(reduction(ops.widen(source), chosen), source.dtype)
    return ops.expand_dims(result, chosen) if node.attribute("keepdims", 1) else result


def _arg_extreme(op: Op, node: OnnxNode) -> Value:
    source = node[0]
    axis = ops.normalise_axis(node.attribute("axis", 0), len(source.shape))
    if not expect_at_most(1, source.shape[axis], f"axis {axis} of an ArgMax or ArgMin is empty"):
        raise InputError(f"axis {axis} is empty")
    if node.attribute("select_last_index", 0):
        from_end = ops.reduce(ops.ArgExtreme(op), ops.flip(source, [axis]), [axis])
        result = subtract(ops.size_value(source.shape[axis] - 1), from_end)
    else:
        result = ops.reduce(ops.ArgExtreme(op), source, [axis])
    return ops.expand_dims(result, [axis]) if node.attribute("keepdims", 1) else result


def _cumulative(op: Op, node: OnnxNode) -> Value:
    source, rank, reverse = ops.widen(node[0]), len(node[0].shape), node.attribute("reverse", 0)
    axis = ops.normalise_axis(integer(node, 1), rank)
    if reverse:
        source = ops.flip(source, [axis])
    if node.attribute("exclusive", 0):
        widths = [(1, -1) if k == axis else (0, 0) for k in range(rank)]
        source = ops.pad(source, widths, fill=ops.constant(op is Op.MUL, source.dtype))
    result = ops.cast(ops.scan(ops.Fold(op), source, axis), node[0].dtype)
    return ops.flip(result, [axis]) if reverse else result


CONVERTERS: Converters = {
    **{name: functools.partial(_reduce, reduction) for name, reduction in _REDUCTIONS.items()},
    "ArgMax": functools.partial(_arg_extreme, Op.MAX),
    "ArgMin": functools.partial(_arg_extreme, Op.MIN),
    "CumSum": functools.partial(_cumulative, Op.ADD),
    "CumProd": functools.partial(_cumulative, Op.MUL),
    "Det": lambda node: ops.cast(ops.determinant(ops.widen(node[0])), node[0].dtype),
    "LogCumSumExp": lambda node: ops.scan(ops.LogSumExp(), node[0], node.attribute("axis", 0)),
}
