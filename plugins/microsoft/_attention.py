"""`Attention`, which includes its input projection, and `MultiHeadAttention`, which does not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle import InputError, ModelError, ops
from treadle.ir import DType, Index, Value, is_equal, is_less, specialise
from treadle.ops import less, less_equal, where
from treadle.plugins.microsoft._fused import biased
from treadle.plugins.microsoft._rotary import Rotation
from treadle.plugins.microsoft._scores import (
    refuse_attributes,
    refuse_inputs,
    scaled_scores,
    softmax,
    weighted,
    with_bias,
)

if TYPE_CHECKING:
    from treadle.plugins.onnx.converters import OnnxNode


def _parts(source: Value, widths: Sequence[Index]) -> list[Value]:
    """The last axis, cut into the parts for queries, keys and values."""
    if not is_equal(sum(widths), source.shape[-1]):
        raise InputError(
            "its weights or its bias do not fit the widths of queries, keys and values"
        )
    return [ops.slice_axis(source, -1, sum(widths[:k]), sum(widths[: k + 1])) for k in range(3)]


def _kept_keys(mask: Value, shape: Sequence[Index]) -> Value:
    """What a padding mask in any of its forms keeps, shaped to broadcast to the scores."""
    batch, _, count, total = shape
    if len(mask.shape) == 4:  # a table for the longest sequence
        rows = ops.slice_axis(mask, 2, total - count, total)
        return less(0, ops.slice_axis(rows, 3, None, total))
    if len(mask.shape) != 1:
        return less(0, ops.expand_dims(mask, [1, 2] if len(mask.shape) == 2 else [1]))

    def bounds(start: Index) -> Value:
        part = ops.slice_axis(mask, 0, start, start + batch)
        return ops.along_axis(ops.cast(part, DType.INT64), 0, 4)

    # The ends come first. Then come the starts, or sums of lengths that add nothing to the ends.
    keys = ops.arange(total)
    if is_equal(mask.shape[0], batch) or is_equal(mask.shape[0], 3 * batch + 2):
        return less(keys, bounds(0))
    if not is_equal(mask.shape[0], 2 * batch):
        raise InputError("a mask of rank 1 must have batch, 2 * batch or 3 * batch + 2 elements")
    return ops.bitwise_and(less(keys, bounds(0)), less_equal(bounds(batch), keys))


def _masked(node: OnnxNode, scores: Value, mask: Value | None, past: Index) -> Value:
    """Padding only lowers a score, by `mask_filter_value`, so no row is left without keys."""
    count, total = scores.shape[2:]
    penalty = ops.constant(node.attribute("mask_filter_value", -10000), scores.dtype)
    if mask:
        scores = with_bias(scores, where(_kept_keys(mask, scores.shape), 0, penalty))
    # A single query sees every key, even if they are more than the past and itself.
    if node.attribute("unidirectional", 0) and (total == past + count or is_less(1, count)):
        earlier = less_equal(ops.arange(total), ops.along_axis(ops.arange(count, past), 2, 4))
        lowest = float(np.finfo(scores.dtype.numpy).min)
        scores = where(ops.broadcast_to(earlier, scores.shape), scores, lowest)
    return scores


def _attention(node: OnnxNode) -> list[Value]:
    refuse_attributes(node, past_present_share_buffer=0)
    refuse_inputs(node, past_sequence_length=6)
    heads, past = node.attribute("num_heads"), node.optional(4)
    widths = node.attribute("qkv_hidden_sizes", None) or [node[1].shape[1] // 3] * 3
    if len(widths) != 3:
        raise ModelError("qkv_hidden_sizes must have three elements")
    projected = biased(ops.matmul(node[0], node[1]), node.optional(2))
    queries, keys, values = (ops.split_heads(part, heads) for part in _parts(projected, widths))
    start, rotated = past.shape[3] if past else 0, node.attribute("rotary_embedding_dim", 0)
    if node.attribute("do_rotary", 0):
        positions = ops.expand_dims(ops.arange(queries.shape[2], start), [0])
        rotate = Rotation.computed(positions, rotated or specialise(queries.shape[3]))
        queries, keys = rotate(queries), rotate(keys)
    if past:
        keys = ops.concatenate([ops.take_one(past, 0, 0), keys], 2)
        values = ops.concatenate([ops.take_one(past, 0, 1), values], 2)
    scores = with_bias(scaled_scores(node, queries, keys), node.optional(5))
    weights = softmax(_masked(node, scores, node.optional(3), start))
    result = ops.merge_heads(weighted(weights, values))
    return [result, ops.stack([keys, values], 0)] if keys.shape == values.shape else [result]


def _unpacked(node: OnnxNode) -> list[Value]:
    """Queries, keys and values by head, from any of the layouts of `MultiHeadAttention`."""
    heads = node.attribute("num_heads")

    def by_head(source: Value) -> list[Value]:
        if len(source.shape) == 5:  # [batch, length, heads, operand, width]
            operands = range(specialise(source.shape[3]))
            return [ops.swap_axes(ops.take_one(source, 3, k), 1, 2) for k in operands]
        return [source if len(source.shape) == 4 else ops.split_heads(source, heads)]

    given = [source for source in node.inputs[:3] if source]
    operands = [part for source in given for part in by_head(source)]
    if len(operands) != 3 or not all(is_equal(part.shape[1], heads) for part in operands):
        raise InputError(f"its inputs must hold queries, keys and values of {heads} heads each")
    if bias := node.optional(3):
        parts = _parts(bias, [heads * operand.shape[3] for operand in operands])
        # Keys and values of rank 4 are a cache, to which their bias has been added.
        for k in range(1 if len(given[-1].shape) == 4 else 3):
            operands[k] = biased(operands[k], ops.reshape(parts[k], [heads, 1, -1]))
    return operands


def _multi_head_attention(node: OnnxNode) -> list[Value]:
    refuse_inputs(node, past_sequence_length=8, cache_indirection=9)
    queries, keys, values = _unpacked(node)
    start = node[6].shape[2] if node.optional(6) else 0
    if node.optional(6) or node.optional(7):
        keys, values = ops.concatenate([node[6], keys], 2), ops.concatenate([node[7], values], 2)
    scores = with_bias(scaled_scores(node, queries, keys), node.optional(5))
    scores = _masked(node, scores, node.optional(4), start)
    result = ops.merge_heads(weighted(softmax(scores), values))
    return [result, keys, values, ops.cast(scores, queries.dtype)]


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
}
