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
_SLAB_BYTES = 36 * 1024
_TOTALS_BYTES = 128 * 1024
_BAND_ROWS = 128  # halved if that leaves fewer groups than this, which would balance badly:
_ENOUGH_GROUPS = 64
_WIDTH_COSTS = {1: 2, 2: 1.02, 3: 1, 4: 1}  # by vectors: a narrow tile loads more for each FMA


@attrs.frozen
class Tiling:
    lanes: int
    vectors: int  # across a register tile, and so across a panel
    height: int  # of a register tile
    tiles: int  # in a band
    slab: int
    seam: int  # the depth of a run over which the left operand has a plain stride
    packs_first: bool  # in a kernel of its own, rather than a slab at a time

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def band(self) -> int:
        return self.tiles * self.height


def padded(extent: Index, tile: int) -> float:
    """The work done for each unit of useful work."""
    return -(-extent // tile) * tile / extent if isinstance(extent, int) and extent else 1


def choose_tiling(problem: Problem, traits: Traits) -> Tiling:
    rows, depth, columns = problem.rows, problem.depth // problem.parts, problem.columns
    lanes = tile_size(columns, traits.lanes(problem.dtype))
    # Three quarters of the registers accumulate. The width depends on the columns alone, so
    # that programs for different row counts share their packed weights.
    accumulators = traits.vector_registers * 3 // 4
    widths = (3, 4, 2, 1) if accumulators >= 24 else (2, 1)
    vectors = min(widths, key=lambda v: padded(columns, v * lanes) * _WIDTH_COSTS[v])
    row_bytes = vectors * lanes * problem.dtype.accumulator.itemsize
    tallest = min(12, accumulators // vectors)
    height = min(range(tallest, 0, -1), key=lambda h: padded(rows, h) * (1 + 1 / h))

    # A group that packs for itself takes more rows, since each band repeats that work.
    packs_first = problem.has_fixed_weights or (isinstance(rows, int) and rows > 2 * _BAND_ROWS)
    packs_first = (packs_first or problem.parts > 1 or problem.taps > 1) and depth != 0
    most = min(_BAND_ROWS * (2 - packs_first), _TOTALS_BYTES // (row_bytes * problem.parts))
    groups = product((*problem.batch, ceil_div(rows, most), ceil_div(columns, vectors * lanes)))
    if isinstance(groups, int) and groups < (_ENOUGH_GROUPS if packs_first else 4):
        most = min(most, _BAND_ROWS // 2)
    slab, seam = even_slab(problem, _SLAB_BYTES // row_bytes)
    return Tiling(lanes, vectors, height, even_tiles(rows, height, most), slab, seam, packs_first)


def even_tiles(rows: Index, height: int, most: int) -> int:
    """The tiles in a band of about `most` rows, so that all bands are nearly alike."""
    tiles = -(-most // height)
    if isinstance(rows, int):
        needed = -(-rows // height)
        tiles = -(-needed // -(-needed // tiles))
    return tiles


def even_slab(problem: Problem, limit: int) -> tuple[int, int]:
    """A slab no deeper than `limit`, and its seam."""
    depth, seam = problem.depth // problem.parts, _seam(problem)
    unit = next((n for n in range(min(seam, limit), 2, -1) if seam % n == 0), 1)
    slab = limit // unit * unit
    if isinstance(depth, int) and depth:
        slab = -(-depth // (unit * -(-depth // slab))) * unit
    return slab, unit if unit > 1 else slab


def _seam(problem: Problem) -> int:
    """A length that the left operand's runs along the depth are multiples of, or zero."""
    offset, k = problem.addressing("left")
    divisions = (p for p in subexpressions(offset) if isinstance(p, Quotient | Remainder))
    return math.gcd(*(d.right for d in divisions if isinstance(d.right, int) and stride(d.left, k)))
