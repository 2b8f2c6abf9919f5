"""The tilings that are worth a trial on a CPU. Tuning files store these parameters.

There, `slab` is the depth block, `band` the row block, and `tile` the micro-tile.
"""

from treadle.ir import Traits
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._tiling import (
    Tiling,
    choose_tiling,
    even_block,
    even_depth_block,
    even_tiles,
)

_ROW_BLOCKS = (32, 64, 128, 256)
_DEPTH_BLOCKS = (64, 128, 256, 512)
_MOST_TOTALS_BYTES = 1 << 20  # they are on the stack


def tiling_values(problem: Problem, traits: Traits) -> dict[str, list[int] | list[str]]:
    """What each argument of `tiling_for` may be, with the best guess first."""
    first, spare = choose_tiling(problem, traits), traits.vector_registers - 1
    tiles = [(first.height, first.width)]
    for width in range(4 * first.lanes, 0, -first.lanes):
        if isinstance(problem.columns, int) and width - first.lanes >= problem.columns:
            continue
        # A row of the right operand needs registers too, and so does one element of the left.
        tallest = min(14, spare // (width // first.lanes) - 1)
        heights = (tallest, tallest - 1, tallest * 2 // 3) if width > first.lanes else (tallest,)
        rows = problem.rows if isinstance(problem.rows, int) else tallest
        tiles += [(max(1, min(height, rows)), width) for height in heights]
    row_bytes = problem.segments * 4 * first.lanes * problem.accumulator.itemsize
    row_blocks = [first.row_block, *(n for n in _ROW_BLOCKS if n * row_bytes <= _MOST_TOTALS_BYTES)]
    packings = ["first" if first.packs_first else "inline"]
    if not problem.has_fixed_weights and problem.segments == 1 and problem.depth != 0:
        packings.append("inline" if first.packs_first else "first")
    return {
        "packing": packings,
        "slab": [first.depth_block, *(even_block(problem.segment_depth, n) for n in _DEPTH_BLOCKS)],
        "band": [even_block(problem.rows, n) for n in row_blocks],
        "tile": [f"{height}x{width}" for height, width in tiles],
    }


def tiling_for(
    problem: Problem, traits: Traits, *, packing: str, slab: int, band: int, tile: str
) -> Tiling:
    """`slab` and `band` are upper limits: the depth and the rows are cut evenly."""
    lanes = choose_tiling(problem, traits).lanes
    height, width = map(int, tile.split("x"))
    tiles = even_tiles(problem.rows, height, band)
    depth_block, run = even_depth_block(problem, slab)
    return Tiling(lanes, width // lanes, height, tiles, depth_block, run, packing == "first")
