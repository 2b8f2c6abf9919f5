"""ATen's matrix products, softmaxes and norms."""

import functools
import math
from collections.abc import Sequence
from string import ascii_letters
from typing import Any

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Op, Value
from treadle.ops import add, divide, elementwise, equal, multiply, where
from treadle.plugins.torch._ops._formulas import (
    Operand,
    Table,
    filled,
    ranked,
    scaled,
    typed,
    widened,
)
from treadle.plugins.torch._steps import Call

converts = Table()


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


@converts("addbmm")
def _add_products(
    call: Call, bias: Value, left: Value, right: Value, beta: Operand, alpha: Operand
) -> Value:
    """The sum over the batch joins the sum within each product."""
    (count, height, depth), width = left.shape, right.shape[-1]
    left = ops.reshape(ops.swap_axes(left, 0, 1), [height, count * depth])
    return _add_product(call, bias, left, ops.reshape(right, [count * depth, width]), beta, alpha)


@converts("_trilinear")
def _trilinear(call: Call, a: Value, b: Value, c: Value, *axes: Any) -> Value:
    """`bilinear` and its gradients: three tensors get new axes, and their product is summed.

    As in ATen, one axis is a loop, or the product of the first two would be too large to keep.
    """
    *added, summed, looped = axes
    factors = [ops.widen(ops.expand_dims(x, new)) for x, new in zip((a, b, c), added, strict=True)]
    shape = ops.broadcast_shapes(*(x.shape for x in factors))
    summed, looped = ops.normalise_axes(summed, len(shape)), ops.normalise_axis(looped, len(shape))
    kept = [axis for axis in range(len(shape)) if axis not in summed]
    if 0 in shape:
        return filled([shape[axis] for axis in kept], 0, call.dtype)
    labels = [[k for k, n in enumerate(x.shape) if k != looped and n != 1] for x in factors]
    row = [axis for axis in kept if axis != looped]
    spelled = [
        "".join(ascii_letters[k] for k in own)
        for own in (*labels, [k for k in row if shape[k] != 1])
    ]

    def at(trip: Index, x: Value, own: list[int]) -> Value:
        def locate(places: Sequence[Index]) -> list[Index]:
            known = {**dict(zip(own, places, strict=True)), looped: trip}
            return [0 if n == 1 else known[k] for k, n in enumerate(x.shape)]

        return ops.view(x, [x.shape[k] for k in own], locate)

    def step(trip: Index, *so_far: Value) -> list[Value]:
        slices = [at(trip, x, own) for x, own in zip(factors, labels, strict=True)]
        term = ops.einsum(f"{','.join(spelled[:3])}->{spelled[3]}", slices)
        return [functools.reduce(add, so_far, ops.reshape(term, [shape[k] for k in row]))]

    if looped in summed:
        zeros = filled([shape[k] for k in row], 0, call.dtype.accumulator)
        return ops.loop(step, [zeros], trips=shape[looped])[0]
    (rows,) = ops.loop(step, [], trips=shape[looped])
    return ops.transpose(rows, [[looped, *row].index(axis) for axis in kept])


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
