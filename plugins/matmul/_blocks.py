"""A matrix product on a CPU, for large operands that are best read in long runs.

The kernel in `_cpu.py` walks down a panel of a few columns. If the lines of an operand are steps of
the depth, it then takes one cache line from each, which memory delivers slowly. Here a group
computes a wide block of the results instead. It copies a depth block of each such operand in the
order of its memory, and multiplies the copies in the cache.

         nc                kc              nc
    +-----------+       +------+     +-----------+
    |  totals   | mc += | left |  @  |  panels   | kc
    +-----------+       +------+     +-----------+

A few rows would not repay a copy of the right operand, so they stream it: the depth block is only a
few lines, which the micro-tiles read side by side where they lie. A product of a matrix and its
own transpose skips the micro-tiles below the diagonal.
"""

import contextlib
from collections.abc import Iterator, Sequence

import attrs

from treadle.ir import (
    Buffer,
    Expr,
    Index,
    Kernel,
    KernelBuilder,
    Load,
    LoopKind,
    Mask,
    Op,
    Traits,
    apply,
    below,
    ceil_div,
    maximum,
    minimum,
    stride,
)
from treadle.pipeline import Choice
from treadle.plugins.matmul._packing import pack, pack_line
from treadle.plugins.matmul._prefetch import LINE_BYTES
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._results import ENOUGH_GROUPS, Results, depth_parts
from treadle.plugins.matmul._tiling import Tiling, choose_tiling, even_block, even_tiles
from treadle.schedule import vector_loop

UNROLL = LoopKind.UNROLL

# Tuned on Zen 3, against OpenBLAS.
_CACHED_BYTES = 256 * 1024  # an operand this small stays in the cache, in whatever order it is read
_BLOCK_BYTES = 192 * 1024  # of a copy, or of the totals
_RUN_BYTES = 4096  # a longer run is read no faster
_SIDE = 192  # of a square block, whose copies then cost a few percent of its products
_DEPTH_BLOCK = 128
_FEW_ROWS = 32
_STREAMS = 8  # lines read side by side: as many as one set of the cache holds
_LEAST_SYMMETRIC = 48  # rows and depth from which half the products outweigh the mirroring


def block_choices(problem: Problem, traits: Traits) -> Iterator[Choice]:
    """One candidate, if the product is of this kind. A weight is better packed once, on load."""
    if problem.has_fixed_weights:
        return
    rows, depth, columns = problem.rows, problem.depth, problem.columns
    if not (isinstance(rows, int) and isinstance(depth, int) and isinstance(columns, int)):
        return
    if (
        min(rows, columns) < 2
        or depth < 4 * _STREAMS
        or stride(*problem.addressing("left")) is None
    ):
        return
    tiling, cached = choose_tiling(problem, traits), _CACHED_BYTES // problem.dtype.itemsize
    is_mirrored = min(rows, depth) >= _LEAST_SYMMETRIC and problem.is_symmetric
    walks_left = problem.is_contiguous_across("left") and rows > 2 * tiling.height
    walks_right = problem.is_contiguous_across("right") and columns > 2 * tiling.width
    streams = walks_right and rows <= _FEW_ROWS and depth * columns > cached
    if (
        is_mirrored
        or streams
        or (walks_left and depth > _DEPTH_BLOCK // 2 and depth * rows > cached)
        or (walks_right and rows <= 4 * _FEW_ROWS and depth * columns > 8 * cached)
    ):
        sizes = rows, depth, columns
        blocks = _choose_blocks(problem, tiling, sizes, is_mirrored=is_mirrored, streams=streams)
        yield Choice({"packing": "blocks"}, blocks.kernels)


def _choose_blocks(
    problem: Problem,
    tiling: Tiling,
    sizes: tuple[int, int, int],
    *,
    is_mirrored: bool,
    streams: bool,
) -> "_Blocks":
    rows, depth, columns = sizes
    room, run = (size // problem.accumulator.itemsize for size in (_BLOCK_BYTES, _RUN_BYTES))
    # The fewer times a copy is used, the more its speed counts: so longer runs, and fewer of them.
    most_rows = min(run, max(_SIDE, room // columns // 2))
    most_columns = min(run, max(_SIDE, room // rows // 2))
    if depth < 4 * _DEPTH_BLOCK and rows * columns < ENOUGH_GROUPS * most_rows * most_columns:
        most_rows, most_columns = most_rows // 2, most_columns // 2  # for the threads' sake
    tiles = even_tiles(rows, tiling.height, most_rows)
    panels = even_tiles(columns, tiling.width, most_columns)
    height, width = tiles * tiling.height, panels * tiling.width
    parts = depth_parts(problem, ceil_div(rows, height) * ceil_div(columns, width))
    results = Results(problem, tiling.lanes, parts, is_mirrored)
    most_depth = min(_DEPTH_BLOCK, room // max(height, width), max(32, 4 * min(rows, columns)))
    vectors = ceil_div(even_block(results.longest_part, most_depth), tiling.lanes)
    depth_block = _STREAMS if streams else vectors * tiling.lanes
    tiling = attrs.evolve(tiling, tiles=tiles, depth_block=depth_block)
    return _Blocks(problem, tiling, panels, results, streams)


@attrs.frozen
class _Blocks:
    problem: Problem
    tiling: Tiling
    panels: int  # in a block: nc is `panels * tiling.width`
    results: Results
    streams: bool  # whether the right operand is read where it lies

    def kernels(self) -> list[Kernel]:
        return [self._multiply(), *self.results.kernels_after()]

    def _multiply(self) -> Kernel:
        problem, tiling, panels, results = self.problem, self.tiling, self.panels, self.results
        builder, dtype = KernelBuilder(problem.node.name), problem.accumulator
        rows, columns = problem.rows, problem.columns
        lanes, height, width, kc = tiling.lanes, tiling.height, tiling.width, tiling.depth_block
        mc, nc, per_line = tiling.row_block, panels * width, LINE_BYTES // dtype.itemsize
        batch = [builder.group(extent) for extent in problem.batch]
        part, part_start, part_length = results.open_part(builder)
        top = builder.group(ceil_div(rows, mc)) * mc
        first = builder.group(ceil_div(columns, nc)) * nc
        own_tiles, own_panels = ceil_div(rows - top, height), ceil_div(columns - first, width)
        totals = builder.private(dtype, (tiling.tiles, panels, height, width), "totals")
        registers = builder.private(dtype, (height, width), "tile")
        # Both copies are padded to odd strides, so that their lines spread over the cache's sets.
        packed = builder.private(dtype, (panels, kc + 1, width), "panels")
        copied = builder.private(dtype, (kc, (ceil_div(mc, per_line) | 1) * per_line), "left")
        copies_left = problem.is_contiguous_across("left")

        def is_needed(row: Index, end_column: Index) -> Mask:
            return below(row, end_column) if results.is_mirrored else ()

        def overlap(panel: Index) -> Index:
            """How far a streamed panel moves back, so that the last one needs no mask."""
            moves = self.streams and columns % width != 0
            return maximum(first + (panel + 1) * width - columns, 0) if moves else 0

        def left(tile: Index, i: Index, start: Index, k: Index) -> Expr:
            row = tile * height + i
            if copies_left:
                return builder.load(copied[k, row])
            # Past the last row, compute that row again: it costs less than a mask.
            row = minimum(top + row, rows - 1) if rows % height != 0 else top + row
            return builder.let(problem.widened("left", builder, batch, row, start + k))

        def right(panel: Index, j: Index, start: Index, k: Index) -> Expr:
            if not self.streams:
                return Load(packed[panel, k, j])
            column = first + panel * width - overlap(panel) + j
            return problem.widened("right", builder, batch, column, start + k)

        def micro_kernel(tile: Index, panel: Index, start: Index, count: Index) -> None:
            with builder.loop(height, UNROLL) as i, vector_loop(builder, width, lanes, UNROLL) as j:
                builder.store(registers[i, j], 0)
            with builder.loop(kc, stop=count) as k, builder.loop(lanes, LoopKind.VECTOR) as lane:
                # Values, and not a private array, whose loads GCC would repeat in each FMA.
                places = [vector * lanes + lane for vector in range(tiling.vectors)]
                right_row = [builder.let(right(panel, j, start, k)) for j in places]
                for i in range(height):
                    factor = left(tile, i, start, k)
                    for j, element in zip(places, right_row, strict=True):
                        total = apply(Op.FMA, factor, element, Load(registers[i, j]))
                        builder.store(registers[i, j], total)
            with builder.loop(height, UNROLL) as i, vector_loop(builder, width, lanes, UNROLL) as j:
                place = totals[tile, panel, i, j]
                builder.store(place, Load(place) + Load(registers[i, j]))

        @contextlib.contextmanager
        def each_total() -> Iterator[tuple[Index, Index, Index, Index]]:
            with (
                builder.loop(tiling.tiles, stop=own_tiles) as tile,
                builder.loop(height) as i,
                builder.loop(panels, stop=own_panels) as panel,
                vector_loop(builder, width, lanes) as j,
            ):
                yield tile, panel, i, j

        with builder.when(is_needed(top, first + nc)):
            with each_total() as at:
                builder.store(totals[at], 0)
            blocks = ceil_div(results.longest_part, kc)
            with builder.loop(blocks, stop=ceil_div(part_length, kc)) as block:
                start, count = part_start + block * kc, part_length - block * kc
                if copies_left:
                    self._copy_left(builder, batch, copied, top, (start, count))
                if not self.streams:
                    self._copy_right(builder, batch, packed, first, (start, count))
                with (
                    builder.loop(panels, stop=own_panels) as panel,
                    builder.loop(tiling.tiles, stop=own_tiles) as tile,
                    builder.when(is_needed(top + tile * height, first + (panel + 1) * width)),
                ):
                    micro_kernel(tile, panel, start, count)
            with each_total() as (tile, panel, i, j):
                row, column = top + tile * height + i, first + panel * width + j
                with builder.when(below(row, rows) + below(column, columns)):
                    total = Load(totals[tile, panel, i, overlap(panel) + j])
                    results.put(builder, batch, part, (row, column), total)
        return builder.finish()

    def _copy_left(
        self,
        builder: KernelBuilder,
        batch: Sequence[Index],
        copied: Buffer,
        top: Index,
        span: tuple[Index, Index],
    ) -> None:
        problem, tiling, (start, count) = self.problem, self.tiling, span
        per_line = LINE_BYTES // problem.accumulator.itemsize
        with builder.loop(tiling.depth_block, stop=count) as k:
            pack_line(
                builder,
                lambda b, ahead, i, mask: problem.left(b, batch, top + i, start + k + ahead, mask),
                lambda line, i: copied[k, line * per_line + i],
                (ceil_div(tiling.row_block, per_line), per_line, tiling.lanes),
                problem.rows - top,
            )

    def _copy_right(
        self,
        builder: KernelBuilder,
        batch: Sequence[Index],
        packed: Buffer,
        first: Index,
        span: tuple[Index, Index],
    ) -> None:
        problem, tiling, (start, count) = self.problem, self.tiling, span
        length = problem.columns - first
        if not problem.is_contiguous_across("right"):
            with builder.loop(self.panels, stop=ceil_div(length, tiling.width)) as panel:
                number, block = first // tiling.width + panel, (start, tiling.depth_block)
                pack(builder, problem, tiling, batch, number, block, lambda *at: packed[panel, *at])
            return
        with builder.loop(tiling.depth_block, stop=count) as k:
            step = start + k
            pack_line(
                builder,
                lambda b, ahead, j, mask: problem.right(b, batch, step + ahead, first + j, mask),
                lambda panel, j: packed[panel, k, j],
                (self.panels, tiling.width, tiling.lanes),
                length,
            )
