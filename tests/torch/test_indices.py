"""An index that eager torch refuses is refused."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

OPS = [
    lambda x, i: functional.embedding(i, x),
    lambda x, i: x.index_select(1, i),
    lambda x, i: x.gather(0, i[None]),
    lambda x, i: x[i],
    lambda x, i: x[0].take(i),
    lambda x, i: x.scatter(0, i[None], 1.0),
    lambda x, i: x.scatter_add(0, i[None], x),
    lambda x, i: x.index_put((i,), x[:2]),
    lambda x, i: x.index_add(0, i, x[:2], alpha=2),
    lambda x, i: x.index_copy(0, i, x[:2]),
    lambda x, i: x.index_fill(0, i, 1.0),
    lambda x, i: functional.nll_loss(x[:2], i),
]


def all_ops(x, indices):
    return [op(x, i) for op, i in zip(OPS, indices, strict=True)]


def test_each_op_refuses_what_eager_torch_refuses(compiled):
    function, x = compiled(all_ops, backend="reference"), torch.randn(4, 4)
    for k, op in enumerate(OPS):
        for index in (3, 4, -1, -4, -5, 2**32, 2**63 - 1, -(2**63)):
            indices = [torch.tensor([1, index if n == k else 2]) for n in range(len(OPS))]
            try:
                expected = op(x, indices[k])
            except (IndexError, RuntimeError):
                with pytest.raises(IndexError, match="out of range for an axis of length 4"):
                    function(x, indices)
            else:
                assert_close(function(x, indices)[k], expected)
