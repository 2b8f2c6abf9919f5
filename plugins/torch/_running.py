"""Call a compiled part on torch's tensors, and lay its results out as torch traced them."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import torch

import treadle
from treadle.ir import CheckError, DType
from treadle.plugins.torch._describe import named
from treadle.plugins.torch._host import Windows, as_tensor
from treadle.plugins.torch._part import Part, Port
from treadle.plugins.torch._steps import Tensor

Change: TypeAlias = Callable[[Any], Any]

# A model runs where its inputs are, so a part that has none gets an empty one.
_ANCHOR = Port("device", Tensor(DType.UINT8, (0,)), (0,))


class _StrayIndexError(treadle.InputError, IndexError, RuntimeError):
    """Also what eager torch raises, which is one or the other according to the op."""


class _SizeError(treadle.InputError, RuntimeError):
    """A size that the data decides does not suit an op, for which eager torch raises this."""


class _MatrixError(treadle.InputError, torch.linalg.LinAlgError):  # type: ignore[misc]
    """A matrix is singular, or otherwise unfit, for which eager torch raises this."""


def _permutation(order: tuple[int, ...]) -> Change | None:
    return None if order == tuple(sorted(order)) else lambda tensor: tensor.permute(order)


def _entering(port: Port, traced: Any, device: torch.device) -> Change | None:
    """What makes an input contiguous and puts it on the device, if it needs anything."""
    if not isinstance(traced, torch.Tensor):
        dtype = getattr(torch, port.tensor.dtype.value)
        return lambda number: torch.tensor(number, dtype=dtype, device=device)
    return _permutation(port.order) if traced.device == device else lambda x: x.to(device)


def _leaving(port: Port, traced: Any) -> Change | None:
    """What gives an output torch's strides, if it lacks them.

    The result must not count as a view, which autograd would forbid the user to write to.
    """
    if not isinstance(traced, torch.Tensor):
        return lambda number: number.item()
    shape, strides = port.tensor.shape, tuple(map(named, traced.stride()))
    is_permuted = port.order != tuple(sorted(port.order))
    if any(isinstance(n, str) for n in (*shape, *strides)):
        return (lambda tensor: tensor.permute(port.inverse).data) if is_permuted else None
    sizes, steps = tuple(map(int, shape)), tuple(map(int, strides))
    dense, span = [0] * len(sizes), 1
    for axis in reversed(port.order):
        dense[axis], span = span, span * max(sizes[axis], 1)
    if all(n < 2 or a == b for n, a, b in zip(sizes, dense, steps, strict=True)):
        is_plain = tuple(dense) == steps and not is_permuted
        return None if is_plain else lambda tensor: tensor.as_strided_(sizes, steps)
    return lambda x: x.new_empty_strided(sizes, steps).copy_(x.permute(port.inverse))


def _carrier(device: torch.device, number: int) -> torch.Tensor:
    shape = (0, number) if number >= 0 else (0, -number, 1)
    return torch.empty(shape, dtype=torch.uint8, device=device)


def load(
    settings: Mapping[str, Any],
    part: Part,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    device: torch.device,
) -> Callable[..., list[torch.Tensor]]:
    """A function from the part's inputs and carried integers to its outputs."""
    names = [*(port.name for port in part.inputs), *part.carried]
    changes = [_entering(p, traced, device) for p, traced in zip(part.inputs, inputs, strict=True)]
    changes += [functools.partial(_carrier, device)] * len(part.carried)
    entering = [(name, change) for name, change in zip(names, changes, strict=True) if change]
    leaving = [_leaving(port, traced) for port, traced in zip(part.outputs, outputs, strict=False)]
    if not names:
        part = attrs.evolve(part, inputs=(_ANCHOR,))
    windows = Windows() if device.type == "cpu" else None
    follows_torch = settings.get("threads") is None and not os.environ.get("TREADLE_THREADS")

    @functools.cache
    def model(threads: int | None) -> treadle.Model:
        return treadle.load(part, dynamic=part.dynamic, **{**settings, "threads": threads})

    def treadle_part(*arguments: Any) -> list[torch.Tensor]:
        feeds = dict(zip(names, arguments, strict=True))
        for name, change in entering:
            feeds[name] = change(feeds[name])
        if not feeds:
            feeds[_ANCHOR.name] = torch.empty(0, dtype=torch.uint8, device=device)
        threads = torch.get_num_threads() if follows_torch else settings.get("threads")
        try:
            if windows:
                results = [*map(as_tensor, model(threads).run(windows.onto(feeds)).values())]
            else:
                results = [*model(threads).run(feeds).values()]
        except treadle.InputError as error:
            # Its number and its input's name are the part's own, and would mislead.
            _, found, axis = str(error).partition(" is out of range for a")
            if found:
                raise _StrayIndexError(f"an index{found}{axis}") from None
            if isinstance(error, CheckError) and error.failure.error == "ValueError":
                raise _SizeError(str(error)) from None
            if isinstance(error, CheckError) and error.failure.error == "LinAlgError":
                raise _MatrixError(str(error)) from None
            raise
        return [change(x) if change else x for change, x in zip(leaving, results, strict=False)]

    return treadle_part
