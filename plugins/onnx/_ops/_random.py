"""ONNX's ops that draw random numbers."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from treadle import InputError, ModelError, ops
from treadle.ir import DType, Index, Op, Value, expect_at_most
from treadle.ops import add, elementwise, less, multiply, subtract, where
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._ops._formulas import Converters, dtype_of


def _uniform(node: OnnxNode, shape: Sequence[Index], dtype: DType) -> Value:
    return ops.random_uniform(*node.random_stream(node.attribute("seed", None)), shape, dtype)


def _between(node: OnnxNode, shape: Sequence[Index], dtype: DType) -> Value:
    low, high = node.attribute("low", 0.0), node.attribute("high", 1.0)
    return add(multiply(ops.widen(_uniform(node, shape, dtype)), high - low), low)


def _normal(node: OnnxNode, shape: Sequence[Index], dtype: DType) -> Value:
    stream = node.random_stream(node.attribute("seed", None))
    standard = ops.random_normal(*stream, shape, dtype.accumulator)
    return add(multiply(standard, node.attribute("scale", 1.0)), node.attribute("mean", 0.0))


def _dtype(node: OnnxNode, default: DType) -> DType:
    number = node.attribute("dtype", None)
    return default if number is None else dtype_of(number)


_Draw = Callable[[OnnxNode, Sequence[Index], DType], Value]


def _of_shape(draw: _Draw, node: OnnxNode) -> Value:
    dtype, shape = _dtype(node, DType.FLOAT32), node.attribute("shape")
    if any(extent < 0 for extent in shape):
        raise ModelError("an extent is negative")
    return ops.cast(draw(node, shape, dtype), dtype)


def _like(draw: _Draw, node: OnnxNode) -> Value:
    dtype = _dtype(node, node[0].dtype)
    return ops.cast(draw(node, node[0].shape, dtype), dtype)


def _bernoulli(node: OnnxNode) -> Value:
    chances = ops.widen(node[0])
    hits = less(_uniform(node, chances.shape, chances.dtype), chances)
    return ops.cast(hits, _dtype(node, node[0].dtype))


def _multinomial(node: OnnxNode) -> Value:
    """A sample is the number of classes whose cumulative weight its draw has reached."""
    logits, problem = ops.cast(node[0], DType.FLOAT64), "it takes a matrix with at least one class"
    if len(logits.shape) != 2 or not expect_at_most(1, logits.shape[1], problem):
        raise InputError(problem)
    peak = ops.reduce(ops.Fold(Op.MAX), logits, [1], keepdims=True)
    totals = ops.scan(ops.Fold(Op.ADD), elementwise(Op.EXP, subtract(logits, peak)), 1)
    shape = logits.shape[0], node.attribute("sample_size", 1)
    whole = ops.expand_dims(ops.take_one(totals, 1, -1), [1])
    draws = multiply(_uniform(node, shape, DType.FLOAT64), whole)
    reached = ops.less_equal(ops.expand_dims(totals, [1]), ops.expand_dims(draws, [2]))
    classes = ops.reduce(ops.Fold(Op.ADD), ops.cast(reached, DType.INT64), [2])
    return ops.cast(classes, _dtype(node, DType.INT32))


def _dropout(node: OnnxNode) -> list[Value]:
    source = node[0]
    node.attribute("ratio", None)  # of opsets that have no training mode
    (is_training,) = node.numbers(2) if node.optional(2) else [False]
    if is_training is False:
        node.attribute("seed", None)
        ones = np.ones((), bool if node.opset >= 10 else source.dtype.numpy)
        return [source, ops.broadcast_to(ops.constant(ones), source.shape)]
    wide = ops.widen(source)
    given = ops.cast(ops.reshape(node.optional(1) or ops.constant(0.5), []), wide.dtype)
    ratio = where(ops.reshape(node[2], []), given, 0)
    is_valid = ops.bitwise_and(ops.less_equal(0, ratio), less(ratio, 1))
    ratio = ops.check(ratio, is_valid, "the ratio of a Dropout must be at least 0 and below 1")
    kept = ops.less_equal(ratio, _uniform(node, source.shape, wide.dtype))
    scale = where(kept, ops.divide(1, subtract(1, ratio)), 0)
    return [ops.cast(multiply(wide, scale), source.dtype), kept]


CONVERTERS: Converters = {
    "RandomUniform": functools.partial(_of_shape, _between),
    "RandomUniformLike": functools.partial(_like, _between),
    "RandomNormal": functools.partial(_of_shape, _normal),
    "RandomNormalLike": functools.partial(_like, _normal),
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    "Dropout": _dropout,
}
