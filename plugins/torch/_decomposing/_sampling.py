"""Decompose `grid_sample`, so that a point depends only on the pixels around it.

torch's own decomposition reads the first pixel in place of one outside the image, and gives it a
weight of zero. A NaN or an infinity there would reach every point near a border.
"""

import functools
import itertools

import attrs
import torch
from torch import Tensor

from treadle.plugins.torch._decomposing._resize import cubic_weights

aten = torch.ops.aten

# ATen's numbers for the modes of interpolation, and for those of padding.
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@attrs.frozen(eq=False)
class _Axis:
    """One axis of the image. Pixel k is centred on position k."""

    extent: int
    padding: int
    align_corners: bool

    def positions(self, grid: Tensor) -> Tensor:
        """From coordinates that run from -1 to 1 across the image."""
        if self.align_corners:
            return (grid + 1) * ((self.extent - 1) / 2)
        return (grid + 1) * (self.extent / 2) - 0.5

    def _reflected(self, positions: Tensor) -> Tensor:
        edge = 0 if self.align_corners else -0.5
        period = 2 * (self.extent - 1 if self.align_corners else self.extent)
        distance = (positions - edge).abs()
        rest = distance - (distance / period).trunc() * period
        return torch.minimum(rest, period - rest) + edge

    def padded(self, positions: Tensor) -> Tensor:
        """Moved into the image, unless zeros surround it. As in ATen, a NaN moves to the start."""
        if self.padding == _ZEROS:
            return positions
        if self.padding == _REFLECTION:
            positions = self._reflected(positions)
        return torch.where(positions > 0, positions, 0).clamp(max=self.extent - 1)

    def taps(self, grid: Tensor, mode: int) -> list[tuple[Tensor, Tensor | int]]:
        """The pixels that each point reads, and their weights."""
        positions = self.positions(grid)
        if mode == _BICUBIC:
            left = positions.floor()
            weights = cubic_weights(positions - left)
            return [(self.padded(left + k), w) for k, w in enumerate(weights, start=-1)]
        positions = self.padded(positions)
        if mode == _NEAREST:
            return [(positions.round(), 1)]
        left = positions.floor()
        share = positions - left
        return [(left, 1 - share), (left + 1, share)]


def _pixels(image: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """At whole positions of shape (batch, 1, height, width). Outside the image they are zeros."""
    batch, channels, height, width = image.shape
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    indices = [
        torch.arange(batch, device=image.device).view(-1, 1, 1, 1),
        torch.arange(channels, device=image.device).view(1, -1, 1, 1),
        torch.where(inside, rows, 0).long(),
        torch.where(inside, columns, 0).long(),
    ]
    return torch.where(inside, aten._unsafe_index(image, indices), 0)


def sample_grid(
    image: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    """`aten.grid_sampler_2d`."""
    wide = torch.promote_types(image.dtype, torch.float32)
    across, down = grid.to(wide).unsqueeze(1).unbind(-1)
    row_taps = _Axis(image.shape[2], padding, align_corners).taps(down, mode)
    column_taps = _Axis(image.shape[3], padding, align_corners).taps(across, mode)
    corners = itertools.product(row_taps, column_taps)
    terms = [
        _pixels(image, rows, columns).to(wide) * (row_weight * column_weight)
        for (rows, row_weight), (columns, column_weight) in corners
    ]
    return functools.reduce(torch.add, terms).to(image.dtype).contiguous()
