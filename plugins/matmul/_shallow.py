"""A matrix product of a tiny depth on a CPU, such as points times a rotation.

Each result takes only a few multiplications, so storing it sets the pace. The kernel writes out
every term, and stores the results in the order of their memory, a row at a time.
"""

import math
from collections.abc import Iterator

from treadle.ir import (
    Expr,
    Index,
    Kernel,
    KernelBuilder,
    Literal,
    Load,
    LoopKind,
    Op,
    Traits,
    apply,
    ceil_div,
    tile_size,
)
from treadle.pipeline import Choice
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._tiling import even_block
from treadle.schedule import vector_loop

_MOST_DEPTH = 8  # a row's factors then fit in registers
_PIECES = 8  # a row of so few vectors is written out too
_RIGHT_BYTES = 16 * 1024  # of a group's columns, which should stay in the first-level cache
_GROUP = 1 << 14  # results in a group


def shallow_choices(problem: Problem, traits: Traits) -> Iterator[Choice]:
    """One candidate, if the product is of this kind. A weight is better packed once, on load."""
    if problem.has_fixed_weights:
        return
    depth, columns = problem.depth, problem.columns
    if isinstance(depth, int) and 0 < depth <= _MOST_DEPTH and columns not in (0, 1):
        lanes = traits.lanes(problem.dtype)
        yield Choice({"packing": "rows"}, lambda: [_multiply(problem, depth, lanes)])


def _multiply(problem: Problem, depth: int, lanes: int) -> Kernel:
    builder, dtype = KernelBuilder(problem.node.name), problem.accumulator
    rows, columns, kind = problem.rows, problem.columns, LoopKind.SERIAL
    if isinstance(columns, int) and columns <= _PIECES * math.gcd(columns, lanes):
        lanes, kind = math.gcd(columns, lanes), LoopKind.UNROLL  # a masked store is slow
    width = ceil_div(even_block(columns, _RIGHT_BYTES // (depth * dtype.itemsize)), lanes) * lanes
    height = tile_size(rows, max(64, tile_size(_GROUP // width, _GROUP)))
    batch = [builder.group(extent) for extent in problem.batch]
    top = builder.group(ceil_div(rows, height)) * height
    first = builder.group(ceil_div(columns, width)) * width
    copied = builder.private(dtype, (depth, width), "right")
    copies = not problem.is_contiguous_across("right")
    if copies:
        with (
            vector_loop(builder, width, lanes, stop=columns - first) as j,
            builder.loop(depth, LoopKind.UNROLL) as k,
        ):
            builder.store(copied[k, j], problem.widened("right", builder, batch, first + j, k))

    def right(k: int, j: Index) -> Expr:
        if copies:
            return Load(copied[k, j])
        return problem.widened("right", builder, batch, first + j, k)

    with builder.loop(height, stop=rows - top) as i:
        row = (problem.widened("left", builder, batch, top + i, k) for k in range(depth))
        factors = [*map(builder.let, row)]
        with vector_loop(builder, width, lanes, kind, stop=columns - first) as j:
            total: Expr = Literal(0, dtype)
            for k, factor in enumerate(factors):
                total = apply(Op.FMA, factor, right(k, j), total)
            problem.finish(builder, batch, top + i, first + j, total)
    return builder.finish()
