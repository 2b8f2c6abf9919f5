"""Choose the tiles of a matrix product on a CPU, from the width and number of its registers."""

import math

import attrs

from treadle.ir import (
    Index,
    Quotient,
    Remainder,
    Traits,
    ceil_div,
    product,
    stride,
    subexpressions,
    tile_size,
)
from treadle.plugins.matmul._problem import Problem

# Tuned on Ice Lake and Zen 3, on the benchmark's models and on a product of 1024 cubed.
_PANEL_BYTES = 36 * 1024  # of a depth block of a panel, which should stay in the first-level cache
_TOTALS_BYTES = 128 * 1024
_BLOCK_ROWS = 128
_ENOUGH_GROUPS = 64  # fewer would balance badly, so row blocks are then halved
_FMAS_IN_FLIGHT = 8  # two units, with a latency of four cycles
_WIDTH_COSTS = {1: 2, 2: 1.02, 3: 1, 4: 1}  # by vectors: a narrow tile loads more for each FMA


@attrs.frozen
class Tiling:
    lanes: int
    vectors: int  # across a micro-tile, and so across a panel: nr is `vectors * lanes`
    height: int  # of a micro-tile: mr
    tiles: int  # in a row block: mc is `tiles * height`
    depth_block: int  # kc
    run: int  # a divisor of kc, over which the left operand has a constant stride
    packs_first: bool  # in a kernel of its own, rather than a depth block at a time

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def row_block(self) -> int:
        return self.tiles * self.height

    def chains(self, rows: int, depth: Index) -> int:
        """How many partial sums a micro-tile of so few rows keeps, each over every n-th step.

        One sum for each result would leave every FMA waiting for the one before it.
        """
        fitting = (n for n in (4, 2) if n * rows * self.vectors <= _FMAS_IN_FLIGHT)
        return next((n for n in fitting if self.run % n == 0 and depth % n == 0), 1)


def _padding_cost(extent: Index, tile: int) -> float:
    """The work done for each unit of useful work."""
    return ceil_div(extent, tile) * tile / extent if isinstance(extent, int) and extent else 1


def choose_tiling(problem: Problem, traits: Traits) -> Tiling:
    rows, depth, columns = problem.rows, problem.segment_depth, problem.columns
    lanes = tile_size(columns, traits.lanes(problem.dtype))
    # Three quarters of the registers accumulate. The width depends on the columns alone, so
    # that programs for different row counts share their packed weights.
    accumulators = traits.vector_registers * 3 // 4
    widths = (3, 4, 2, 1) if accumulators >= 24 else (2, 1)
    vectors = min(widths, key=lambda v: _padding_cost(columns, v * lanes) * _WIDTH_COSTS[v])
    row_bytes = vectors * lanes * problem.accumulator.itemsize
    tallest = min(12, accumulators // vectors)
    height = min(range(tallest, 0, -1), key=lambda h: _padding_cost(rows, h) * (1 + 1 / h))

    has_many_rows = isinstance(rows, int) and rows > 2 * _BLOCK_ROWS
    packs_first = depth != 0 and (
        problem.has_fixed_weights or has_many_rows or problem.segments > 1 or problem.taps > 1
    )
    # A group that packs for itself takes more rows, since each row block repeats that work.
    most = _BLOCK_ROWS if packs_first else 2 * _BLOCK_ROWS
    most = min(most, _TOTALS_BYTES // (row_bytes * problem.segments))
    groups = product((*problem.batch, ceil_div(rows, most), ceil_div(columns, vectors * lanes)))
    if isinstance(groups, int) and groups < (_ENOUGH_GROUPS if packs_first else 4):
        most = min(most, _BLOCK_ROWS // 2)
    depth_block, run = even_depth_block(problem, _PANEL_BYTES // row_bytes)
    tiles = even_tiles(rows, height, most)
    return Tiling(lanes, vectors, height, tiles, depth_block, run, packs_first)


def even_block(extent: Index, limit: int) -> int:
    """The least size that cuts the extent into as few blocks as `limit` does."""
    if not isinstance(extent, int) or not extent:
        return limit
    blocks = ceil_div(extent, limit)
    return ceil_div(extent, blocks)


def even_tiles(rows: Index, height: int, most: int) -> int:
    """The micro-tiles in a row block of about `most` rows, so that all blocks are nearly alike."""
    tiles = ceil_div(most, height)
    return even_block(ceil_div(rows, height), tiles) if isinstance(rows, int) else tiles


def even_depth_block(problem: Problem, limit: int) -> tuple[int, int]:
    """A depth block of at most `limit`, and its `Tiling.run`."""
    offset, k = problem.addressing("left")
    divisions = (p for p in subexpressions(offset) if isinstance(p, Quotient | Remainder))
    # The left operand's stride changes only at multiples of this. If it is zero, it never does.
    divisors = [d.right for d in divisions if isinstance(d.right, int) and stride(d.left, k)]
    period = math.gcd(*divisors)
    run = next((n for n in range(min(period, limit), 2, -1) if period % n == 0), 1)
    block = ceil_div(even_block(problem.segment_depth, limit // run * run), run) * run
    return block, run if run > 1 else block
