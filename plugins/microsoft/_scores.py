"""The two ends of every attention op, spelled so that what lies between them is one kernel.

Queries, keys and values are `[batch, heads, length, width]`. Only maps may change the scores.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle import UnsupportedError, ops
from treadle.ir import Value, specialise

if TYPE_CHECKING:
    from treadle.plugins.onnx.converters import OnnxNode


def scaled_scores(node: OnnxNode, queries: Value, keys: Value) -> Value:
    scale = node.attribute("scale", 0) or 1 / math.sqrt(specialise(queries.shape[3]))
    columns = ops.swap_axes(ops.repeat_heads(ops.widen(keys), queries.shape[1]))
    return ops.multiply(ops.matmul(ops.widen(queries), columns), scale)


def with_bias(scores: Value, bias: Value | None) -> Value:
    if bias is None:
        return scores
    return ops.add(scores, ops.broadcast_to(ops.cast(bias, scores.dtype), scores.shape))


def softmax(scores: Value) -> Value:
    return ops.Softmax(scores, (3,)).output()


def weighted(weights: Value, values: Value) -> Value:
    wide = ops.repeat_heads(ops.widen(values), weights.shape[1])
    return ops.cast(ops.matmul(weights, wide), values.dtype)


def refuse_inputs(node: OnnxNode, **positions: int) -> None:
    """Refuse, by its name, any of these inputs that the node has."""
    for name, position in positions.items():
        if node.optional(position):
            raise UnsupportedError(f"the input {name!r} is not supported")


def refuse_attributes(node: OnnxNode, **defaults: int | str) -> None:
    """Refuse, by its name, any of these attributes that is not at its default."""
    for name, default in defaults.items():
        if (value := node.attribute(name, default)) != default:
            raise UnsupportedError(f"{name}={value!r} is not supported")
