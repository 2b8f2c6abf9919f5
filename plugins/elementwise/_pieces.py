"""The CPU kernels of a join, a roll, a padding, a gather or short rows: a loop nest for each box.

Boxes that lie far apart get a kernel each. Those that alternate within a few cache lines share one,
in which a group takes a block of rows through all the boxes while the block is in the cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from treadle.ir import (
    Index,
    Kernel,
    KernelBuilder,
    Traits,
    ceil_div,
    minimum,
    nonnegative,
    product,
    stride,
    unflatten,
)
from treadle.plugins.elementwise._boxes import Box, is_small_part
from treadle.plugins.elementwise._hoisting import hoist_invariants
from treadle.plugins.elementwise._nest import CHUNK, Nest, Span, runs_of
from treadle.schedule import Elements, Group

_LEAST_SIZE = 2 * CHUNK  # elements. With fewer, more code would never repay its compilation.
_MOST_CODE = 800  # loads and ops in all boxes together, which bounds the time to compile them
_NOT_CUT = 48  # a box with less than this share of the elements is left as it is
_SHORT_ROW = 128  # elements. In a longer row, a masked last vector hardly shows.
_STRIP = 16  # columns of a transposed tile


class Launch(NamedTuple):
    """The boxes of one kernel, which have their first `shared` axes in common."""

    boxes: list[Box]
    shared: int


def plan_launches(group: Group, lanes: int) -> list[Launch] | None:
    """None if one plain loop nest serves as well."""
    whole = Box.whole(group)
    if nonnegative(_LEAST_SIZE - product(whole.shape)):
        return None
    launches = _Cutter(whole).launches(whole)
    is_uncut = [launch.boxes for launch in launches] == [[whole]]
    return None if is_uncut and not (whole.gathers or _has_short_axis(whole, lanes)) else launches


def _has_short_axis(box: Box, lanes: int) -> bool:
    """Whether rows are short and end in part of a vector, or are read across a short axis."""
    runs = runs_of(box.domain.dimensions, [*box.offsets, *box.conditions])
    lengths = [product(var.extent for var in run) for run in runs]
    if len(runs) < 2:
        return False
    if isinstance(width := lengths[-1], int) and width < _SHORT_ROW and width % lanes:
        return True
    across = _transposed_run(box, len(box.axes))
    return across is not None and nonnegative(2 * _STRIP - 1 - lengths[across])


@attrs.define
class _Cutter:
    whole: Box
    code: int = 0

    def launches(self, box: Box) -> list[Launch]:
        box = box.split(0)
        if not (found := self._cut(box, 0)):
            return [Launch([box], len(box.axes))]
        axis, parts = found
        if nonnegative(CHUNK - product(box.shape[axis:])):
            return [Launch([leaf for part in parts for leaf in self._leaves(part, axis)], axis)]
        return [launch for part in parts for launch in self.launches(part)]

    def _leaves(self, box: Box, first: int) -> list[Box]:
        box = box.split(first)
        if not (found := self._cut(box, first)):
            return [box]
        return [leaf for part in found[1] for leaf in self._leaves(part, first)]

    def _cut(self, box: Box, first: int) -> tuple[int, list[Box]] | None:
        if is_small_part(box, self.whole, _NOT_CUT) or not (found := box.cut(first)):
            return None
        added = sum(part.code for part in found[1])
        if self.code + added > _MOST_CODE:
            return None
        self.code += added
        return found


def kernel_of(launch: Launch, traits: Traits, *, may_repeat: bool) -> Kernel:
    boxes, shared = launch
    builder, group = KernelBuilder("elementwise"), boxes[0].group
    outer = _shared_runs(boxes, shared)
    extents = [product(run) for run in outer]
    room = max(1, CHUNK // sum(_known(product(box.shape[shared:])) for box in boxes))
    across = _transposed_run(boxes[0], shared) if len(boxes) == 1 else None
    tiles = _tiles(extents, room, across)
    spans = [
        Span(builder.group(ceil_div(extent, tile)) * tile, tile, extent)
        for extent, tile in zip(extents, tiles, strict=True)
    ]
    for box in boxes:
        indices, dimensions = [*box.offsets, *box.conditions], box.domain.dimensions
        inner = [[var.extent for var in run] for run in runs_of(dimensions[shared:], indices)]
        own = [Span(0, product(run), product(run)) for run in inner]
        in_vectors = not box.gathers_along_rows
        nest = Nest(builder, group, traits, may_repeat, in_vectors, may_turn=not box.gathers)
        with nest.over([*spans, *own]) as (places, inside), builder.when(inside):
            pairs = zip(places, [*outer, *inner], strict=False)
            moving = [index for place, run in pairs for index in unflatten(place, run)]
            at = tuple(0 if extent == 1 else moving.pop(0) for extent in box.shape)
            elements = Elements(builder, group.sources)
            computed = [elements.get(value, at) for value in box.values]
            for output, element in zip(group.graph.outputs, computed, strict=True):
                builder.store(group.results[output][box.place(at)], element)
    kernel = builder.finish()
    if any(box.gathers for box in boxes):
        return attrs.evolve(kernel, body=hoist_invariants(kernel.body))
    return kernel


def _known(extent: Index) -> int:
    assert isinstance(extent, int)
    return extent


def _shared_runs(boxes: Sequence[Box], shared: int) -> list[list[Index]]:
    """The extents of the shared axes, in runs that are evenly spaced in every box."""
    starts = set()
    for box in boxes:
        dimensions = box.domain.dimensions
        runs = runs_of(dimensions[:shared], [*box.offsets, *box.conditions])
        starts |= {dimensions.index(run[0]) for run in runs}
    extents: list[list[Index]] = []
    for axis, extent in enumerate(boxes[0].shape[:shared]):
        if axis in starts:
            extents.append([])
        if extent != 1:
            extents[-1].append(extent)
    return extents


def _transposed_run(box: Box, shared: int) -> int | None:
    """The run along which an input is contiguous, if that input jumps along the last run."""
    runs = runs_of(box.domain.dimensions[:shared], [*box.offsets, *box.conditions])
    for offset in box.offsets if runs else ():
        if stride(offset, runs[-1][-1]) not in (None, 0, 1, -1):
            for number, run in enumerate(runs[:-1]):
                if stride(offset, run[-1]) in (1, -1):
                    return number
    return None


def _tiles(extents: Sequence[Index], room: int, across: int | None) -> list[int]:
    """The sides of a group's work, of about `room` elements. The last axes come first."""
    tiles = [1] * len(extents)
    order = [*reversed(range(len(extents)))]
    if across is not None:  # a tile uses up the lines of the input that it touches
        order.insert(0, order.pop(order.index(across)))
    for axis in order:
        most = max(1, room // _STRIP) if axis == across else room
        side = minimum(extents[axis], most)
        if isinstance(side, int) and side == extents[axis]:
            tiles[axis] = side
        else:
            tiles[axis] = 1 << most.bit_length() - 1
        is_open_row = axis == order[0] and not isinstance(extents[axis], int)
        room = 8 if is_open_row else max(1, room // tiles[axis])
    return tiles
