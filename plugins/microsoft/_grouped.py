"""`GroupQueryAttention`: a decoder's attention, with its rotary embedding and its cache.

Each sequence of a batch has a length of its own, and lies at the start of its part of the cache:

    past      p p p . . .      `start` tokens; what follows them is ignored
    present   p p p n n 0      the new tokens go to `start`, and zeros follow

A call whose tokens are all that there is (the first prompt) starts at zero, and has its padding
at the end. Any other call has no padding among its new tokens.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from treadle import InputError, ModelError, ops
from treadle.ir import DType, Index, Op, Value, is_equal, maximum
from treadle.ops import add, bitwise_and, less, less_equal, size_value, subtract, where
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


@attrs.frozen
class _Spans:
    """For each sequence, where its `count` new tokens start and where its last real token is.

    Both have the shape `[batch, 1]`. No sequence is longer than `total`.
    """

    start: Value
    last: Value
    count: Index
    total: Index

    @classmethod
    def of(cls, node: OnnxNode) -> _Spans:
        (batch, count, _), (total,) = node[0].shape, node.extents(6)
        cached = node[3].shape[2] if node.optional(3) else 0
        last = ops.checked_positions(ops.reshape(node[5], [batch, 1]), total, "seqlens_k")
        is_prompt = ops.equal(size_value(count), size_value(total))
        start = where(is_prompt, 0, subtract(last, size_value(count - 1)))
        fits = bitwise_and(less_equal(0, start), less_equal(start, size_value(cached)))
        start = ops.check(start, fits, "seqlens_k does not fit the new tokens and the past keys")
        return cls(start, last, count, total)

    @property
    def positions(self) -> Value:
        """Those of the new tokens, as `[batch, count]`."""
        return add(self.start, ops.arange(self.count))

    def appended(self, past: Value | None, new: Value) -> Value:
        """The cache after this call. It keeps its length if it has room for `total` tokens."""
        cached = past.shape[2] if past else 0
        length = maximum(self.total, cached)
        token = subtract(ops.arange(length), self.start)
        nearest = ops.clip(token, 0, size_value(self.count - 1))
        sequence = ops.expand_dims(ops.arange(new.shape[0]), [1])
        moved = ops.swap_axes(ops.take_points(ops.swap_axes(new, 1, 2), [sequence, nearest]), 1, 2)
        token = ops.expand_dims(token, [1, 3])
        present = where(less(token, size_value(self.count)), moved, 0)
        if past is None:
            return present
        padded = ops.pad(past, [(0, 0), (0, 0), (0, length - cached), (0, 0)])
        return where(less(token, 0), ops.broadcast_to(padded, present.shape), present)


def _unpacked(node: OnnxNode) -> list[Value]:
    heads, key_heads = node.attribute("num_heads"), node.attribute("kv_num_heads")
    if node.optional(1) or node.optional(2):
        if not is_equal(node[0].shape[1], node[1].shape[1]):
            raise InputError("it must have as many new keys as queries")
        return [ops.split_heads(node[k], n) for k, n in enumerate((heads, key_heads, key_heads))]
    packed = ops.split_heads(node[0], heads + 2 * key_heads)
    cuts = (0, heads, heads + key_heads, None)
    return [ops.slice_axis(packed, 1, cuts[k], cuts[k + 1]) for k in range(3)]


def _normalised(node: OnnxNode, queries: Value, keys: Value) -> list[Value]:
    """Queries and keys after the RMS norm of each head, if the node has weights for one."""
    shared = node.attribute("qk_norm_epsilon", 1e-6)
    epsilons = [node.attribute(f"{letter}_norm_epsilon", shared) for letter in "qk"]
    if not (node.optional(14) or node.optional(15)):
        return [queries, keys]
    return [
        node.apply("RMSNormalization", heads, node[14 + k], epsilon=epsilons[k])[0]
        for k, heads in enumerate((queries, keys))
    ]


def _rotation(node: OnnxNode, spans: _Spans) -> Rotation | None:
    interleaved = bool(node.attribute("rotary_interleaved", 0))
    if not node.attribute("do_rotary", 0):
        return None
    positions = spans.positions
    if given := node.optional(9):
        # In the first prompt only the first id counts, and the others follow it.
        first = ops.slice_axis(ops.reshape(given, [-1]), 0, None, 1)
        is_prompt = ops.equal(size_value(spans.count), size_value(spans.total))
        positions = where(is_prompt, add(positions, first), given)
    return Rotation.from_tables(node[7], node[8], positions, interleaved)


def _visible(node: OnnxNode, spans: _Spans, scores: Value) -> Value:
    """The scores after masking. A query in the padding sees what the last real one sees."""
    causal, window = node.attribute("causal", 1), node.attribute("local_window_size", -1)
    if window == 0 or (window > 0 and not causal):
        raise ModelError("local_window_size must be -1, or positive and with causal attention")
    last = ops.elementwise(Op.MIN, spans.positions, spans.last) if causal else spans.last
    # The kernel tests each score, and a vector holds twice as many int32 as int64.
    last = ops.expand_dims(ops.cast(last, DType.INT32), [1, 3])
    key = ops.cast(ops.arange(scores.shape[3]), DType.INT32)
    tests = [less_equal(key, last)]
    if window > 0:
        tests.append(less(subtract(last, window), key))
    for test in tests:
        scores = where(ops.broadcast_to(test, scores.shape), scores, -math.inf)
    return scores


def _sinks(node: OnnxNode) -> Value | None:
    """For each head, a score that takes its share of the softmax and has no value."""
    smooth = node.attribute("smooth_softmax", -1) == 1
    return node.optional(11) or (ops.constant([0], node[0].dtype) if smooth else None)


def _with_zero_row(source: Value, axis: int) -> Value:
    return ops.pad(source, [(0, int(k == axis)) for k in range(len(source.shape))])


def _group_query_attention(node: OnnxNode) -> list[Value]:
    refuse_inputs(node, k_scale=12, v_scale=13, query_seqlens=16)
    refuse_attributes(node, k_quant_type="NONE", v_quant_type="NONE", kv_cache_bit_width=0)
    refuse_attributes(node, sliding_window_cache=0, qk_output=0)
    if bool(node.optional(3)) != bool(node.optional(4)):
        raise ModelError("it must have both past keys and past values, or neither")
    (queries, keys, values), spans = _unpacked(node), _Spans.of(node)
    queries, keys = _normalised(node, queries, keys)
    if rotate := _rotation(node, spans):
        queries, keys = rotate(queries), rotate(keys)
    present = [spans.appended(node.optional(3), keys), spans.appended(node.optional(4), values)]

    def used(source: Value) -> Value:
        shape = (*source.shape[:2], spans.total, source.shape[3])
        return ops.view(source, shape, lambda at: at)

    (keys, values), bias, sinks = map(used, present), node.optional(10), _sinks(node)
    if bias:
        bias = ops.slice_axis(bias, 3, None, spans.total)
    if sinks:  # one more key, whose score is replaced below
        keys, values = _with_zero_row(keys, 2), _with_zero_row(values, 2)
        bias = bias and _with_zero_row(bias, 3)
    scores = scaled_scores(node, queries, keys)
    if (cap := node.attribute("softcap", 0)) > 0:
        scores = ops.multiply(ops.elementwise(Op.TANH, ops.divide(scores, cap)), cap)
    scores = _visible(node, spans, with_bias(scores, bias))
    if sinks:
        is_key = less(ops.arange(spans.total + 1), size_value(spans.total))
        scores = where(is_key, scores, ops.along_axis(ops.cast(sinks, scores.dtype), 1, 4))
    return [ops.merge_heads(weighted(softmax(scores), values)), *present]


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {"GroupQueryAttention": _group_query_attention}
