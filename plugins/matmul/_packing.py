"""Copy a depth block of an operand, most often into a panel whose rows are read as vectors."""

from collections.abc import Callable, Sequence

from treadle.ir import (
    Access,
    Buffer,
    Expr,
    Holds,
    Index,
    KernelBuilder,
    Load,
    LoopKind,
    Mask,
    Op,
    apply,
    at_least,
    at_most,
    below,
    minimum,
)
from treadle.plugins.matmul._prefetch import prefetch_reads
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._tiling import Tiling
from treadle.schedule import vector_loop

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR
_AHEAD = 4  # how many lines before its copy each one is prefetched


def pack(
    builder: KernelBuilder,
    problem: Problem,
    tiling: Tiling,
    batch: Sequence[Index],
    panel: Index,
    span: tuple[Index, Index],
    target: Callable[[Index, Index], Access],
) -> None:
    """`span` is the block's start and its length. `target` takes a row and a column of it."""
    (start, length), lanes = span, tiling.lanes
    count, is_whole = minimum(length, problem.depth - start), length == problem.depth

    def ordered(step: Index) -> Index:
        return problem.in_memory_order(step) if is_whole else step

    def read(step: Index, j: Index) -> Expr:
        column = panel * tiling.width + j
        inside = below(column, problem.columns)
        return problem.right(builder, batch, start + ordered(step), column, inside)

    def write(step: Index, j: Index, value: Expr) -> None:
        access = target(ordered(step), j)
        builder.store(access, value.cast(access.buffer.dtype))

    done: Index = 0
    if lanes > 2 and problem.is_transposed and (is_whole or problem.taps == 1):
        # Read vectors along the depth, and transpose squares of them in registers.
        done = count // lanes * lanes
        square = builder.private(problem.accumulator, (lanes, lanes))
        with (
            builder.loop(tiling.vectors) as vector,
            builder.loop(length // lanes, stop=count // lanes) as block,
        ):
            with builder.loop(lanes, UNROLL) as row, builder.loop(lanes, VECTOR) as lane:
                element = read(block * lanes + lane, vector * lanes + row)
                builder.store(square[row, lane], element.cast(square.dtype))
            square = _transposed(builder, square, lanes)
            with builder.loop(lanes, UNROLL) as row, builder.loop(lanes, VECTOR) as lane:
                write(block * lanes + row, vector * lanes + lane, Load(square[row, lane]))
        if isinstance(problem.depth, int) and problem.depth % lanes == length % lanes == 0:
            return
    with (
        builder.loop(length, stop=count - done) as step,
        vector_loop(builder, tiling.width, lanes) as j,
    ):
        write(done + step, j, read(done + step, j))


def pack_line(
    builder: KernelBuilder,
    read: Callable[[KernelBuilder, int, Index, Mask], Expr],
    target: Callable[[Index, Index], Access],
    layout: tuple[int, int, int],
    length: Index,
) -> None:
    """Copy a contiguous line in pieces, and pad the piece in which its `length` ends with zeros.

    `layout` is the number of pieces, their width, and the lanes of a vector. `read` takes how many
    lines further on to read, and a place in that line. `target` takes a piece and a place in it.
    """
    pieces, width, lanes = layout
    last = length // width

    def copy(piece: Index, j: Index, mask: Mask) -> None:
        access = target(piece, j)
        builder.store(access, read(builder, 0, piece * width + j, mask).cast(access.buffer.dtype))

    with builder.loop(pieces, stop=last) as piece:
        prefetch_reads(builder, lambda scratch: read(scratch, _AHEAD, piece * width, ()))
        with vector_loop(builder, width, lanes, UNROLL) as j:
            copy(piece, j, ())
    with builder.when(below(last, pieces)), vector_loop(builder, width, lanes) as j:
        copy(last, j, below(last * width + j, length))


def _transposed(builder: KernelBuilder, square: Buffer, lanes: int) -> Buffer:
    """Each round swaps one bit of the row with that of the lane, in one shuffle for each row."""
    for bit in range(lanes.bit_length() - 1):
        swapped, distance = builder.private(square.dtype, square.shape), 2**bit
        with builder.loop(lanes, UNROLL) as row, builder.loop(lanes, VECTOR) as lane:
            row_bit, lane_bit = row // distance % 2, lane // distance % 2
            other = square[row + (1 - 2 * row_bit) * distance, lane + (1 - 2 * lane_bit) * distance]
            stays = Holds(at_least(row_bit, lane_bit) + at_most(row_bit, lane_bit))
            chosen = apply(Op.SELECT, stays, Load(square[row, lane]), Load(other))
            builder.store(swapped[row, lane], chosen)
        square = swapped
    return square
