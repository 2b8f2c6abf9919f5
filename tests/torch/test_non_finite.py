"""A NaN or an infinity reaches the results that it reaches in eager mode, and no others."""

import pytest
import torch
from torch.nn import functional as f
from torch.testing import assert_close

QUICK = {"backend": "reference"}


@pytest.mark.parametrize(
    ("mode", "padding", "align_corners"),
    [
        ("bilinear", "zeros", False),
        ("bilinear", "border", True),
        ("nearest", "reflection", True),
        pytest.param("bicubic", "reflection", False, marks=pytest.mark.slow),
        pytest.param("bicubic", "zeros", True, marks=pytest.mark.slow),
    ],
)
def test_a_sample_depends_only_on_the_pixels_around_it(compiled, mode, padding, align_corners):
    image, grid = torch.randn(2, 2, 6, 7), torch.rand(2, 5, 6, 2) * 4 - 2
    image[..., 0, 0] = torch.nan
    arguments = image, grid, mode, padding, align_corners
    got = compiled(f.grid_sample, **QUICK)(*arguments)
    assert_close(got, f.grid_sample(*arguments), equal_nan=True)


def test_an_infinite_gradient_of_a_likelihood_reaches_only_its_target(compiled):
    x, target = torch.randn(3, 4, requires_grad=True), torch.tensor([2, -100, 0])
    seed = torch.tensor([torch.inf, torch.nan, 1])
    losses = (g(x, target, reduction="none") for g in (compiled(f.nll_loss, **QUICK), f.nll_loss))
    assert_close(*(torch.autograd.grad(loss, x, seed) for loss in losses))


def test_a_margin_loss_passes_over_a_nan(compiled):
    x = torch.tensor([[0.5, torch.nan, 1], [1, 2, -torch.inf]], requires_grad=True)
    arguments = x, torch.tensor([2, 0]), 2, 1.5, torch.tensor([1.0, 2, 3])
    losses = compiled(f.multi_margin_loss, **QUICK)(*arguments), f.multi_margin_loss(*arguments)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, x) for loss in losses))
