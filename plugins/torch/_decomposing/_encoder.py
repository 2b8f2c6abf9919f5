"""Spell out the fused ops that `nn.TransformerEncoderLayer` and its attention use in inference."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

aten = torch.ops.aten

KEY_PADDING = 1  # the `mask_type` of a mask with one row for each sequence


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
        return query.new_empty(query.shape), query.new_empty(0)
    batch, length, depth = query.shape[0], query.shape[1], width // heads

    def by_head(x: Tensor) -> Tensor:
        split = x.view(batch, length, heads, depth).transpose(1, 2)
        return split.reshape(batch * heads, length, depth)

    inputs = zip((query, key, value), qkv_weight.split(width), qkv_bias.split(width), strict=True)
    queries, keys, values = (by_head(linear(*projection)) for projection in inputs)
    scores = torch.bmm(queries * (1 / math.sqrt(depth)), keys.transpose(1, 2))
    scores = scores.view(batch, heads, length, length)
    if mask is not None:
        if mask_type == KEY_PADDING and mask.ndim == 2:
            mask = mask[:, None, None, :]
        # The fused op does not add a mask of floats: any number but zero hides its key.
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = aten._softmax(scores, -1, False)
    mixed = torch.bmm(weights.view(batch * heads, length, length), values)
    joined = mixed.view(batch, heads, length, depth).transpose(1, 2).reshape(batch, length, width)
    result = linear(joined, out_weight, out_bias)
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
        hidden = linear(x, up_weight, up_bias)
        return linear(aten.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    blocks = (attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)
    for block, weight, bias in blocks:
        change = block(torch.layer_norm(x, [width], weight, bias, epsilon) if norm_first else x)
        x = (change + x).to(change.dtype)  # autocast may have narrowed it
        if not norm_first:
            x = torch.layer_norm(x, [width], weight, bias, epsilon)
    return x


def encoder_ops() -> dict[Any, Callable[..., Any]]:
    return {
        aten._native_multi_head_attention.default: _attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }
