"""A matrix product on a CPU.

A group computes a band of rows by a panel of columns, a slab of the depth at a time. The
panel's slab stays in the first-level cache while register tiles walk down the band.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import attrs

from treadle.ir import (
    Buffer,
    Index,
    Kernel,
    KernelBuilder,
    Load,
    LoopKind,
    Op,
    Prefetch,
    Quotient,
    Remainder,
    Traits,
    apply,
    below,
    ceil_div,
    maximum,
    minimum,
    product,
    subexpressions,
    tile_size,
    variables,
)
from treadle.plugins.matmul._problem import Problem

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR


# Tuned on an Ice Lake Xeon (48 KB L1, 1.25 MB L2), on MiniLM and on a product of 1024 cubed.
_SLAB_BYTES = 36 * 1024
_BAND_ROWS = 128  # halved if that leaves fewer groups than this, which would balance badly:
_ENOUGH_GROUPS = 64
_WIDTH_COSTS = {1: 2, 2: 1.02, 3: 1, 4: 1}  # by vectors: a narrow tile loads more for each FMA


@attrs.frozen
class _Tiling:
    lanes: int
    vectors: int  # across a register tile, and so across a panel
    height: int  # of a register tile
    tiles: int  # in a band
    slab: int
    seam: int  # the depth of a run over which the left operand has a plain stride

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def band(self) -> int:
        return self.tiles * self.height


def _padded(extent: Index, tile: int) -> float:
    """The work done for each unit of useful work."""
    return -(-extent // tile) * tile / extent if isinstance(extent, int) and extent else 1


def _choose(problem: Problem, traits: Traits) -> _Tiling:
    rows, depth, columns = problem.rows, problem.depth, problem.columns
    lanes = tile_size(columns, traits.lanes(problem.dtype))
    # Three quarters of the registers accumulate. The width depends on the columns alone, so
    # that programs for different row counts share their packed weights.
    accumulators = traits.vector_registers * 3 // 4
    widths = (3, 4, 2, 1) if accumulators >= 24 else (2, 1)
    vectors = min(widths, key=lambda v: _padded(columns, v * lanes) * _WIDTH_COSTS[v])
    tallest = min(12, accumulators // vectors)
    height = min(range(tallest, 0, -1), key=lambda h: _padded(rows, h) * (1 + 1 / h))
    groups = product(
        (*problem.batch, ceil_div(rows, _BAND_ROWS), ceil_div(columns, vectors * lanes))
    )
    tiles = _BAND_ROWS // (1 + (isinstance(groups, int) and groups < _ENOUGH_GROUPS)) // height
    if isinstance(rows, int):
        needed = -(-rows // height)
        tiles = -(-needed // -(-needed // tiles))
    offset, k = problem.addressing("left")
    divisions = (p for p in subexpressions(offset) if isinstance(p, Quotient | Remainder))
    seams = [division.right for division in divisions if k in variables(division)]
    limit = _SLAB_BYTES // (vectors * lanes * problem.dtype.accumulator.itemsize)
    seam = math.gcd(*(s for s in seams if isinstance(s, int)))
    unit = next((n for n in range(min(seam, limit), 2, -1) if seam % n == 0), 1)
    slab = limit // unit * unit
    if isinstance(depth, int) and depth:
        slab = -(-depth // (unit * -(-depth // slab))) * unit
    return _Tiling(lanes, vectors, height, tiles, slab, unit if unit > 1 else slab)


def cpu_kernels(problem: Problem, traits: Traits) -> list[Kernel]:
    """The product, after a kernel that packs the right operand if that is a weight."""
    tiling = _choose(problem, traits)
    if not problem.has_fixed_weights or problem.depth == 0:
        return [_multiply(problem, tiling, None)]
    builder = KernelBuilder("pack")
    panels = ceil_div(problem.columns, tiling.width)
    packed = Buffer(
        problem.dtype, (*problem.batch, panels, problem.depth, tiling.width), label="packed"
    )
    batch, panel = [builder.group(extent) for extent in problem.batch], builder.group(panels)
    with builder.loop(problem.depth) as k:
        _pack_row(builder, problem, tiling, batch, k, panel, packed, (*batch, panel, k))
    return [builder.finish(), _multiply(problem, tiling, packed)]


def _pack_row(
    builder: KernelBuilder,
    problem: Problem,
    tiling: _Tiling,
    batch: Sequence[Index],
    k: Index,
    panel: Index,
    target: Buffer,
    at: Sequence[Index],
) -> None:
    with builder.loop(tiling.vectors) as vector, builder.loop(tiling.lanes, VECTOR) as lane:
        place = vector * tiling.lanes + lane
        column = panel * tiling.width + place
        value = problem.right(builder, batch, k, column, below(column, problem.columns))
        builder.store(target[*at, place], value.cast(target.dtype))


def _multiply(problem: Problem, tiling: _Tiling, packed: Buffer | None) -> Kernel:
    builder, dtype, rows = KernelBuilder(problem.node.name), problem.dtype.accumulator, problem.rows
    lanes, height, width = tiling.lanes, tiling.height, tiling.width
    batch = [builder.group(extent) for extent in problem.batch]
    bands = ceil_div(rows, tiling.band)
    steps = tiling.tiles if isinstance(rows, int) else ceil_div(ceil_div(rows, height), bands)
    top = builder.group(bands) * steps * height  # even bands, which threads can share evenly
    panel = builder.group(ceil_div(problem.columns, width))
    totals = builder.private(dtype, (tiling.band, width), "totals")
    tile = builder.private(dtype, (height, width), "tile")
    right = builder.private(dtype, (width,), "right")
    source = packed or builder.private(dtype, (tiling.slab, width), "panel")
    slabs = maximum(ceil_div(problem.depth, tiling.slab), 1)
    share = minimum(lanes, ceil_div(width, steps))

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

    def run_tile(number: Index, step: Index, lines: int) -> None:
        start = number * tiling.slab
        remaining = problem.depth - start
        with builder.loop(lines, UNROLL) as line, across() as place:
            builder.store(tile[line, place], 0)
        with (
            builder.loop(tiling.slab // tiling.seam, stop=ceil_div(remaining, tiling.seam)) as run,
            builder.loop(tiling.seam, stop=remaining - run * tiling.seam) as inner,
        ):
            k = run * tiling.seam + inner
            accumulate(top + step * height, lines, start, k, (step * tiling.slab + k) * share)
        with builder.when((number - 1,)), builder.loop(lines, UNROLL) as line, across() as place:
            earlier = Load(totals[step * height + line, place])
            builder.store(tile[line, place], Load(tile[line, place]) + earlier)
        with builder.loop(lines, UNROLL) as line, across() as place:
            builder.store(totals[step * height + line, place], Load(tile[line, place]))

    # Rows that are symbolic may be few, as in a decoder, so their last tile may be a lower one.
    heights = [height] if isinstance(rows, int) else sorted({1, -(-height // 2), height})
    with builder.loop(slabs) as number:
        if not packed:
            with builder.loop(tiling.slab, stop=problem.depth - number * tiling.slab) as k:
                at = number * tiling.slab + k
                _pack_row(builder, problem, tiling, batch, at, panel, source, (k,))
        with builder.loop(tiling.tiles, stop=minimum(steps, ceil_div(rows - top, height))) as step:
            left = rows - top - step * height
            for lower, lines in zip([0, *heights], heights, strict=False):
                fits = (left - lower - 1,) * (lower > 0) + (lines - left,) * (lines < height)
                with builder.when(fits):
                    run_tile(number, step, lines)
    with (
        builder.loop(tiling.band, stop=minimum(steps * height, rows - top)) as line,
        across(LoopKind.SERIAL) as place,
    ):
        row, column = top + line, panel * width + place
        with builder.when(below(row, rows) + below(column, problem.columns)):
            problem.finish(builder, batch, row, column, Load(totals[line, place]))
    return builder.finish()
