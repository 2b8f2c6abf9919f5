"""ONNX's attention ops, spelled so that they become one kernel.

The standard's own definition zeroes fully masked rows between the softmax and the last product,
which would keep the two apart. Here that happens afterwards.
"""

import math

from treadle import InputError, ModelError, ops
from treadle.ir import DType, Op, Value, is_less, specialise
from treadle.ops import add, divide, elementwise, equal, less, multiply, subtract, where
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._ops._formulas import Converters, dtype_of
from treadle.plugins.onnx._ops._positions import checked_lengths


def _by_head(source: Value, heads: int | None) -> Value:
    if len(source.shape) == 4:
        return source
    if len(source.shape) != 3 or not heads:
        raise InputError("an operand must have rank 4, or rank 3 and a given number of heads")
    return ops.split_heads(source, heads)


def _repeat_heads(source: Value, queries: Value) -> Value:
    return ops.repeat_heads(ops.widen(source), queries.shape[1])


def _scores(node: OnnxNode, queries: Value, keys: Value) -> Value:
    """The standard scales queries and keys before their product, which might otherwise overflow.

    Scaling the queries alone has the same effect, and spares a pass over a long cache of keys.
    """
    scale = node.attribute("scale", 1 / math.sqrt(specialise(queries.shape[3]) or 1))
    columns = ops.swap_axes(_repeat_heads(keys, queries))
    # Products of float16 are far from the limit of float32, in which they are formed.
    if abs(scale) < 1 and queries.dtype is not DType.FLOAT16:
        return ops.matmul(multiply(ops.widen(queries), scale), columns)
    return multiply(ops.matmul(ops.widen(queries), columns), scale)


def _in_softmax_precision(node: OnnxNode, scores: Value) -> Value:
    """Never less than float32."""
    number = node.attribute("softmax_precision", None)
    return ops.cast(scores, DType.FLOAT64) if number and dtype_of(number).itemsize == 8 else scores


def _bounds(node: OnnxNode, scores: Value) -> tuple[list[Value], bool]:
    """The conditions on positions, and whether they can leave a query with no key."""
    count, length = scores.shape[2:]
    past, lengths = node.optional(4), node.optional(6)
    lengths = lengths and checked_lengths(lengths, length, "nonpad_kv_seqlen of Attention")
    if past and lengths:
        raise ModelError("it cannot have both past keys and nonpad_kv_seqlen")
    left, right = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    if node.attribute("is_causal", 0):
        right = 0
    key, tests = ops.arange(length), []

    def query(shift: int) -> Value:
        places = ops.along_axis(ops.arange(count, shift + (past.shape[2] if past else 0)), 2, 4)
        return (
            add(places, subtract(ops.along_axis(lengths, 0, 4), ops.size_value(count)))
            if lengths
            else places
        )

    if left >= 0:
        tests.append(ops.less_equal(query(-left), key))
    if right >= 0:
        tests.append(ops.less_equal(key, query(right)))
    if lengths:
        tests.append(less(key, ops.along_axis(lengths, 0, 4)))
    return tests, left >= 0 or lengths is not None


def _masked(node: OnnxNode, scores: Value) -> tuple[Value, Value | None]:
    """The scores after masking, and which queries have no key left, if any might."""
    (tests, may_empty), mask = _bounds(node, scores), node.optional(3)
    bias = ops.constant([0], scores.dtype)
    if mask:
        mask = ops.cast(mask, scores.dtype) if mask.dtype.kind in "iu" else mask
        blocked = ops.constant(False if mask.dtype is DType.BOOL else -math.inf, mask.dtype)
        # Before opset 24, a mask of one key broadcasts.
        if node.opset >= 24 and mask.shape and is_less(mask.shape[-1], scores.shape[3]):
            short = scores.shape[3] - mask.shape[-1]
            mask = ops.pad(mask, [(0, 0)] * (len(mask.shape) - 1) + [(0, short)], fill=blocked)
        if mask.dtype is DType.BOOL:
            tests.append(mask)
        else:
            bias = ops.cast(mask, scores.dtype)
            scores = add(scores, ops.broadcast_to(bias, scores.shape))
    for test in tests:
        scores = where(ops.broadcast_to(test, scores.shape), scores, -math.inf)
        bias = where(test, bias, -math.inf)
    if not (mask or may_empty):
        return scores, None
    return scores, equal(ops.reduce(ops.Fold(Op.MAX), bias, [-1], keepdims=True), -math.inf)


def _attention(node: OnnxNode) -> list[Value]:
    heads, key_heads = node.attribute("q_num_heads", None), node.attribute("kv_num_heads", None)
    queries, keys, values = map(
        _by_head, (node[0], node[1], node[2]), (heads, key_heads, key_heads)
    )
    if node.optional(4) or node.optional(5):
        keys, values = ops.concatenate([node[4], keys], 2), ops.concatenate([node[5], values], 2)
    capped = scores = _scores(node, queries, keys)
    if (cap := node.attribute("softcap", 0)) > 0:
        capped = multiply(elementwise(Op.TANH, divide(scores, cap)), cap)
    masked, empty = _masked(node, capped)
    weights = ops.Softmax(_in_softmax_precision(node, masked), (3,)).output()
    wide = _repeat_heads(values, queries)
    result = ops.matmul(ops.cast(weights, wide.dtype), wide)
    if empty:
        result, weights = where(empty, 0, result), where(empty, 0, weights)
    if len(node[0].shape) == 3:
        result = ops.merge_heads(result)
    stages, stage = (scores, capped, masked, weights), node.attribute("qk_matmul_output_mode", 0)
    if stage not in range(len(stages)):
        raise ModelError(f"qk_matmul_output_mode cannot be {stage}")
    return [ops.cast(result, queries.dtype), keys, values, ops.cast(stages[stage], queries.dtype)]


def _flex_attention(node: OnnxNode) -> Value:
    queries, keys, values = (_by_head(node[k], None) for k in range(3))
    precision = node.attribute("softmax_precision", None)
    dtype = dtype_of(precision) if precision else queries.dtype.accumulator

    def modified(name: str, source: Value) -> Value:
        body = node.attribute(name, None)
        return body(source)[0] if body else source

    scores = modified("score_mod", ops.cast(_scores(node, queries, keys), dtype))
    weights = modified("prob_mod", ops.Softmax(scores, (3,)).output())
    wide = _repeat_heads(values, queries)
    return ops.cast(ops.matmul(ops.cast(weights, wide.dtype), wide), queries.dtype)


CONVERTERS: Converters = {"Attention": _attention, "ai.onnx.preview.FlexAttention": _flex_attention}
