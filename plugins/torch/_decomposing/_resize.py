"""Decompose `interpolate` and its gradient, choosing the pixels that eager torch chooses.

A resize works on one axis after another. Along an axis, each output is a weighted sum of a few
inputs, its taps. The gradient adds each output's share back to its taps.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor

aten = torch.ops.aten

# The position that each output reads, and its weight unless that is 1.
Tap: TypeAlias = tuple[Tensor, Tensor | None]

# The mode of each op.
RESIZES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "linear",
    "upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "cubic",
}
_CUBIC = -0.75  # the parameter of Keys' cubic kernel
# Within these limits, float32 rounds no output of a nearest resize to a neighbouring input.
_EXACT_FACTOR, _EXACT_LENGTH = 8, 1 << 20
_SMALL_IMAGE = 128  # the height plus the width up to which ATen uses its channels-last kernel


@attrs.frozen(eq=False)
class _Axis:
    """One axis of a resize. Positions along it are computed in `dtype`."""

    before: int
    after: int
    scale: float | None
    align_corners: bool
    dtype: torch.dtype
    device: torch.device

    def outputs(self) -> Tensor:
        return torch.arange(self.after, device=self.device)

    def _ratio(self, above: int, below: int) -> Tensor | float:
        if isinstance(above, int) and isinstance(below, int):
            number = np.float64 if self.dtype is torch.float64 else np.float32
            return float(number(above) / number(below))
        number_of = functools.partial(torch.scalar_tensor, dtype=self.dtype, device=self.device)
        return number_of(above) / number_of(below)

    def scaled(self, offset: float = 0) -> Tensor:
        """The position of each output, moved by `offset`, in units of inputs."""
        positions = self.outputs().to(self.dtype) + offset
        if self.align_corners:
            return positions * self._ratio(self.before - 1, torch.sym_max(self.after - 1, 1))
        if self.scale and self.scale > 0:
            return positions * (1 / self.scale)
        return positions * self._ratio(self.before, self.after)

    def centres(self) -> Tensor:
        """Where the centre of each output lies, if input k is centred on k."""
        return self.scaled() if self.align_corners else self.scaled(0.5) - 0.5

    def floor(self, positions: Tensor) -> Tensor:
        """ATen rounds to float32 first, whatever the dtype."""
        return positions.float().floor().long().clamp(max=self.before - 1)


def _nearest(axis: _Axis, takes_short_cuts: bool) -> list[Tap]:
    """The short cuts ignore a scale that the sizes do not show, such as 1.2 from 4 to 4."""
    if takes_short_cuts and axis.after == axis.before:
        return [(axis.outputs(), None)]
    if takes_short_cuts and axis.after == 2 * axis.before:
        return [(axis.outputs() >> 1, None)]
    return [(axis.floor(axis.scaled()), None)]


def _linear(axis: _Axis, takes_short_cuts: bool) -> list[Tap]:
    if takes_short_cuts and axis.after == axis.before:
        ones = torch.ones(axis.after, dtype=axis.dtype, device=axis.device)
        return [(axis.outputs(), ones), (axis.outputs(), torch.zeros_like(ones))]
    centres = axis.centres().clamp(min=0)
    left = axis.floor(centres)
    share = (centres - left).clamp(0, 1)
    return [(left, 1 - share), ((left + 1).clamp(max=axis.before - 1), share)]


def _cubic_weights(share: Tensor) -> list[Tensor]:
    """Those of four pixels, for a point `share` of the way from the second to the third."""

    def near(distance: Tensor) -> Tensor:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Tensor) -> Tensor:
        return ((_CUBIC * distance - 5 * _CUBIC) * distance + 8 * _CUBIC) * distance - 4 * _CUBIC

    return [far(share + 1), near(share), near(1 - share), far(2 - share)]


def _cubic(axis: _Axis) -> list[Tap]:
    centres = axis.centres()
    left = axis.floor(centres)
    weights = _cubic_weights((centres - left).clamp(0, 1))
    return [((left + k).clamp(0, axis.before - 1), w) for k, w in enumerate(weights, start=-1)]


def _uses_channels_last_kernel(x: Tensor, size: Sequence[int]) -> bool:
    """ATen has two CPU kernels for the nearest pixel, and chooses like this."""
    if len(size) == 1:
        return False
    layout = torch.channels_last if len(size) == 2 else torch.channels_last_3d
    if x.is_contiguous(memory_format=layout) and x.shape[1] > 3:
        return True
    return len(size) == 2 and bool(sum(size) <= _SMALL_IMAGE)


def _taps(
    mode: str, x: Tensor, before: Sequence[int], after: Sequence[int], rest: Any, is_gradient: bool
) -> list[list[Tap]]:
    """For each axis. `rest` has the op's `align_corners`, if it takes that, and any scales."""
    is_nearest, on_cpu = mode.startswith("nearest"), x.device.type == "cpu"
    align_corners, *scales = (False, *rest) if is_nearest else rest
    scales += [None] * (len(after) - len(scales))
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    takes_short_cuts = on_cpu
    # The kernels agree unless there are scales or doubles, and asking would add a guard.
    if is_nearest and (dtype is torch.float64 or any(scales)):
        takes_short_cuts = on_cpu and (is_gradient or _uses_channels_last_kernel(x, after))
        dtype = torch.float32 if takes_short_cuts or not on_cpu else dtype
    # These kernels copy an image that keeps its size, whatever the scales.
    copies = mode == "cubic" and is_gradient if on_cpu else len(after) == 2 or not is_nearest
    if copies and any(scales) and tuple(before) == tuple(after):
        scales = [None] * len(after)
    axes = [
        _Axis(*numbers, align_corners, dtype, x.device)
        for numbers in zip(before, after, scales, strict=True)
    ]
    if mode == "nearest":
        return [_nearest(axis, takes_short_cuts) for axis in axes]
    if mode == "nearest-exact":
        return [[(axis.floor(axis.scaled(0.5)), None)] for axis in axes]
    return [_linear(axis, takes_short_cuts) if mode == "linear" else _cubic(axis) for axis in axes]


def _weighted(x: Tensor, weights: Tensor | None, axis: int) -> Tensor:
    if weights is None:
        return x
    return x * weights.view([-1] + [1] * (x.ndim - axis - 1))


def _resize(mode: str, x: Tensor, size: Sequence[int], *rest: Any) -> Any:
    if not (x.is_floating_point() or mode.startswith("nearest")):
        return NotImplemented  # eager torch has several fixed-point kernels, which round unalike
    layout = torch._prims_common.suggest_memory_format(x)
    if mode.startswith("nearest") and (blocks := _blocks(x.shape[2:], size, rest)):
        spaced = x.reshape(*x.shape[:2], *(n for old in x.shape[2:] for n in (old, 1)))
        repeated = spaced.expand(*x.shape[:2], *blocks).reshape(*x.shape[:2], *size)
        return repeated.contiguous(memory_format=layout)
    all_taps = _taps(mode, x, x.shape[2:], size, rest, is_gradient=False)
    result = x
    for axis, taps in reversed(list(enumerate(all_taps, start=2))):
        terms = [
            _weighted(aten._unsafe_index(result, [None] * axis + [positions]), weights, axis)
            for positions, weights in taps
        ]
        result = functools.reduce(torch.add, terms)
    return result.to(x.dtype).contiguous(memory_format=layout)


def _blocks(before: Sequence[int], after: Sequence[int], scales: Any) -> list[int] | None:
    """If a nearest resize surely just repeats its pixels: each old length, then its factor."""
    shape = []
    for old, new, scale in itertools.zip_longest(before, after, scales):
        if not (isinstance(old, int) and isinstance(new, int) and 0 < old <= new < _EXACT_LENGTH):
            return None
        if new % old != 0 or new // old > _EXACT_FACTOR or scale not in (None, new // old):
            return None
        shape += [old, new // old]
    return shape


def _added_to_taps(gradient: Tensor, axis: int, length: int, taps: Sequence[Tap]) -> Tensor:
    sums = gradient.new_zeros([*gradient.shape[:axis], length, *gradient.shape[axis + 1 :]])
    for positions, weights in taps:
        shares = _weighted(gradient, weights, axis)
        sums = aten.index_put(sums, [None] * axis + [positions], shares, True)
    return sums


def _resize_gradient(
    mode: str, gradient: Tensor, size: Sequence[int], shape: Sequence[int], *rest: Any
) -> Tensor:
    layout = torch._prims_common.suggest_memory_format(gradient)
    result = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    if mode.startswith("nearest") and (blocks := _blocks(shape[2:], size, rest)):
        sums = result.reshape(*shape[:2], *blocks).sum([*range(3, len(blocks) + 2, 2)])
        result = sums + 0  # ATen's sum is never -0.0
    else:
        # Channels that are last in memory stay so, and whole vectors of them are added.
        channels, first = (1, 2) if layout == torch.contiguous_format else (-1, 1)
        result = result.movedim(1, channels)
        for k, taps in enumerate(_taps(mode, gradient, shape[2:], size, rest, is_gradient=True)):
            result = _added_to_taps(result, first + k, shape[2 + k], taps)
        result = result.movedim(channels, 1)
    return result.to(gradient.dtype).contiguous(memory_format=layout)


def resize_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name, mode in RESIZES.items():
        table[getattr(aten, name).default] = functools.partial(_resize, mode)
        table[getattr(aten, f"{name}_backward").default] = functools.partial(_resize_gradient, mode)
    return table
