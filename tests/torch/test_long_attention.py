"""The gradient of a long attention goes a block of queries at a time."""

import torch
from torch.nn import functional as f
from torch.testing import assert_close


def attend(queries, keys, values):
    return f.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)


def test_ragged_blocks_of_grouped_causal_heads_match_eager(compiled):
    shapes = (2, 4, 300, 8), (2, 2, 170, 8), (2, 2, 170, 8)
    arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
    incoming = torch.randn(shapes[0])
    got, expected = (
        torch.autograd.grad(function(*arguments), arguments, incoming)
        for function in (compiled(attend), attend)
    )
    assert_close(got, expected)
