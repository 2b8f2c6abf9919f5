"""Layer norms and group norms, with the residual sums and embeddings that come before them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treadle import InputError, ModelError, ops
from treadle.ir import DType, Op, Value, is_equal
from treadle.ops import add, multiply
from treadle.plugins.microsoft._fused import biased

if TYPE_CHECKING:
    from treadle.plugins.onnx.converters import OnnxNode


def _inverse_rms(source: Value, axis: int, epsilon: float) -> Value:
    wide, rank = ops.widen(source), len(source.shape)
    axes = range(ops.normalise_axis(axis, rank), rank)
    mean_square = ops.mean(multiply(wide, wide), axes, keepdims=True)
    return ops.divide(1, ops.elementwise(Op.SQRT, add(mean_square, epsilon)))


def simplified_layer_norm(node: OnnxNode) -> list[Value]:
    axis, epsilon = node.attribute("axis", -1), node.attribute("epsilon", 1e-5)
    stash = node.attribute("stash_type", None)
    (result,) = node.apply(
        "RMSNormalization", node[0], node[1], axis=axis, epsilon=epsilon, stash_type=stash
    )
    return [result, _inverse_rms(node[0], axis, epsilon)]


def _residual_sum(node: OnnxNode, bias: Value | None) -> Value:
    """The bias comes first, so that it joins the product that made the input."""
    return biased(biased(node[0], bias), node[1])


def _skip_layer_norm(node: OnnxNode) -> list[Value]:
    total, epsilon = _residual_sum(node, node.optional(4)), node.attribute("epsilon", 1e-12)
    operands = total, node[2], node.optional(3)
    return [*node.apply("LayerNormalization", *operands, outputs=3, epsilon=epsilon), total]


def _skip_simplified_layer_norm(node: OnnxNode) -> list[Value]:
    total, epsilon = _residual_sum(node, node.optional(3)), node.attribute("epsilon", 1e-12)
    (result,) = node.apply("RMSNormalization", total, node[2], epsilon=epsilon)
    inverse = _inverse_rms(total, -1, epsilon)
    mean = ops.broadcast_to(ops.constant(0, inverse.dtype), inverse.shape)  # none is subtracted
    return [result, mean, inverse, total]


def _embed_layer_norm(node: OnnxNode) -> list[Value]:
    def rows(table: Value, ids: Value, kind: str) -> Value:
        checked = ops.checked_positions(ids, table.shape[0], f"a {kind} id")
        return ops.take_points(table, [checked])

    batch, length = node[0].shape
    if positions := node.optional(8):
        places = rows(node[3], positions, "position")
    else:
        places = ops.slice_axis(node[3], 0, 0, length)
        if not is_equal(places.shape[0], length):
            raise InputError(f"it has embeddings for only {places.shape[0]} positions")
    total = biased(rows(node[2], node[0], "token"), places)
    if node.optional(1) or node.optional(4):
        total = biased(total, rows(node[4], node[1], "segment"))
    epsilon = node.attribute("epsilon", 1e-12)
    (result,) = node.apply("LayerNormalization", total, node[5], node[6], epsilon=epsilon)
    node.attribute("mask_index_type", None)  # says only whether the second output is used
    mask = node.optional(7) or ops.broadcast_to(ops.constant(0, DType.INT32), [batch, 1])
    lengths = ops.reduce(ops.Fold(Op.ADD), ops.cast(ops.equal(mask, 1), DType.INT32), [1])
    return [result, lengths, total]


def _group_norm(node: OnnxNode) -> list[Value]:
    """With a fourth and a fifth input, this is `SkipGroupNorm`."""
    channels_last, rank = node.attribute("channels_last", 1), len(node[0].shape)

    def channels_first(image: Value) -> Value:
        return ops.transpose(image, [0, rank - 1, *range(1, rank - 1)]) if channels_last else image

    def restored(image: Value) -> Value:
        image = ops.cast(image, node[0].dtype)
        return ops.transpose(image, [0, *range(2, rank), 1]) if channels_last else image

    total = channels_first(node[0])
    if skip := node.optional(3):
        by_channel = len(skip.shape) == 2
        skip = ops.expand_dims(skip, range(2, rank)) if by_channel else channels_first(skip)
        total = biased(total, skip)
    if bias := node.optional(4):
        total = biased(total, ops.along_axis(bias, 1, rank))
    wide = ops.widen(total)
    (result,) = node.apply(
        "GroupNormalization",
        wide,
        *(ops.cast(node[k], wide.dtype) for k in (1, 2)),
        num_groups=node.attribute("groups"),
        epsilon=node.attribute("epsilon", 1e-5),
    )
    if (activation := node.attribute("activation")) not in (0, 1):
        raise ModelError(f"activation cannot be {activation}")
    if activation:
        (result,) = node.apply("Swish", result)
    return [restored(result), restored(total)]


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_simplified_layer_norm,
    "EmbedLayerNormalization": _embed_layer_norm,
    "GroupNorm": _group_norm,
    "SkipGroupNorm": _group_norm,
}
