"""Transpose the row-major gradient of a permuted result, such as an image with its channels last.

torch traces a backward graph for gradients that have the strides of their results, and copies any
other one element at a time. That can take ten times as long as a tiled kernel, so a hook on the
backward node makes the copy first.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule

from treadle.plugins.torch._describe import describe, fills_storage, memory_order
from treadle.plugins.torch._part import Part, Port
from treadle.plugins.torch._running import load
from treadle.plugins.torch._steps import Ref, Step

_LEAST_SIZE = 1 << 17  # elements. torch copies fewer in about the time that a call takes.
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _is_large_and_permuted(result: Any) -> bool:
    """Whether a traced result has a gradient, and that is worth a program."""
    if type(result) is not torch._subclasses.FakeTensor or not result.requires_grad:
        return False
    if result.device.type != "cpu" or result.layout != torch.strided or result.dtype not in _DTYPES:
        return False
    if not all(isinstance(n, int) for n in (*result.shape, *result.stride())):
        return False
    return result.numel() >= _LEAST_SIZE and fills_storage(result) and not result.is_contiguous()


class _Transposer:
    """For the gradient of one result. Its program is compiled when a gradient first needs it."""

    def __init__(self, result: torch.Tensor, settings: Mapping[str, Any]) -> None:
        tensor, self._type = describe(result), (result.shape, result.dtype, result.device)
        part = Part(
            (Port("gradient", tensor, tuple(range(result.ndim))),),
            {},
            {"copy": Step("aten.clone.default", (Ref("gradient"),), results=(tensor,))},
            (Port("copy", tensor, memory_order(result)),),
        )
        self._copy = load(settings, part, [result], [result], result.device)

    def _suits(self, gradient: Any) -> bool:
        if type(gradient) is not torch.Tensor or gradient.requires_grad:
            return False
        if not torch._C._has_storage(gradient) or gradient.is_neg() or gradient._is_zerotensor():
            return False
        is_same_type = (gradient.shape, gradient.dtype, gradient.device) == self._type
        return is_same_type and gradient.is_contiguous()

    def hook(self, position: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        if torch.compiler.is_compiling() or not self._suits(gradients[position]):
            return gradients
        return *gradients[:position], *self._copy(gradients[position]), *gradients[position + 1 :]


def transposers(graph: GraphModule, settings: Mapping[str, Any]) -> dict[int, _Transposer]:
    """By the position of each result of Dynamo's graph that needs one."""
    (results,) = graph.graph.output_node().args
    if not isinstance(results, tuple | list) or settings.get("backend") not in (None, "cpu"):
        return {}
    traced = (getattr(node, "meta", {}).get("example_value") for node in results)
    return {k: _Transposer(x, settings) for k, x in enumerate(traced) if _is_large_and_permuted(x)}


def with_hooks(
    compiled: Callable[..., Sequence[Any]], by_result: Mapping[int, _Transposer]
) -> Callable[..., Sequence[Any]]:
    def run(*arguments: Any) -> Sequence[Any]:
        results = compiled(*arguments)
        for number, transposer in by_result.items():
            result = results[number]
            if isinstance(node := result.grad_fn, BackwardCFunction):
                node.register_prehook(functools.partial(transposer.hook, result.output_nr))
        return results

    return run if by_result else compiled
