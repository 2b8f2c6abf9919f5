"""A product of boolean matrices on a CPU, which stops as soon as its answers are known.

A strip of results in one row takes the depth a block at a time, until all of it is true. Lanes run
along the strip. If the columns are few or are not neighbours, a strip is one result, and lanes run
along the depth.
"""

import functools
import operator

from treadle.ir import (
    Assign,
    DType,
    Holds,
    Index,
    IndexValue,
    Kernel,
    KernelBuilder,
    Let,
    Literal,
    Load,
    Temp,
    Traits,
    at_least,
    ceil_div,
    minimum,
    tile_size,
)
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._vector._product import is_at_least
from treadle.schedule import vector_loop

_BLOCK = 32  # steps of the depth between two tests
_STRIPS = (4, 2, 1)  # in vectors
_GROUP = 64  # rows, and strips in each


def multiply_booleans(problem: Problem, traits: Traits) -> Kernel:
    builder, dtype = KernelBuilder(problem.node.name), problem.accumulator
    rows, depth, columns, lanes = problem.rows, problem.depth, problem.columns, traits.lanes(dtype)
    is_across = problem.is_contiguous_across("right") and is_at_least(columns, lanes)
    if not (is_across or is_at_least(depth, _BLOCK)):
        lanes = 1
    widths = (n * lanes for n in _STRIPS if is_at_least(columns, n * lanes))
    width = next(widths) if is_across else 1
    height, strips = tile_size(rows, _GROUP), tile_size(ceil_div(columns, width), _GROUP)
    blocks = ceil_div(depth, _BLOCK)
    batch = [builder.group(extent) for extent in problem.batch]
    top = builder.group(ceil_div(rows, height)) * height
    left = builder.group(ceil_div(columns, strips * width)) * strips * width
    found = builder.private(dtype, (max(width, lanes),), "found")
    entries = [Load(found[j]) for j in range(max(width, lanes))]

    def merge(place: Index, row: Index, column: Index, k: Index) -> None:
        term = problem.widened("left", builder, batch, row, k)
        term &= problem.widened("right", builder, batch, column, k)
        builder.store(found[place], Load(found[place]) | term)

    def add_block(row: Index, first: Index, start: Index) -> None:
        if is_across:
            with (
                builder.loop(_BLOCK, stop=depth - start) as k,
                vector_loop(builder, width, lanes, stop=columns - first) as j,
            ):
                merge(j, row, first + j, start + k)
        else:
            with vector_loop(builder, _BLOCK, lanes, stop=depth - start) as k:
                merge(k % lanes, row, first, start + k)

    with (
        builder.loop(height, stop=rows - top) as i,
        builder.loop(strips, stop=ceil_div(columns - left, width)) as strip,
    ):
        # The last strip moves back, so that it needs no mask, which is slow for bytes.
        row, own = top + i, left + strip * width
        first = minimum(own, columns - width) if is_across and isinstance(columns, int) else own
        with vector_loop(builder, found.size, lanes) as j:  # nothing waits for a missing column
            builder.store(
                found[j], Holds(at_least(first + j, columns)).cast(dtype) if is_across else 0
            )
        is_known = functools.reduce(operator.and_ if is_across else operator.or_, entries)
        if is_at_least(depth, _BLOCK + 1):
            block, goes_on = Temp(DType.INT64), Temp(DType.BOOL)
            builder.emit(
                Let(block, Literal(0, DType.INT64)), Let(goes_on, Holds(at_least(depth, 1)))
            )
            with builder.loop_while(goes_on):
                add_block(row, first, builder.index(block, blocks) * _BLOCK)
                builder.emit(Assign(block, block + 1))
                builder.emit(Assign(goes_on, (block < IndexValue(blocks)) & (is_known < 1)))
        else:
            add_block(row, first, 0)
        with vector_loop(builder, width, min(width, lanes), stop=columns - own) as j:
            answer = Load(found[own - first + j]) if is_across else is_known
            problem.finish(builder, batch, row, own + j, answer)
    return builder.finish()
