"""The axes of a direct convolution: its batch, its groups, and each axis of its space.

The first two count as axes with a window of one tap, so that any axis can run along the lanes.

A stride would break up the vectors, so it splits an axis into phases. A convolution stages each
phase of its source as a row of its own. A transposed one computes each phase of its results as a
convolution with every stride-th tap. Either way, neighbouring positions read neighbouring elements:

    source   a b c d e f g       staged   a c e g      taps 0 and 2 read this row
    stride 2, three taps                  b d f        tap 1 reads this one
"""

import attrs

from treadle.ir import Index, Mask, at_least, below, ceil_div, minimum
from treadle.ops import Window

BATCH, GROUP = 0, 1


@attrs.frozen
class Axis:
    """A position is one result of each phase. A transposed axis has a stride or a dilation of 1."""

    place: int  # among (batch, group, *space)
    extent: Index  # of the source
    results: Index
    window: Window = attrs.Factory(lambda: Window(1))
    transposed: bool = False
    step: int = 1  # positions in a register tile
    tile: int = 1  # positions in a box, which is a multiple of `step`
    block: int = 1  # taps that one staged box serves

    @property
    def phases(self) -> int:
        """Of the results."""
        return self.window.stride if self.transposed else 1

    @property
    def positions(self) -> Index:
        return ceil_div(self.results, self.phases)

    @property
    def taps(self) -> int:
        """The most that one result has."""
        return ceil_div(self.window.size, self.phases)

    @property
    def blocks(self) -> int:
        return ceil_div(self.taps, self.block)

    @property
    def stride(self) -> int:
        """How far the source moves from one position to the next."""
        return 1 if self.transposed else self.window.stride

    def taps_of(self, phase: Index) -> Index:
        return ceil_div(self.window.size - self.weight(phase, 0), self.phases)

    def weight(self, phase: Index, tap: Index) -> Index:
        """Where a tap of a phase lies in the window."""
        return (phase + self.window.before) % self.phases + tap * self.phases

    def source(self, position: Index, phase: Index, tap: Index) -> Index:
        """The element that a tap reads, which may lie outside the source."""
        window = self.window
        if self.transposed:
            return position + (phase + window.before) // window.stride - tap * window.dilation
        return position * window.stride + tap * window.dilation - window.before

    def inside(self, element: Index) -> Mask:
        return at_least(element, 0) + below(element, self.extent)

    def corner(self, origin: Index, first_tap: Index) -> Index:
        """The least element that a box of positions reads with a block of taps."""
        return self.source(origin, 0, first_tap + (self.block - 1 if self.transposed else 0))

    @property
    def reach(self) -> int:
        """How many elements one position spans with a block of taps."""
        straddles = self.transposed and self.window.before % self.phases != 0
        return (self.block - 1) * self.window.dilation + (2 if straddles else 1)

    @property
    def staged_phases(self) -> int:
        return min(self.stride, self.reach)

    @property
    def halo(self) -> int:
        """By how much a staged row is longer than its positions."""
        return (self.reach - 1) // self.stride

    def staged(self, position: Index, phase: Index, tap: Index) -> tuple[Index, Index]:
        """The row, and the place in it, that a position of the box reads with a tap of a block."""
        distance = self.source(0, phase, tap) - self.corner(0, 0)
        return distance % self.stride, position + distance // self.stride

    def steps(self, origin: Index) -> Index:
        """How many register tiles the box at this origin needs."""
        return minimum(ceil_div(self.positions - origin, self.step), self.tile // self.step)
