"""Copy a slab of the right operand into a panel, whose rows a register tile reads as vectors."""

import itertools
from collections.abc import Callable, Sequence

from treadle.ir import (
    Access,
    Expr,
    Holds,
    Index,
    KernelBuilder,
    Load,
    LoopKind,
    Op,
    apply,
    below,
    minimum,
)
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._tiling import Tiling

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR


def pack(
    builder: KernelBuilder,
    problem: Problem,
    tiling: Tiling,
    batch: Sequence[Index],
    panel: Index,
    span: tuple[Index, Index],
    target: Callable[[Index, Index], Access],
) -> None:
    """`span` is the slab's start and its length. `target` takes a row and a column of the slab."""
    (start, length), lanes, left = span, tiling.lanes, panel * tiling.width
    count, is_whole = minimum(length, problem.depth - start), length == problem.depth

    def ordered(step: Index) -> Index:
        return problem.in_memory_order(step) if is_whole else step

    def element(step: Index, place: Index) -> Expr:
        column = left + place
        inside = below(column, problem.columns)
        return problem.right(builder, batch, start + ordered(step), column, inside)

    done: Index = 0
    if lanes > 2 and problem.is_transposed and (is_whole or problem.taps == 1):
        done = count // lanes * lanes
        square = [builder.private(problem.dtype, (lanes, lanes)) for _ in range(lanes.bit_length())]
        with (
            builder.loop(tiling.vectors) as vector,
            builder.loop(length // lanes, stop=count // lanes) as block,
        ):
            with builder.loop(lanes, UNROLL) as row, builder.loop(lanes, VECTOR) as lane:
                builder.store(
                    square[0][row, lane], element(block * lanes + lane, vector * lanes + row)
                )
            for bit, (old, new) in enumerate(itertools.pairwise(square)):
                with builder.loop(lanes, UNROLL) as row, builder.loop(lanes, VECTOR) as lane:
                    # Swap one bit of the row with that of the lane.
                    ours, theirs = row // 2**bit % 2, lane // 2**bit % 2
                    other = old[row + (1 - 2 * ours) * 2**bit, lane + (1 - 2 * theirs) * 2**bit]
                    stays = Holds((ours - theirs, theirs - ours))
                    builder.store(
                        new[row, lane], apply(Op.SELECT, stays, Load(old[row, lane]), Load(other))
                    )
            with builder.loop(lanes, UNROLL) as row, builder.loop(lanes, VECTOR) as lane:
                at = target(ordered(block * lanes + row), vector * lanes + lane)
                builder.store(at, Load(square[-1][row, lane]).cast(at.buffer.dtype))
        if isinstance(problem.depth, int) and problem.depth % lanes == length % lanes == 0:
            return
    with (
        builder.loop(length, stop=count - done) as step,
        builder.loop(tiling.vectors) as vector,
        builder.loop(lanes, VECTOR) as lane,
    ):
        at = target(ordered(done + step), place := vector * lanes + lane)
        builder.store(at, element(done + step, place).cast(at.buffer.dtype))
