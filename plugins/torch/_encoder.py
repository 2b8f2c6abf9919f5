"""Decompose the fused ops that `nn.TransformerEncoderLayer` and its attention use in inference.

torch runs decompositions after it has removed writes from the graph, so these call no op that is
itself made of in-place ones, as `linear` and `matmul` may be.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_KEY_PADDING = 1  # the `mask_type` of a mask with one row for each sequence


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2])
    return torch.addmm(bias, rows, weight.t()).view(*x.shape[:2], weight.shape[0])


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if query.numel() == 0:
        return NotImplemented
    batch, length, depth = *query.shape[:2], width // heads

    def by_head(x: Tensor) -> Tensor:
        split = x.view(batch, length, heads, depth).transpose(1, 2)
        return split.reshape(batch * heads, length, depth)

    inputs = zip((query, key, value), qkv_weight.split(width), qkv_bias.split(width), strict=True)
    queries, keys, values = (by_head(_linear(*projection)) for projection in inputs)
    scores = torch.bmm(queries * (1 / math.sqrt(depth)), keys.transpose(1, 2))
    scores = scores.view(batch, heads, length, length)
    if mask is not None:
        if mask_type == _KEY_PADDING and mask.ndim == 2:
            mask = mask[:, None, None, :]
        # The fused op does not add a mask of floats: any number but zero hides its key.
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = aten._softmax(scores, -1, False)
    mixed = torch.bmm(weights.view(batch * heads, length, length), values)
    joined = mixed.view(batch, heads, length, depth).transpose(1, 2).reshape(batch, length, width)
    result = _linear(joined, out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    return result, weights.mean(1) if average_weights else weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    if x.numel() == 0:
        return x.clone()

    def attend(x: Tensor) -> Any:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = _linear(x, up_weight, up_bias)
        return _linear(aten.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    blocks = (attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)
    for block, weight, bias in blocks:
        if norm_first:
            x = block(aten.native_layer_norm(x, [width], weight, bias, epsilon)[0]) + x
        else:
            x = aten.native_layer_norm(block(x) + x, [width], weight, bias, epsilon)[0]
    return x


def encoder_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        aten._native_multi_head_attention.default: _attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }
