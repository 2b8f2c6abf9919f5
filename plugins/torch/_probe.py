"""Learn how eager torch lays out an op's results, by running the op on dummy tensors.

Tracing takes strides and aliasing from meta functions and decompositions, which sometimes disagree
with the kernel that eager mode runs. Only the kernel itself can say.
"""

import concurrent.futures
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch.utils import _pytree as pytree

from treadle import UnsupportedError
from treadle.plugins.torch._describe import example, memory_order

# A larger op is run with its long axes cut short, so that compiling costs little time and memory.
_MOST_ELEMENTS = 2**20
_LONGEST_AXIS = 4096  # the cost of attention grows with its square
_SHORT_EXTENTS = (256, 16, 4)
_PLAIN = (
    bool,
    int,
    float,
    complex,
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


@attrs.frozen
class Layout:
    """What eager torch did with one result."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    order: tuple[int, ...]
    """The axes from the widest stride to the narrowest."""
    is_shared: bool
    """Whether it shares memory with an argument, or its elements with each other."""
    same_as: int | None
    """Its position among the tensor arguments, if it is one of them."""


@attrs.frozen
class _Dummy:
    """The description of a tensor argument. Ones are valid floats, and zeros valid indices."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    def make(self) -> torch.Tensor:
        pairs = zip(self.shape, self.strides, strict=True)
        span = 0 if 0 in self.shape else 1 + sum((extent - 1) * stride for extent, stride in pairs)
        storage = torch.full([span], self.dtype.is_floating_point, dtype=self.dtype, device="cpu")
        return storage.as_strided(self.shape, self.strides).requires_grad_(self.requires_grad)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.untyped_storage()._cdata == b.untyped_storage()._cdata)


def _example_shape(tensor: torch.Tensor, longest: int | None) -> tuple[int, ...]:
    extents = map(example, tensor.shape)
    return tuple(extent if longest is None else min(extent, longest) for extent in extents)


def _is_small(shape: Sequence[int]) -> bool:
    return math.prod(shape) <= _MOST_ELEMENTS and all(n <= _LONGEST_AXIS for n in shape)


def _longest_axis(tensors: Sequence[torch.Tensor]) -> int | None:
    """The length to cut axes to, or None if the tensors are small as they are."""
    for longest in (None, *_SHORT_EXTENTS):
        if all(_is_small(_example_shape(x, longest)) for x in tensors):
            return longest
    raise UnsupportedError("a tensor has too many axes")


def _dummy(tensor: torch.Tensor, longest: int | None) -> _Dummy:
    shape, strides = _example_shape(tensor, longest), [*map(example, tensor.stride())]
    if longest is not None:
        span, full_span = 1, 1
        for axis in reversed(memory_order(tensor)):
            if not strides[axis]:
                continue
            if shape[axis] > 1:
                if strides[axis] != full_span:
                    span += 1  # a slice keeps a gap, so that it does not become contiguous
                full_span = strides[axis] * example(tensor.shape[axis])
            strides[axis], span = span, span * shape[axis]
    return _Dummy(shape, tuple(strides), tensor.dtype, tensor.requires_grad)


def _described(argument: Any, longest: int | None) -> Any:
    """An argument in the call that was traced."""
    if isinstance(argument, torch.Tensor):
        return _dummy(argument, longest)
    if isinstance(argument, torch.SymInt | torch.SymFloat) and argument.node.hint is not None:
        return argument.node.hint
    if isinstance(argument, slice):
        bounds = argument.start, argument.stop, argument.step
        if any(isinstance(bound, torch.Tensor) for bound in bounds):
            raise UnsupportedError("a slice depends on the data")
        return slice(*(_described(bound, longest) for bound in bounds))
    if argument is None or argument is ... or isinstance(argument, _PLAIN):
        return argument
    raise UnsupportedError(f"a {type(argument).__name__} has no dummy")


def _layout(result: torch.Tensor, given: Sequence[torch.Tensor]) -> Layout:
    shape, strides = tuple(result.shape), result.stride()
    is_expanded = any(n > 1 and stride == 0 for n, stride in zip(shape, strides, strict=True))
    is_shared = is_expanded or any(shares_memory(result, x) for x in given)
    same_as = next((k for k, x in enumerate(given) if x is result), None)
    return Layout(shape, strides, memory_order(result), is_shared, same_as)


def _run(op: Callable[..., Any], described: Any, with_grad: bool) -> list[Layout]:
    arguments, keywords = pytree.tree_map_only(_Dummy, _Dummy.make, described)
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(with_grad):
        results = op(*arguments, **keywords)
    given = tensors_in((arguments, keywords))
    return [_layout(result, given) for result in tensors_in(results)]


class Probe:
    """Runs each op once for all calls that are alike."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], list[Layout] | None] = {}

    def layouts(
        self, op: Callable[..., Any], arguments: Any, keywords: Any, traced: Any
    ) -> list[Layout] | None:
        """One for each tensor that was `traced` as a result, or None if eager torch cannot say."""
        given, results = tensors_in((arguments, keywords)), tensors_in(traced)
        try:
            longest = _longest_axis(given + results)
            described = pytree.tree_map(lambda x: _described(x, longest), (arguments, keywords))
        except UnsupportedError:
            return None
        with_grad = torch.is_grad_enabled()
        if (key := (op, repr(described), with_grad)) not in self._known:
            self._known[key] = self._observe(op, described, with_grad)
        found = self._known[key]
        if found is None:
            return None
        # Where axes were cut, the results need only agree on which of them have several elements.
        limit = 2 if longest else math.inf
        shapes = [[min(example(n), limit) for n in result.shape] for result in results]
        if [[min(n, limit) for n in layout.shape] for layout in found] != shapes:
            return None
        return [attrs.evolve(layout, same_as=None) for layout in found] if longest else found

    def _observe(
        self, op: Callable[..., Any], described: Any, with_grad: bool
    ) -> list[Layout] | None:
        # Tracing keeps its modes and hooks in the thread's state, and a new thread has none.
        with (
            warnings.catch_warnings(action="ignore"),
            concurrent.futures.ThreadPoolExecutor(1) as thread,
        ):
            try:
                return thread.submit(_run, op, described, with_grad).result()
            except Exception as error:
                # A number that does not fit the dtype is an error for any data, which
                # decompositions omit. Any other error may be due to the dummies.
                if "without overflow" in str(error):
                    raise
                return None
