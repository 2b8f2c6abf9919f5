"""One kernel that runs all the passes in the cache, with a transform in each lane of a vector.

It copies a tile of columns to a private array, transforms that in place, and copies it out. So the
butterflies need no shuffles or masks, and the fused ops are not repeated for each of their points.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import attrs

from treadle.ir import (
    Buffer,
    Index,
    Kernel,
    KernelBuilder,
    Literal,
    LoopKind,
    Traits,
    at_least,
    below,
    ceil_div,
    flatten,
    tile_size,
)
from treadle.plugins.matmul._fourier._passes import Pass, Points
from treadle.plugins.matmul._fourier._problem import Position, Problem

_GROUP_POINTS = 4096  # with fewer, moving them to another core costs more than it saves
_RUN_BYTES = 128  # of neighbouring columns, so that a long stride still uses whole cache lines


def cpu_kernel(problem: Problem, traits: Traits) -> Kernel:
    builder, node = KernelBuilder("fourier"), problem.node
    length, dtype, columns = node.length, node.real.dtype, problem.columns or (1,)
    across = _lane_axis(columns, traits.lanes(dtype))
    extent, size = columns[across], node.real.type.size
    lanes, vectors = tile_size(extent, traits.lanes(dtype)), 1
    if across >= node.axis and not (isinstance(size, int) and size <= _GROUP_POINTS):
        vectors = tile_size(ceil_div(extent, lanes), max(1, _RUN_BYTES // dtype.itemsize // lanes))
    width = vectors * lanes
    tiles = (*columns[:across], ceil_div(extent, width), *columns[across + 1 :])
    memory = builder.private(dtype, (vectors, length, 2, lanes), "tile")
    radices = tuple(one.radix for one in problem.passes)

    with _each_tile(builder, tiles, length * width) as corner:
        start = corner[across] * width
        tile = _Tile(
            builder, memory, vectors, lanes, width if extent % width == 0 else extent - start
        )

        def column(offset: Index) -> Position:
            return (*corner[:across], start + offset, *corner[across + 1 :])[: len(problem.columns)]

        with contextlib.ExitStack() as loops:
            digits = tuple(loops.enter_context(builder.loop(radix)) for radix in radices)
            source, target = flatten(digits, radices), flatten(digits[::-1], radices[::-1])
            if tile.filled % lanes != 0:
                tile.clear_spare_lanes(target)
            tile.for_columns(
                lambda at, kept: kept.write(target, problem.read(builder, column(at), source))
            )
        with builder.loop(vectors, stop=ceil_div(tile.filled, lanes)) as vector:
            for one in problem.passes:
                tile.run_pass(one, vector)
        with builder.loop(problem.result_shape[node.axis]) as k:
            tile.for_columns(lambda at, kept: problem.write(builder, column(at), k, kept.read_part))
    return builder.finish()


def _lane_axis(columns: Position, lanes: int) -> int:
    """The last axis that fills a vector, or else the longest."""
    filled = [min(extent, lanes) if isinstance(extent, int) else lanes for extent in columns]
    return max(reversed(range(len(columns))), key=filled.__getitem__)


@contextlib.contextmanager
def _each_tile(builder: KernelBuilder, tiles: Position, points: int) -> Iterator[Position]:
    """A group takes enough tiles to have `_GROUP_POINTS`, from the last axes first."""
    counts: list[int] = []
    for extent in reversed(tiles):
        count = math.ceil(_GROUP_POINTS / (points * math.prod(counts)))
        counts.insert(0, min(count, extent) if isinstance(extent, int) else count)
    with contextlib.ExitStack() as loops:
        corner = []
        for extent, count in zip(tiles, counts, strict=True):
            first = builder.group(ceil_div(extent, count)) * count
            corner.append(first + loops.enter_context(builder.loop(count)))
            loops.enter_context(builder.when(below(corner[-1], extent)))
        yield tuple(corner)


@attrs.frozen
class _Tile:
    builder: KernelBuilder
    memory: Buffer
    vectors: int
    lanes: int
    filled: Index
    """How many columns there are from the tile's first one on."""

    def _column(self, vector: Index, lane: Index) -> Points:
        return Points(self.builder, lambda number, part: self.memory[vector, number, part, lane])

    def clear_spare_lanes(self, number: Index) -> None:
        """The lanes past the last column are computed too, so they must hold numbers."""
        builder, zero = self.builder, Literal(0, self.memory.dtype)
        with (
            builder.when(below(self.filled, self.vectors * self.lanes)),
            builder.loop(self.vectors) as vector,
            builder.loop(self.lanes, LoopKind.VECTOR) as lane,
        ):
            self._column(vector, lane).write(number, (zero, zero))

    def for_columns(self, emit: Callable[[Index, Points], None]) -> None:
        """Emit code for each column: in whole vectors, and then one at a time."""
        builder, lanes = self.builder, self.lanes
        with builder.loop(self.vectors) as vector:
            left = self.filled - vector * lanes
            with builder.when(at_least(left, lanes)), builder.loop(lanes, LoopKind.VECTOR) as lane:
                emit(vector * lanes + lane, self._column(vector, lane))
            if self.filled % lanes != 0:
                with (
                    builder.when(below(left, lanes)),
                    builder.loop(lanes) as lane,
                    builder.when(below(lane, left)),
                ):
                    emit(vector * lanes + lane, self._column(vector, lane))

    def run_pass(self, one: Pass, vector: Index) -> None:
        builder = self.builder
        with (
            builder.loop(one.blocks) as block,
            builder.loop(one.span) as offset,
            builder.loop(self.lanes, LoopKind.VECTOR) as lane,
        ):
            column = self._column(vector, lane)
            points = Points(
                builder, lambda k, part: column.locate(one.position(block, k, offset), part)
            )
            one.butterfly(builder, points.read, points.write, offset, lane, self.lanes)
