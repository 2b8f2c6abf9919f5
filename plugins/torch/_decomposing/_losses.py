"""Correct the decompositions of losses that treat a NaN or an infinity unlike eager mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_NONE, _MEAN, _SUM = range(3)  # ATen's numbers for the reductions of a loss


def keeping_nan(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient of `smooth_l1_loss` decomposes to `sign`, which would turn a NaN into zero."""

    def of_loss(gradient: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Any:
        result = decompose(gradient, x, target, *rest)
        return result.masked_fill((x - target).isnan(), torch.nan)

    return of_loss


def at_targets_only(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient of `nll_loss` multiplies by zero for the other classes, which spreads a NaN."""

    def of_loss(gradient: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Any:
        result = decompose(gradient, x, target, *rest)
        axis = 1 if x.ndim > 1 else 0
        classes = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.ndim - axis - 1))
        return result.masked_fill(classes != (target.unsqueeze(1) if axis else target), 0)

    return of_loss


def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    """Only the positive terms count, and a NaN is not one of them."""
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    terms = margin - scores.gather(1, labels) + scores
    counts = (terms > 0) & (torch.arange(scores.shape[1], device=x.device) != labels)
    losses = (torch.where(counts, terms, 0) ** p).mean(1)
    if weight is not None:
        losses = losses * weight[labels[:, 0]]
    if reduction == _NONE:
        return losses.reshape(target.shape)
    return losses.sum() if reduction == _SUM else losses.mean()
