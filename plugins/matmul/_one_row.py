"""One row times a packed panel, as in each step of a decoder.

Each weight is used once, so the product takes as long as memory takes to deliver them. A core
fetches several runs of addresses faster than one, so the panel is read in strips side by side, each
with totals of its own. On Zen 3, four strips give 18 GB/s where one gives 12.
"""

from treadle.ir import (
    Buffer,
    Index,
    Kernel,
    KernelBuilder,
    Load,
    LoopKind,
    Op,
    apply,
    below,
    ceil_div,
    maximum,
    minimum,
)
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._tiling import Tiling
from treadle.schedule import vector_loop

UNROLL = LoopKind.UNROLL
_STRIPS = 4
_LEAST_WEIGHTS = 1 << 16  # fewer may well be in a cache
_LEAST_DEPTH = 64  # a shorter panel is only a few cache lines to a strip


def suits_one_row(problem: Problem, tiling: Tiling) -> bool:
    """Whether the product has many weights, and may have one row, read at a constant stride."""
    if problem.rows != 1 and not problem.wants_lower_tiles:
        return False
    is_plain = problem.segments == problem.taps == 1 and tiling.run == tiling.depth_block
    depth, columns = problem.depth, problem.columns
    if not (is_plain and isinstance(depth, int) and isinstance(columns, int)):
        return False
    return depth >= _LEAST_DEPTH and depth * columns >= _LEAST_WEIGHTS


def multiply_one_row(problem: Problem, tiling: Tiling, packed: Buffer) -> Kernel:
    """A kernel that has no groups unless there is exactly one row."""
    builder = KernelBuilder(problem.node.name)
    batch = [builder.group(extent) for extent in problem.batch]
    row = builder.group(minimum(problem.rows, maximum(2 - problem.rows, 0)))
    panel = builder.group(ceil_div(problem.columns, tiling.width))
    dtype, lanes, width = problem.accumulator, tiling.lanes, tiling.width
    length, block = problem.depth // _STRIPS, tiling.depth_block
    strips = builder.private(dtype, (_STRIPS, width), "strips")
    totals = builder.private(dtype, (width,), "row")

    def accumulate(target: Buffer, at: tuple[Index, ...], k: Index) -> None:
        left = builder.let(problem.left(builder, batch, row, k).cast(dtype))
        with vector_loop(builder, width, lanes, UNROLL) as j:
            right = Load(packed[*batch, panel, k, j]).cast(dtype)
            builder.store(target[*at, j], apply(Op.FMA, left, right, Load(target[*at, j])))

    with vector_loop(builder, width, lanes, UNROLL) as j:
        builder.store(totals[j], 0)
    # A depth block at a time, so that no sum is longer than it is with more rows.
    with builder.loop(ceil_div(length, block)) as outer:
        with builder.loop(_STRIPS, UNROLL) as s, vector_loop(builder, width, lanes, UNROLL) as j:
            builder.store(strips[s, j], 0)
        with (
            builder.loop(block, stop=length - outer * block) as step,
            builder.loop(_STRIPS, UNROLL) as s,
        ):
            accumulate(strips, (s,), s * length + outer * block + step)
        with builder.loop(_STRIPS, UNROLL) as s, vector_loop(builder, width, lanes, UNROLL) as j:
            builder.store(totals[j], Load(totals[j]) + Load(strips[s, j]))
    with builder.loop(problem.depth % _STRIPS) as rest:
        accumulate(totals, (), _STRIPS * length + rest)
    with vector_loop(builder, width, lanes) as j:
        column = panel * width + j
        with builder.when(below(column, problem.columns)):
            problem.finish_segments(builder, batch, row, column, lambda _: Load(totals[j]))
    return builder.finish()
