"""A matrix product on a CPU.

A group computes a band of rows by a panel of columns, a slab of the depth at a time. The
panel's slab stays in the first-level cache while register tiles walk down the band.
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
    below,
    ceil_div,
    maximum,
    minimum,
)
from treadle.pipeline import Choice
from treadle.plugins.matmul._choices import tiling_for, tiling_values
from treadle.plugins.matmul._packing import pack
from treadle.plugins.matmul._prefetch import LINE_BYTES, prefetch_panel, prefetch_results
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._tiling import Tiling

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR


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
    return [builder.finish(), multiply(problem, tiling, packed)]


def packed_panels(problem: Problem, tiling: Tiling) -> Buffer:
    shape = (*problem.batch, ceil_div(problem.columns, tiling.width), problem.depth, tiling.width)
    return Buffer(problem.dtype, shape, label="packed")


def multiply(problem: Problem, tiling: Tiling, packed: Buffer | None) -> Kernel:
    builder, dtype, rows = KernelBuilder(problem.node.name), problem.dtype.accumulator, problem.rows
    lanes, height, width = tiling.lanes, tiling.height, tiling.width
    batch = [builder.group(extent) for extent in problem.batch]
    bands = ceil_div(rows, tiling.band)
    steps = tiling.tiles if isinstance(rows, int) else ceil_div(ceil_div(rows, height), bands)
    top = builder.group(bands) * steps * height  # even bands, which threads can share evenly
    panel = builder.group(ceil_div(problem.columns, width))
    totals = builder.private(dtype, (problem.parts, tiling.band, width), "totals")
    tile = builder.private(dtype, (height, width), "tile")
    right = builder.private(dtype, (width,), "right")
    source = packed or builder.private(dtype, (tiling.slab, width), "panel")
    depth = problem.depth // problem.parts
    slabs = maximum(ceil_div(depth, tiling.slab), 1)
    share = minimum(LINE_BYTES // problem.dtype.itemsize, ceil_div(width, steps))

    @contextlib.contextmanager
    def across(kind: LoopKind = UNROLL) -> Iterator[Index]:
        with builder.loop(tiling.vectors, kind) as vector, builder.loop(lanes, VECTOR) as lane:
            yield vector * lanes + lane

    def accumulate(first: Index, lines: int, start: Index, k: Index, ahead: Index) -> None:
        at = (*batch, panel, start + k) if packed else (k,)
        with across() as place:
            builder.store(right[place], Load(source[*at, place]).cast(dtype))
        if packed:  # the tiles of a band share out the next slab, which follows in memory
            builder.emit(Prefetch(packed[*batch, panel, start + tiling.slab, ahead]))
        with builder.loop(lines, UNROLL) as line:
            # Past the last row, compute that row again: it costs less than a mask.
            row = first + line if rows % height == 0 else minimum(first + line, rows - 1)
            left = builder.let(problem.left(builder, batch, row, start + k).cast(dtype))
            with across() as place:
                total = apply(Op.FMA, left, Load(right[place]), Load(tile[line, place]))
                builder.store(tile[line, place], total)

    def run_tile(part: Index, number: Index, step: Index, lines: int) -> None:
        start, remaining = part * depth + number * tiling.slab, depth - number * tiling.slab
        with builder.loop(lines, UNROLL) as line, across() as place:
            builder.store(tile[line, place], 0)
        with (
            builder.loop(tiling.slab // tiling.seam, stop=ceil_div(remaining, tiling.seam)) as run,
            builder.loop(tiling.seam, stop=remaining - run * tiling.seam) as inner,
        ):
            k = run * tiling.seam + inner
            accumulate(top + step * height, lines, start, k, (step * tiling.slab + k) * share)
        with builder.when((number - 1,)), builder.loop(lines, UNROLL) as line, across() as place:
            earlier = Load(totals[part, step * height + line, place])
            builder.store(tile[line, place], Load(tile[line, place]) + earlier)
        with builder.loop(lines, UNROLL) as line, across() as place:
            builder.store(totals[part, step * height + line, place], Load(tile[line, place]))

    def finish(first: Index, count: int) -> None:
        """Run the epilogue on `count` rows of the band."""
        stop = minimum(steps * height, rows - top) - first
        with builder.loop(count, stop=stop) as offset, across(LoopKind.SERIAL) as place:
            line = first + offset
            row, column = top + line, panel * width + place
            with builder.when(below(row, rows) + below(column, problem.columns)):
                problem.finish_parts(
                    builder, batch, row, column, lambda part: Load(totals[part, line, place])
                )

    # Rows that are symbolic may be few, as in a decoder, so their last tile may be a lower one.
    heights = [height] if isinstance(rows, int) else sorted({1, -(-height // 2), height})
    with builder.loop(problem.parts) as part, builder.loop(slabs) as number:
        is_last_slab = (number + 1 - slabs,)
        if not packed:
            span = number * tiling.slab, tiling.slab
            pack(builder, problem, tiling, batch, panel, span, lambda *at: source[at])
        with builder.loop(tiling.tiles, stop=minimum(steps, ceil_div(rows - top, height))) as step:
            left = rows - top - step * height
            if not packed:
                ahead = number * tiling.slab, (panel + 1) * width
                prefetch_panel(builder, problem, tiling, batch, *ahead, (step, steps))
            if problem.parts == 1:
                with builder.when(is_last_slab):
                    prefetch_results(builder, problem, tiling, batch, rows - left, panel * width)
            for lower, lines in zip([0, *heights], heights, strict=False):
                fits = (left - lower - 1,) * (lower > 0) + (lines - left,) * (lines < height)
                with builder.when(fits):
                    run_tile(part, number, step, lines)
            if problem.parts == 1:
                # At once, while the prefetched lines are still there: rows that lie a power of two
                # apart share a few sets of the cache, so a whole band of them would not fit.
                with builder.when(is_last_slab):
                    finish(step * height, height)
    if problem.parts > 1:
        finish(0, tiling.band)
    return builder.finish()
