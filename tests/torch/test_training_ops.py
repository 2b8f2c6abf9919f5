"""Pools, bags, distances, sampling and optimisers against eager torch, with their gradients."""

import copy
import math

import pytest
import torch
from torch.nn import functional as f
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def awkward(*shape):
    """Ties, with some NaNs and infinities."""
    x = (torch.randn(shape) * 2).round()
    for special in (math.nan, math.inf, -math.inf):
        x[torch.rand(shape) < 0.04] = special
    return x


def pools(x, samples):
    pooled, places = f.adaptive_max_pool2d(x, (4, 5), return_indices=True)
    return (
        f.max_unpool2d(pooled, places, 2, output_size=(9, 11)),
        f.adaptive_max_pool3d(x, (2, 12, 1), return_indices=True),
        aten.fractional_max_pool2d(x, [2, 3], [5, 4], samples),
    )


def borders(x):
    return f.pad(x, (3, 1, -1, 2), "replicate"), f.pad(x, (2, -1, 3, 3), "reflect")


def bags(table, weights, indices, offsets):
    return (
        f.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights),
        f.embedding_bag(indices, table, offsets, mode="mean", padding_idx=2),
        f.embedding_bag(indices, table, offsets, mode="max", include_last_offset=True),
    )


def distances(a, b):
    return torch.cdist(a, b, 1.5), torch.cdist(a, b[0], math.inf), torch.pdist(a[0])


def sampling(volume, grid):
    image, flat = volume[:, :, 0], grid[:, 0, :, :, :2]
    return (
        f.grid_sample(volume, grid, padding_mode="reflection", align_corners=True),
        f.grid_sample(image, flat, "bicubic", align_corners=False),
    )


def antialiasing(x):
    return (
        f.interpolate(x, (4, 15), mode="bilinear", antialias=True),
        f.interpolate(x, scale_factor=(1, 0.2), mode="bicubic", antialias=True),
    )


def searches(x, table):
    found = torch.searchsorted(table, x, right=True), torch.bucketize(x, table[0])
    return found, x.cummax(1), x.cummin(0), x.logcumsumexp(1)


def special(x, n):
    unary = x.erfc(), x.lgamma(), x.polygamma(1), torch.special.zeta(n + 2, x)
    return unary, torch.special.chebyshev_polynomial_u(x / 3, n)


CASES = {
    pools: lambda: [awkward(2, 3, 9, 11).requires_grad_(), torch.rand(2, 3, 2)],
    borders: lambda: [normal(2, 4, 5)],
    bags: lambda: [normal(6, 5), normal(9), torch.arange(9) % 4, torch.tensor([0, 0, 3, 4, 9])],
    distances: lambda: [normal(2, 7, 3), normal(2, 5, 3)],
    sampling: lambda: [normal(2, 3, 3, 4, 5), normal(2, 2, 3, 4, 3)],
    antialiasing: lambda: [normal(1, 2, 9, 31)],
    searches: lambda: [awkward(3, 40), torch.arange(21.0).view(3, 7) // 3 - 2],
    special: lambda: [normal(20).detach() * 3, torch.tensor([[0.0], [3], [12]]).double()],
}


@pytest.mark.slow
@pytest.mark.parametrize("function", CASES)
def test_ops_and_their_gradients_match_eager(function, compiled):
    arguments = CASES[function]()
    got, expected = compiled(function, backend="reference")(*arguments), function(*arguments)
    assert_close(got, expected, equal_nan=True)
    if leaves := [x for x in arguments if x.requires_grad]:
        got, expected = ([y for y in tree_leaves(ys) if y.requires_grad] for ys in (got, expected))
        seeds = [torch.randn_like(y) for y in expected]
        assert_close(*(torch.autograd.grad(ys, leaves, seeds) for ys in (got, expected)))


@pytest.mark.slow
def test_a_bad_index_or_offset_of_a_bag_is_an_error(compiled):
    bag, table = compiled(f.embedding_bag, backend="cpu"), torch.randn(4, 3)
    for indices, offsets in [
        ([0, 4], [0, 1]),
        ([0, -1], [0, 1]),
        ([0, 1], [1, 1]),
        ([0, 1], [0, 3]),
    ]:
        with pytest.raises(RuntimeError, match=r"out of range|offsets must"):
            bag(torch.tensor(indices), table, torch.tensor(offsets))


@pytest.mark.slow
@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimiser_changes_its_parameters_in_place(foreach, runs):
    def stepper(parameters):
        optimiser = torch.optim.AdamW(parameters, 0.1, foreach=foreach)
        return lambda: optimiser.step()

    mine = [torch.randn(3, 5, requires_grad=True), torch.randn(4, requires_grad=True)]
    theirs, options = copy.deepcopy(mine), {"strict": True, "backend": "reference"}
    steps = torch.compile(stepper(mine), backend="treadle", options=options), stepper(theirs)
    for _ in range(2):
        for a, b in zip(mine, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for step in steps:
            step()
        assert_close(mine, theirs)
    assert len(runs[-1][0]._imported.writes) == 4 * len(mine)  # also two moments and a count
