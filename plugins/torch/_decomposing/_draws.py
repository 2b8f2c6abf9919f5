"""Split the draws whose parameters are tensors into a plain draw and arithmetic.

Each takes from the generator what eager torch's CPU kernel takes, so a seed gives the same numbers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _normal(mean: Tensor | float, deviation: Tensor | float = 1, *, generator: Any = None) -> Any:
    tensors = [x for x in (mean, deviation) if isinstance(x, Tensor)]
    if generator is not None or tensors[0].is_complex():
        return NotImplemented
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    blank = torch.empty(shape, dtype=tensors[0].dtype, device=tensors[0].device)
    if not isinstance(deviation, Tensor):
        return aten.normal_functional(blank, 0, deviation) + mean
    aten._assert_async.msg((deviation >= 0).all(), "normal expects all elements of std >= 0.0")
    return (aten.normal_functional(blank) * deviation + mean).to(blank.dtype)


def _bernoulli(p: Tensor, *, generator: Any = None) -> Any:
    if generator is not None or p.device.type != "cpu" or not p.is_floating_point():
        return NotImplemented
    aten._assert_async.msg(((p >= 0) & (p <= 1)).all(), "bernoulli expects 0 <= p <= 1")
    drawn = torch.rand(p.shape, dtype=torch.promote_types(p.dtype, torch.float32), device=p.device)
    return (drawn < p).to(p.dtype)


def _multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Any:
    """The classes race with exponential times, whose rates are the weights."""
    if generator is not None or (replacement and count != 1):
        return NotImplemented
    are_valid = ((weights >= 0) & (weights < torch.inf)).all() & (weights.sum(-1) > 0).all()
    aten._assert_async.msg(are_valid, "multinomial expects finite weights >= 0, with a sum > 0")
    speeds = weights / aten.exponential(torch.empty_like(weights))
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


def _rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    """In training, the data decides how many numbers it draws."""
    return NotImplemented if training else (aten.leaky_relu(x, (lower + upper) / 2), noise)


def draw_decompositions() -> dict[Any, Callable[..., Any]]:
    """By op."""
    normals = aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor
    return {
        **dict.fromkeys(normals, _normal),
        aten.bernoulli.default: _bernoulli,
        aten.multinomial.default: _multinomial,
        aten.rrelu_with_noise_functional.default: _rrelu,
    }
