"""ONNX's matrix products, reductions, norms and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from treadle import ModelError, UnsupportedError, ops
from treadle.ir import DType, Op, Value
from treadle.ops import elementwise
from treadle.plugins.onnx._node import OnnxNode


def _scaled(value: Value, factor: float) -> Value:
    if factor != 1 and value.dtype.kind != "f":
        raise UnsupportedError(f"scaling {value.dtype} is not supported")
    return value if factor == 1 else elementwise(Op.MUL, value, factor)


def _swapped(matrix: Value) -> Value:
    order = list(range(len(matrix.shape)))
    return ops.transpose(matrix, order[:-2] + order[-2:][::-1])


def _gemm(node: OnnxNode) -> Value:
    a = _swapped(node[0]) if node.attribute("transA", 0) else node[0]
    b = _swapped(node[1]) if node.attribute("transB", 0) else node[1]
    result, beta = _scaled(ops.matmul(a, b), node.attribute("alpha", 1)), node.attribute("beta", 1)
    if (bias := node.optional(2)) is None or beta == 0:
        return result
    return elementwise(Op.ADD, result, ops.broadcast_to(_scaled(bias, beta), result.shape))


def _reduce(op: Op | None, node: OnnxNode) -> Value:
    """`op` None is the mean."""
    source, keepdims = node[0], bool(node.attribute("keepdims", 1))
    axes, skip = node.integers(1, "axes"), node.attribute("noop_with_empty_axes", 0)
    chosen = ops.normalise_axes(axes or range(0 if skip else len(source.shape)), len(source.shape))
    if op is None:
        if source.dtype.kind != "f":
            raise UnsupportedError(f"a mean of {source.dtype} is not supported")
        return ops.mean(source, chosen, keepdims)
    if source.dtype is DType.BOOL:
        op = Op.OR if op is Op.MAX else Op.AND
    return ops.reduce(ops.Fold(op), source, chosen, keepdims)


def _trailing_axes(source: Value, axis: int) -> tuple[int, ...]:
    return tuple(range(ops.normalise_axis(axis, len(source.shape)), len(source.shape)))


def _softmax(node: OnnxNode) -> Value:
    axes = _trailing_axes(node[0], node.attribute("axis", -1 if node.opset >= 13 else 1))
    return ops.Softmax(node[0], axes[:1] if node.opset >= 13 else axes).output()


def _layer_norm(node: OnnxNode) -> Value:
    source, axes = node[0], _trailing_axes(node[0], node.attribute("axis", -1))
    if node.attribute("stash_type", 1) != 1 and source.dtype is not DType.FLOAT64:
        raise UnsupportedError("only a stash_type of float32 is supported")
    epsilon = ops.constant(node.attribute("epsilon", 1e-5), source.dtype)
    result = elementwise(Op.MUL, ops.Standardise(source, epsilon, axes).output(), node[1])
    return elementwise(Op.ADD, result, bias) if (bias := node.optional(2)) else result


def _gelu(node: OnnxNode) -> Value:
    x, form = node[0], node.attribute("approximate", "none")
    if form == "none":
        curve = elementwise(Op.ERF, _scaled(x, math.sqrt(0.5)))
    elif form == "tanh":
        inner = elementwise(Op.ADD, x, _scaled(ops.integer_power(x, 3), 0.044715))
        curve = elementwise(Op.TANH, _scaled(inner, math.sqrt(2 / math.pi)))
    else:
        raise ModelError(f"approximate cannot be {form!r}")
    return elementwise(Op.MUL, _scaled(x, 0.5), elementwise(Op.ADD, curve, 1))


def _sigmoid(node: OnnxNode) -> Value:
    decay = elementwise(Op.EXP, elementwise(Op.NEG, node[0]))
    return elementwise(Op.DIV, 1, elementwise(Op.ADD, decay, 1))


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "MatMul": lambda node: ops.matmul(node[0], node[1]),
    "Gemm": _gemm,
    "ReduceSum": functools.partial(_reduce, Op.ADD),
    "ReduceProd": functools.partial(_reduce, Op.MUL),
    "ReduceMin": functools.partial(_reduce, Op.MIN),
    "ReduceMax": functools.partial(_reduce, Op.MAX),
    "ReduceMean": functools.partial(_reduce, None),
    "Softmax": _softmax,
    "LayerNormalization": _layer_norm,
    "Relu": lambda node: elementwise(Op.MAX, node[0], 0),
    "Sigmoid": _sigmoid,
    "Gelu": _gelu,
}
