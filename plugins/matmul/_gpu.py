"""A matrix product on a GPU: tiles of both operands in local memory, a micro-tile per thread."""

import contextlib
import math
from collections.abc import Iterator

from treadle.ir import (
    Index,
    Kernel,
    KernelBuilder,
    Load,
    LoopKind,
    Op,
    Traits,
    apply,
    below,
    ceil_div,
    product,
    tile_size,
)
from treadle.pipeline import Choice
from treadle.plugins.matmul._problem import Problem

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR

_LANES = 4
_PADDING = 4  # keeps vectors aligned, and spreads a transposing store over the banks
_LARGE = 1 << 21  # outputs enough to give over a hundred multiprocessors a 128 x 128 tile each


def gpu_choices(problem: Problem, traits: Traits) -> Iterator[Choice]:
    """A group is a square of `side` threads each way, and a thread has `rows` x `columns`."""
    rows, columns, dtype = problem.rows, problem.columns, problem.dtype.accumulator
    side = 2 ** int(math.log2(min(16, math.isqrt(traits.max_threads))))
    outputs = product((*problem.batch, rows, columns))
    is_large = isinstance(outputs, int) and outputs >= _LARGE and dtype.itemsize <= 4
    most_vectors = 2 if is_large else 1
    down, along = (tile_size(ceil_div(e, side * _LANES), most_vectors) for e in (rows, columns))
    two_fit = 2 * side * (2 * side * _LANES + _PADDING) * dtype.itemsize <= traits.local_bytes
    others = [_LANES, 2 * _LANES] if two_fit else [_LANES]
    return Choice.grid(
        lambda side, rows, columns: [_kernel(problem, side, rows // _LANES, columns // _LANES)],
        side=[side, min(side, 8)],
        rows=[down * _LANES, *others],
        columns=[along * _LANES, *others],
    )


def _kernel(problem: Problem, side: int, down: int, along: int) -> Kernel:
    """A thread's micro-tile has `down` x `along` vectors, and a depth block is `side` deep."""
    builder, dtype = KernelBuilder(problem.node.name), problem.dtype.accumulator
    rows, depth, columns = problem.rows, problem.depth, problem.columns
    height, width = down * side * _LANES, along * side * _LANES

    batch = [builder.group(extent) for extent in problem.batch]
    top = builder.group(ceil_div(rows, height)) * height
    first_column = builder.group(ceil_div(columns, width)) * width
    y, x = builder.thread(side), builder.thread(side)
    left_block = builder.local(dtype, (side, height + _PADDING), "left")
    right_block = builder.local(dtype, (side, width + _PADDING), "right")
    tile = builder.private(dtype, (down, _LANES, along, _LANES), "tile")
    left = builder.private(dtype, (down, _LANES), "left")
    right = builder.private(dtype, (along, _LANES), "right")

    @contextlib.contextmanager
    def vectors(count: int, inner: LoopKind = VECTOR) -> Iterator[tuple[Index, Index]]:
        with builder.loop(count, UNROLL) as vector, builder.loop(_LANES, inner) as lane:
            yield vector, lane

    @contextlib.contextmanager
    def share(extent: int, depth_is_contiguous: bool) -> Iterator[tuple[Index, Index]]:
        """This thread's (k, place) pairs in a tile. Neighbouring threads read neighbours."""
        with builder.loop(extent // side, UNROLL) as step:
            flat = (step * side + y) * side + x
            yield (x, step * side + y) if depth_is_contiguous else (flat // extent, flat % extent)

    def place(thread: Index, vector: Index, lane: Index) -> Index:
        return (vector * side + thread) * _LANES + lane

    with vectors(down, UNROLL) as i, vectors(along) as j:
        builder.store(tile[*i, *j], 0)
    with builder.loop(ceil_div(depth, side)) as depth_block:
        start = depth_block * side
        with share(height, problem.is_depth_contiguous("left")) as (k, row):
            inside = below(top + row, rows) + below(start + k, depth)
            element = problem.left(builder, batch, top + row, start + k, inside)
            builder.store(left_block[k, row], element.cast(dtype))
        with share(width, problem.is_depth_contiguous("right")) as (k, column):
            inside = below(first_column + column, columns) + below(start + k, depth)
            element = problem.right(builder, batch, start + k, first_column + column, inside)
            builder.store(right_block[k, column], element.cast(dtype))
        with builder.loop(side) as k:
            with vectors(down) as i:
                builder.store(left[i], Load(left_block[k, place(y, *i)]))
            with vectors(along) as j:
                builder.store(right[j], Load(right_block[k, place(x, *j)]))
            with vectors(down, UNROLL) as i, vectors(along) as j:
                total = apply(Op.FMA, Load(left[i]), Load(right[j]), Load(tile[*i, *j]))
                builder.store(tile[*i, *j], total)
    with vectors(down, UNROLL) as i, vectors(along) as j:
        row, column = top + place(y, *i), first_column + place(x, *j)
        with builder.when(below(row, rows) + below(column, columns)):
            problem.finish(builder, batch, row, column, Load(tile[*i, *j]))
    return builder.finish()
