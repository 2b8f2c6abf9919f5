"""A table of ops, and of their gradients, against eager torch.

Converters only build graph IR, so the reference runs them; kernels have tests of their own.
"""

import math

import pytest
import torch
from torch.nn import functional as f
from torch.testing import assert_close

SPECIAL = [0.0, -0.0, 0.5, -1.5, 2.5, -7.0, 1e30, math.inf, -math.inf, math.nan]
LEAST = torch.iinfo(torch.int64).min


def unary(x):
    names = "abs neg sign floor ceil round trunc sqrt rsqrt reciprocal exp expm1 log log1p log2"
    names += " tanh erf atan sigmoid relu isnan isinf signbit logical_not nan_to_num"
    return {name: getattr(torch, name)(x) for name in names.split()}


def binary(a, b):
    names = "add sub mul div maximum minimum fmax fmod copysign atan2 eq lt ge logical_xor"
    return {name: getattr(torch, name)(a, b) for name in names.split()}


def integers(a, b):
    rounded = [torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc")]
    return *rounded, a % b, a.fmod(b), a / b, a**3, a & b, ~a, a >> 1, a.clamp(-2, 3)


def promotion(small, half, flags, single):
    return (
        (small + 250, small * 1.5, small > 2.5, small + single, small.sum(), small.cumsum(0)),
        (half * single, half + small, half.bfloat16() + half, half.sum(), half.to(torch.int32)),
        (flags + flags, flags * 2, flags.sum(), flags.any(), torch.where(flags, 1, half)),
    )


def reductions(x):
    return (
        (x.sum(), x.mean((0, 2), keepdim=True), x.amax(1), x.max(-1), x.argmin(), x.prod(0)),
        (x.var(1), x.std((0, 1), correction=0), x.logsumexp(2), x.norm(dim=1), x.cumsum(1)),
        (x.topk(2), x.sort(1, descending=True), x[:0].sum(0), x[0, 0, 0].softmax(0)),
        (x.median(1), x.nanmedian(), x.kthvalue(2), x.mode(0), torch.isin(x, x[0, 0])),
    )


def moves(x):
    y = x.clone()
    y[:, 1::2] = 3
    y[0].diagonal().mul_(2)
    parts = [x.flip(0, 2), x.roll((1, -2), (1, 2)), x.triu(1), x.repeat(1, 2, 1), x[:, -9:-1], y]
    return (
        (torch.cat(parts, 1), torch.stack(x.unbind(1)), x.split(3, 2)[1] + 1, x[:0].roll(1, 0)),
        (f.pad(x, (2, -1), value=4), f.pad(x, (2, 1), "reflect"), x.unfold(2, 2, 2) + 1),
    )


def indexing(x, at):
    y = x.clone()
    y[at[0], :, -1] = 2
    y[y > 1] = 0
    return (
        (y, x[at - 1], x[at[0], :, at[1]], x.index_select(1, at[0]), f.embedding(at, x[0])),
        (
            x.gather(1, at[None]),
            x.scatter_add(2, at[None], x[:1, :2, :3]),
            x.index_add(0, at[0, :2], x),
        ),
    )


def layers(x, weight):
    norms = f.layer_norm(x, (4,), weight[0]), f.rms_norm(x, (4,)), f.group_norm(x, 3)
    activations = f.gelu(x, approximate="tanh"), f.silu(x), f.leaky_relu(x), f.softplus(x)
    return norms, activations, x.log_softmax(1), x @ weight.T, torch.einsum("bij,bkj->ik", x, x)


def images(x, kernel):
    return (
        f.conv2d(x, kernel, kernel[:, 0, 0, 0], 2, (1, 2), (1, 2), groups=2),
        f.conv_transpose2d(x, kernel, stride=2, padding=1, output_padding=(1, 0)),
        f.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        f.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        f.adaptive_avg_pool2d(x, (3, 4)),
        f.fold(f.unfold(x, (2, 3), (2, 1), 1, (1, 2)), x.shape[2:], (2, 3), (2, 1), 1, (1, 2)),
        f.adaptive_avg_pool2d(x.to(memory_format=torch.channels_last), 1),
    )


def attention(queries, keys, mask):
    attend = f.scaled_dot_product_attention
    return (
        attend(queries, keys, keys * 2, mask, enable_gqa=True),
        attend(queries, keys, keys, is_causal=True, scale=0.3, enable_gqa=True),
        attend(queries[0], keys[0, :1], keys[1, :1, :, :3], mask),
    )


def normal(*shape, gradient=True):
    return torch.randn(shape, requires_grad=gradient)


CASES = {
    unary: lambda: [torch.tensor(SPECIAL)],
    binary: lambda: [torch.tensor(SPECIAL), torch.tensor(SPECIAL[:6] + SPECIAL[7:])[:, None]],
    integers: lambda: [torch.tensor([-7, 7, 0, LEAST + 1]), torch.tensor([[2], [-2], [5]])],
    promotion: lambda: [
        torch.tensor([3, 200, 9], dtype=torch.uint8),
        torch.tensor([0.1, -2.7, 2048], dtype=torch.float16),
        torch.tensor([True, False, True]),
        torch.tensor(0.3, dtype=torch.float64),
    ],
    reductions: lambda: [normal(2, 3, 4, gradient=False)],
    moves: lambda: [normal(2, 3, 4)],
    indexing: lambda: [normal(2, 3, 4), torch.tensor([[1, 0, 1], [0, 0, 1]])],
    layers: lambda: [normal(2, 3, 4), normal(5, 4)],
    images: lambda: [normal(2, 4, 7, 6), normal(4, 2, 3, 2)],
    attention: lambda: [  # the mask leaves its first query no key
        normal(2, 4, 3, 8),
        normal(2, 2, 5, 8),
        torch.ones(3, 5, dtype=torch.bool).tril(-1),
    ],
}


@pytest.mark.parametrize("function", CASES)
def test_ops_and_their_gradients_match_eager(function, compiled):
    arguments = CASES[function]()
    got, expected = compiled(function, backend="reference")(*arguments), function(*arguments)
    assert_close(got, expected, equal_nan=True)
    if leaves := [x for x in arguments if x.requires_grad]:
        got, expected = map(torch.utils._pytree.tree_leaves, (got, expected))
        seeds = [torch.randn_like(y) for y in expected]
        assert_close(*(torch.autograd.grad(ys, leaves, seeds) for ys in (got, expected)))
