"""A matrix product on a CPU, blocked as in BLIS.

A group computes a row block (mc rows) by a packed panel (nr columns), a depth block (kc) at a time.
That block of the panel stays in the first-level cache, while a micro-tile (mr x nr) in registers
walks down the row block.

         nr             kc           nr
       +----+      +--------+      +----+
    mr |tile|  +=  |  left  |  @   |    |
       +----+      +--------+      |    | kc
       |    | mc   |        |      +----+
       +----+      +--------+      panel
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from treadle.ir import (
    Buffer,
    Index,
    Kernel,
    KernelBuilder,
    Load,
    LoopKind,
    Op,
    Prefetch,
    Traits,
    apply,
    at_least,
    below,
    ceil_div,
    maximum,
    minimum,
)
from treadle.pipeline import Choice
from treadle.plugins.matmul._choices import tiling_for, tiling_values
from treadle.plugins.matmul._one_row import multiply_one_row, suits_one_row
from treadle.plugins.matmul._packing import pack
from treadle.plugins.matmul._prefetch import LINE_BYTES, prefetch_panel, prefetch_results
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._tiling import Tiling
from treadle.schedule import covering_sizes, vector_loop

UNROLL = LoopKind.UNROLL
_TINY = 1 << 15  # multiplications: about 2 us on Zen 3, which would not repay starting threads


def cpu_choices(problem: Problem, traits: Traits, *before: Kernel) -> Iterator[Choice]:
    def build(**values: Any) -> list[Kernel]:
        return [*before, *_kernels(problem, tiling_for(problem, traits, **values))]

    return Choice.grid(build, **tiling_values(problem, traits))


def _kernels(problem: Problem, tiling: Tiling) -> list[Kernel]:
    """The product, after a kernel that packs the right operand if that pays."""
    if not tiling.packs_first:
        return [multiply(problem, tiling, None)]
    builder, packed = KernelBuilder("pack"), packed_panels(problem, tiling)
    *batch, panel = (builder.group(extent) for extent in packed.shape[:-2])
    whole = 0, problem.depth
    pack(builder, problem, tiling, batch, panel, whole, lambda *at: packed[*batch, panel, *at])
    if not suits_one_row(problem, tiling):
        return [builder.finish(), multiply(problem, tiling, packed)]
    # As two kernels, of which a call starts one: PoCL makes slow code of one that holds both.
    kernels = [builder.finish(), multiply_one_row(problem, tiling, packed)]
    if problem.rows != 1:
        kernels.append(multiply(problem, tiling, packed, skips_one_row=True))
    return kernels


def packed_panels(problem: Problem, tiling: Tiling) -> Buffer:
    shape = (*problem.batch, ceil_div(problem.columns, tiling.width), problem.depth, tiling.width)
    return Buffer(problem.dtype, shape, label="packed")


def _is_tiny(problem: Problem) -> bool:
    """Whether one group should take all panels. Symbolic rows count as a small batch."""
    work = problem.depth * problem.columns * (problem.rows if isinstance(problem.rows, int) else 4)
    return (
        problem.has_fixed_weights and isinstance(work, int) and work <= _TINY and not problem.batch
    )


def multiply(
    problem: Problem, tiling: Tiling, packed: Buffer | None, *, skips_one_row: bool = False
) -> Kernel:
    """Without `packed` panels, each group packs a depth block of its panel just before its use."""
    builder, dtype, rows = KernelBuilder(problem.node.name), problem.accumulator, problem.rows
    lanes, height, width, kc = tiling.lanes, tiling.height, tiling.width, tiling.depth_block
    depth, tiles = problem.segment_depth, tiling.tiles
    row_blocks, depth_blocks = ceil_div(rows, tiling.row_block), maximum(ceil_div(depth, kc), 1)
    # Row blocks of one size, which threads can share evenly. `Tiling` sees to it for constant rows.
    own_tiles = tiles if isinstance(rows, int) else ceil_div(ceil_div(rows, height), row_blocks)
    batch = [builder.group(extent) for extent in problem.batch]
    started = minimum(row_blocks, maximum(2 * rows - 2, 0)) if skips_one_row else row_blocks
    top = builder.group(started) * own_tiles * height
    panels, nest = ceil_div(problem.columns, width), contextlib.ExitStack()
    panel = nest.enter_context(builder.loop(panels)) if _is_tiny(problem) else builder.group(panels)
    totals = builder.private(dtype, (problem.segments, tiling.row_block, width), "totals")
    lower = [ceil_div(height, 2)] if skips_one_row else [1, ceil_div(height, 2)]
    heights = [*lower, height] if problem.wants_lower_tiles else [height]
    register_rows = max(used * tiling.chains(used, depth) for used in heights)
    registers = builder.private(dtype, (register_rows, width), "tile")
    right = builder.private(dtype, (width,), "right")
    source = packed or builder.private(dtype, (kc, width), "panel")
    prefetch_step = minimum(LINE_BYTES // problem.dtype.itemsize, ceil_div(width, own_tiles))

    def rank_one_update(tile: Index, used_rows: int, start: Index, k: Index, chain: int) -> None:
        at = (*batch, panel, start + k) if packed else (k,)
        with vector_loop(builder, width, lanes, UNROLL) as j:
            builder.store(right[j], Load(source[*at, j]).cast(dtype))
        # Each micro-tile asks for a share of the next depth block. A single row reads the panel
        # as one stream, which the hardware follows faster by itself.
        if packed and used_rows > 1:
            ahead = (tile * kc + k) * prefetch_step
            builder.emit(Prefetch(packed[*batch, panel, start + kc, ahead]))
        with builder.loop(used_rows, UNROLL) as i:
            row = top + tile * height + i
            if rows % height != 0:
                # Past the last row, compute that row again: it costs less than a mask.
                row = minimum(row, rows - 1)
            left = builder.let(problem.left(builder, batch, row, start + k).cast(dtype))
            with vector_loop(builder, width, lanes, UNROLL) as j:
                total = registers[chain * used_rows + i, j]
                builder.store(total, apply(Op.FMA, left, Load(right[j]), Load(total)))

    def micro_kernel(segment: Index, depth_block: Index, tile: Index, used_rows: int) -> None:
        """Add the product over one depth block to the totals of one micro-tile."""
        start, remaining = segment * depth + depth_block * kc, depth - depth_block * kc
        chains = tiling.chains(used_rows, depth)
        with (
            builder.loop(chains * used_rows, UNROLL) as i,
            vector_loop(builder, width, lanes, UNROLL) as j,
        ):
            builder.store(registers[i, j], 0)
        with (
            builder.loop(kc // tiling.run, stop=ceil_div(remaining, tiling.run)) as run,
            builder.loop(
                tiling.run // chains, stop=(remaining - run * tiling.run) // chains
            ) as step,
        ):
            for chain in range(chains):
                k = run * tiling.run + step * chains + chain
                rank_one_update(tile, used_rows, start, k, chain)
        for chain in range(1, chains):
            with (
                builder.loop(used_rows, UNROLL) as i,
                vector_loop(builder, width, lanes, UNROLL) as j,
            ):
                part = Load(registers[chain * used_rows + i, j])
                builder.store(registers[i, j], Load(registers[i, j]) + part)
        with (
            builder.when(at_least(depth_block, 1)),
            builder.loop(used_rows, UNROLL) as i,
            vector_loop(builder, width, lanes, UNROLL) as j,
        ):
            earlier = Load(totals[segment, tile * height + i, j])
            builder.store(registers[i, j], Load(registers[i, j]) + earlier)
        with builder.loop(used_rows, UNROLL) as i, vector_loop(builder, width, lanes, UNROLL) as j:
            builder.store(totals[segment, tile * height + i, j], Load(registers[i, j]))

    def epilogue(first: Index, count: int) -> None:
        """Finish `count` rows of the row block, from its row `first`."""
        stop = minimum(own_tiles * height, rows - top) - first
        with builder.loop(count, stop=stop) as i, vector_loop(builder, width, lanes) as j:
            row, column = top + first + i, panel * width + j
            with builder.when(below(row, rows) + below(column, problem.columns)):
                problem.finish_segments(
                    builder, batch, row, column, lambda segment: Load(totals[segment, first + i, j])
                )

    with builder.loop(problem.segments) as segment, builder.loop(depth_blocks) as depth_block:
        start, is_last = depth_block * kc, at_least(depth_block, depth_blocks - 1)
        if not packed:
            pack(builder, problem, tiling, batch, panel, (start, kc), lambda *at: source[at])
        with builder.loop(tiles, stop=minimum(own_tiles, ceil_div(rows - top, height))) as tile:
            first_row = top + tile * height
            if not packed:
                next_panel, share = (panel + 1) * width, (tile, own_tiles)
                prefetch_panel(builder, problem, tiling, batch, start, next_panel, share)
            if problem.segments == 1:
                with builder.when(is_last):
                    prefetch_results(builder, problem, tiling, batch, first_row, panel * width)
            for used_rows, fits in covering_sizes(heights, rows - first_row):
                with builder.when(fits):
                    micro_kernel(segment, depth_block, tile, used_rows)
            if problem.segments == 1:
                # At once, while the prefetched lines are still there: rows that lie a power of two
                # apart share a few sets of the cache, so a whole row block would not fit.
                with builder.when(is_last):
                    epilogue(tile * height, height)
    if problem.segments > 1:
        epilogue(0, tiling.row_block)
    nest.close()
    return builder.finish()
