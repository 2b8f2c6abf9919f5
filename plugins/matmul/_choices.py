"""The tilings that are worth a trial on a CPU. Tuning files store these parameters."""

import attrs

from treadle.ir import Index, Traits
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._tiling import Tiling, choose_tiling, even_slab, even_tiles

_BANDS = (32, 64, 128, 256)  # rows
_SLABS = (64, 128, 256, 512)
_MOST_TOTALS_BYTES = 1 << 20  # they are on the stack


def _even(extent: Index, *sizes: int) -> list[int]:
    """For each size, the least that cuts the extent into as many parts. Many then coincide."""
    if not isinstance(extent, int) or not extent:
        return list(sizes)
    return [-(-extent // -(-extent // size)) for size in sizes]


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
    row_bytes = problem.parts * 4 * first.lanes * problem.dtype.accumulator.itemsize
    bands = [band for band in _BANDS if band * row_bytes <= _MOST_TOTALS_BYTES]
    packings = ["first", "inline"] if first.packs_first else ["inline", "first"]
    is_free = not problem.has_fixed_weights and problem.parts == 1 and problem.depth != 0
    return {
        "packing": packings[: 1 + is_free],
        "slab": [first.slab, *_even(problem.depth // problem.parts, *_SLABS)],
        "band": _even(problem.rows, first.band, *bands),
        "tile": [f"{height}x{width}" for height, width in tiles],
    }


def tiling_for(
    problem: Problem, traits: Traits, *, packing: str, slab: int, band: int, tile: str
) -> Tiling:
    """`slab` and `band` are upper limits: the depth and the rows are cut evenly."""
    first, (height, width) = choose_tiling(problem, traits), map(int, tile.split("x"))
    slab, seam = even_slab(problem, slab)
    return attrs.evolve(
        first,
        vectors=width // first.lanes,
        height=height,
        tiles=even_tiles(problem.rows, height, band),
        slab=slab,
        seam=seam,
        packs_first=packing == "first",
    )
