"""ATen's matrix products, softmaxes, norms, and the loss that checks its data."""

import math
from collections.abc import Sequence

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Op, Value
from treadle.ops import add, divide, elementwise, equal, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import (
    Operand,
    Table,
    filled,
    ranked,
    require,
    scaled,
    total,
    typed,
    widened,
)
from treadle.plugins.torch._steps import Call

converts = Table()
_NO_REDUCTION, _MEAN = 0, 1  # ATen's codes for what a loss does with its terms
_LEAST_LOG = -100  # torch clamps the logarithms of a cross entropy to this


@converts("mm bmm mv dot vdot")
def _product(call: Call, left: Value, right: Value) -> Value:
    if left.dtype is DType.BOOL or left.dtype is not right.dtype:
        raise UnsupportedError(f"a product of {left.dtype} and {right.dtype} is not supported")
    return ops.matmul(left, right)


@converts("addmm baddbmm")
def _add_product(
    call: Call, bias: Value, left: Value, right: Value, beta: Operand, alpha: Operand
) -> Value:
    if alpha != 1 and left.dtype is right.dtype:  # the product may overflow until it is scaled
        left, right = (ops.widen(x) for x in (left, right))
    result = scaled(ops.cast(_product(call, left, right), call.dtype.accumulator), alpha)
    return result if beta == 0 else add(result, scaled(widened(bias, call.dtype), beta))


@converts("_softmax")
def _softmax(call: Call, x: Value, axis: int, half_to_float: bool = False) -> Value:
    rows = ranked(ops.cast(x, call.dtype))
    weights = ops.Softmax(rows, (ops.normalise_axis(axis, len(rows.shape)),)).output()
    return ops.reshape(weights, x.shape)


@converts("_safe_softmax")
def _safe_softmax(call: Call, x: Value, axis: int, dtype: DType | None) -> Value:
    rows = ranked(ops.cast(x, call.dtype))
    masked = equal(ops.reduce(ops.Fold(Op.MAX), rows, [axis], keepdims=True), -math.inf)
    return ops.reshape(where(masked, 0, _softmax(call, x, axis)), x.shape)


@converts("_log_softmax")
def _log_softmax(call: Call, x: Value, axis: int, half_to_float: bool) -> Value:
    return ops.reshape(ops.log_softmax(ranked(widened(x, call.dtype)), [axis]), x.shape)


@converts("binary_cross_entropy")
def _binary_cross_entropy(
    call: Call, x: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    x, target = widened(x, call.dtype), widened(target, call.dtype)
    logs = elementwise(Op.LOG1P, elementwise(Op.NEG, x)), elementwise(Op.LOG, x)
    of_miss, of_hit = (elementwise(Op.MAX, log, _LEAST_LOG) for log in logs)
    loss = subtract(multiply(subtract(target, 1), of_miss), multiply(target, of_hit))
    loss = multiply(loss, widened(weight, call.dtype)) if weight else loss
    if reduction != _NO_REDUCTION and loss.shape:
        axes = range(len(loss.shape))
        loss = ops.mean(loss, axes) if reduction == _MEAN else total(loss, axes)
    for name, p in (("input", x), ("target", target)):
        inside = ops.bitwise_and(ops.less_equal(0, p), ops.less_equal(p, 1))
        loss = require(loss, inside, f"all elements of {name} should be between 0 and 1")
    return loss


def _inverse_root(variance: Value, epsilon: Operand) -> Value:
    return divide(1, elementwise(Op.SQRT, add(variance, typed(epsilon, variance.dtype))))


def _standardise(x: Value, first: int, epsilon: Operand) -> tuple[Value, Value, Value]:
    """Over the axes from `first` on; then the mean and inverse deviation that a gradient needs."""
    x, axes = ops.widen(x), tuple(range(first, len(x.shape)))
    mean, _, variance = ops.moments(x, axes)
    standard = ops.Standardise(x, typed(epsilon, x.dtype), axes).output()
    return standard, mean, _inverse_root(variance, epsilon)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = multiply(x, ops.cast(weight, x.dtype)) if weight else x
    return add(x, ops.cast(bias, x.dtype)) if bias else x


@converts("native_layer_norm")
def _layer_norm(
    call: Call,
    x: Value,
    shape: Sequence[Index],
    weight: Value | None,
    bias: Value | None,
    epsilon: Operand,
) -> list[Value]:
    standard, *statistics = _standardise(x, len(x.shape) - len(shape), epsilon)
    return [_affine(standard, weight, bias), *statistics]


@converts("native_group_norm")
def _group_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Index,
    channels: Index,
    pixels: Index,
    groups: int,
    epsilon: Operand,
) -> list[Value]:
    grouped = ops.reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    standard, *statistics = _standardise(grouped, 2, epsilon)
    # All that follows keeps the groups' axes, so that it joins their kernel.
    by_channel = [*grouped.shape[1:3], *[1] * (len(x.shape) - 2)]
    weight, bias = (v and ops.reshape(v, by_channel) for v in (weight, bias))
    result = ops.reshape(ops.cast(_affine(standard, weight, bias), call.dtype), x.shape)
    return [result, *(ops.reshape(value, grouped.shape[:2]) for value in statistics)]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: Operand,
    epsilon: Operand,
) -> list[Value]:
    x, mean, variance = (ops.cast(v, x.dtype.accumulator) for v in (x, mean, variance))
    epsilon = typed(epsilon, x.dtype)
    result = ops.batch_norm(x, mean, variance, epsilon, weight, bias, fold_mean=True)  # as in ATen
    if call.shapes[1] == (0,):
        return [result, filled([0], 0, x.dtype), filled([0], 0, x.dtype)]
    return [result, mean, _inverse_root(variance, epsilon)]
