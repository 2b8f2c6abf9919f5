"""Activations, and the products and convolutions that ONNX Runtime's optimiser merges with them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import Op, Value, is_equal
from treadle.ops import add, multiply

if TYPE_CHECKING:
    from treadle.plugins.onnx.converters import OnnxNode

# The activations that a fused op may name, with their attributes in the order of its parameters.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


def biased(source: Value, bias: Value | None) -> Value:
    """The source plus an optional bias, which may not make it larger."""
    return add(source, ops.broadcast_to(bias, source.shape)) if bias else source


def _passed_on(node: OnnxNode, names: Sequence[str]) -> dict[str, Any]:
    return {name: node.attribute(name, None) for name in names}


def _activated(node: OnnxNode, source: Value, name: str, attributes: dict[str, Any]) -> Value:
    if name not in _PARAMETERS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    return node.apply(name, source, **attributes)[0]


def _gelu(node: OnnxNode, approximate: bool) -> Value:
    return ops.gelu(biased(node[0], node.optional(1)), approximate=approximate)


def _quick_gelu(node: OnnxNode) -> Value:
    return node.apply("Swish", node[0], alpha=node.attribute("alpha", 1.702))[0]


def _bias_split_gelu(node: OnnxNode) -> Value:
    source, width = biased(node[0], node[1]), node[0].shape[-1]
    if not is_equal(width % 2, 0):
        raise InputError("its last axis must have an even length")
    left = ops.slice_axis(source, -1, None, width // 2)
    return multiply(left, ops.gelu(ops.slice_axis(source, -1, width // 2, None)))


def _bias_softmax(node: OnnxNode) -> Value:
    """The rows of the bias repeat, each in turn (an inner broadcast) or all together."""
    shape = node[0].shape
    axis = ops.normalise_axis(node.attribute("axis", 1), len(shape))
    bias = ops.reshape(node[1], [-1, *shape[axis:]])
    if node.attribute("is_inner_broadcast"):
        layout, bias = [bias.shape[0], -1], ops.expand_dims(bias, [1])
    else:
        layout = [-1, bias.shape[0]]
    scores = biased(ops.reshape(node[0], [*layout, *shape[axis:]]), bias)
    return ops.Softmax(ops.reshape(scores, shape), tuple(range(axis, len(shape)))).output()


def _matmul(node: OnnxNode) -> Value:
    def operand(position: int, letter: str) -> Value:
        value, rank = node[position], len(node[position].shape)
        if node.attribute(f"transBatch{letter}", 0):  # its rows come before its batch axes
            value = ops.transpose(value, [*range(1, rank - 1), 0, rank - 1])
        return ops.swap_axes(value) if node.attribute(f"trans{letter}", 0) and rank > 1 else value

    left, right, alpha = operand(0, "A"), operand(1, "B"), node.attribute("alpha", 1)
    if alpha == 1:
        return ops.matmul(left, right)
    # A product of 16-bit floats may overflow until it is scaled.
    return ops.cast(multiply(ops.matmul(ops.widen(left), ops.widen(right)), alpha), left.dtype)


def _gemm(node: OnnxNode) -> Value:
    attributes = _passed_on(node, ("alpha", "beta", "transA", "transB"))
    (result,) = node.apply("Gemm", *node.inputs, **attributes)
    if not (name := node.attribute("activation", "")):
        return result
    given = {key: node.attribute(f"activation_{key}", None) for key in _PARAMETERS.get(name, ())}
    return _activated(node, result, name, given)


def _gemm_fast_gelu(node: OnnxNode) -> Value:
    return ops.gelu(biased(ops.matmul(node[0], node[1]), node.optional(2)), approximate=True)


def _conv(node: OnnxNode) -> Value:
    (result,) = node.apply("Conv", *node.inputs[:3], **_passed_on(node, _WINDOW))
    result = biased(result, node.optional(3))
    name, numbers = node.attribute("activation", ""), node.attribute("activation_params", [])
    if name == "Clip":
        low, high = numbers
        return ops.clip(result, low, high)
    if name in _PARAMETERS and len(numbers) > len(_PARAMETERS[name]):
        raise ModelError(f"{name} cannot have the activation_params {numbers}")
    given = dict(zip(_PARAMETERS.get(name, ()), numbers, strict=False))
    return _activated(node, result, name, given) if name else result


def _channels_last_conv(node: OnnxNode) -> Value:
    rank = len(node[0].shape)
    image, weights = (ops.transpose(node[k], [0, rank - 1, *range(1, rank - 1)]) for k in (0, 1))
    (result,) = node.apply("Conv", image, weights, node.optional(2), **_passed_on(node, _WINDOW))
    return ops.transpose(result, [0, *range(2, rank), 1])


def _distances(node: OnnxNode) -> Value:
    """What scikit-learn's converter writes for nearest neighbours and Gaussian processes."""
    metric = node.attribute("metric", "sqeuclidean")
    if metric not in ("euclidean", "sqeuclidean"):
        raise UnsupportedError(f"the metric {metric!r} is not supported")
    offsets = ops.subtract(ops.expand_dims(node[0], [1]), node[1])
    squares = ops.reduce(ops.Fold(Op.ADD), multiply(offsets, offsets), [2])
    return ops.elementwise(Op.SQRT, squares) if metric == "euclidean" else squares


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Gelu": lambda node: ops.gelu(node[0]),
    "BiasGelu": functools.partial(_gelu, approximate=False),
    "FastGelu": functools.partial(_gelu, approximate=True),
    "QuickGelu": _quick_gelu,
    "BiasSplitGelu": _bias_split_gelu,
    "BiasAdd": lambda node: biased(biased(node[0], node[1]), node[2]),
    "BiasSoftmax": _bias_softmax,
    "FusedMatMul": _matmul,
    "TransposeMatMul": _matmul,
    "FusedGemm": _gemm,
    "GemmFastGelu": _gemm_fast_gelu,
    "FusedConv": _conv,
    "NhwcConv": _channels_last_conv,
    "CDist": _distances,
}
