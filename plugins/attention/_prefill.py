"""Many queries, one in each lane: the softmax crosses no lanes, and the keys need no packing.

A group copies a block of keys and values once, and takes each tile of its query block through it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping

import attrs

from treadle.ir import (
    Access,
    DType,
    Expr,
    Index,
    Load,
    LoopKind,
    Mask,
    Op,
    Value,
    apply,
    below,
    ceil_div,
    minimum,
)
from treadle.plugins.attention._masked import MaskedBlocks, may_mask_blocks
from treadle.plugins.attention._problem import Head, greater, normalised, round_up, safe_max, weight
from treadle.schedule import Provider, covering_sizes, vector_loop

UNROLL = LoopKind.UNROLL


@attrs.frozen
class Blocking:
    """A group's query block has up to `tiles` tiles of `vectors * lanes` queries, from `top`."""

    top: Index
    tiles: int
    vectors: int
    lanes: int
    height: int  # of the micro-tiles of both products
    key_block: int  # `height` divides it


def prefill(head: Head, blocking: Blocking, transposed: Mapping[Value, Provider]) -> None:
    builder, problem, dtype = head.builder, head.problem, head.problem.dtype
    lanes, height, key_block = blocking.lanes, blocking.height, blocking.key_block
    head_dim, value_dim, seqlen_q = problem.head_dim, problem.value_dim, problem.seqlen_q
    tiles, width = blocking.tiles, blocking.vectors * lanes
    columns = round_up(value_dim, height)  # of the output, in whole micro-tiles
    queries = builder.private(dtype, (tiles, head_dim, width), "queries")
    keys = builder.private(dtype, (key_block, round_up(head_dim, lanes)), "keys")
    values = builder.private(dtype, (key_block, round_up(columns, lanes)), "values")
    scores = builder.private(dtype, (key_block, width), "scores")
    output = builder.private(dtype, (tiles, round_up(columns, lanes), width), "results")
    row_max, row_sum = (builder.private(dtype, (tiles, width)) for _ in range(2))
    registers = builder.private(dtype, (height, width), "tile")
    new_max, shift, rescale = (builder.private(dtype, (width,)) for _ in range(3))
    block_sum, reciprocal, right = (builder.private(dtype, (width,)) for _ in range(3))
    each_query = functools.partial(vector_loop, builder, lanes=lanes, kind=UNROLL)
    masked = MaskedBlocks(head, queries, lanes, key_block) if may_mask_blocks(problem) else None
    skipped = builder.private(DType.BOOL, (tiles + 1,), "skipped")  # by each tile, and then by all

    @contextlib.contextmanager
    def each_tile() -> Iterator[tuple[Index, Index]]:
        """A tile's number, and its first query."""
        with builder.loop(tiles, stop=ceil_div(seqlen_q - blocking.top, width)) as tile:
            yield tile, blocking.top + tile * width

    def find_skipped(masked: MaskedBlocks, first_key: Index) -> None:
        key_sum, is_finite = masked.measure_block(first_key)
        builder.store(skipped[tiles], True)
        with each_tile() as (tile, top):
            builder.store(skipped[tile], is_finite)
            with builder.loop(width, stop=seqlen_q - top) as q, builder.when(Load(skipped[tile])):
                greatest = builder.load(row_max[tile, q])
                hidden = masked.hides(tile, q, top + q, first_key, key_sum, greatest)
                builder.store(skipped[tile], hidden)
            builder.store(skipped[tiles], Load(skipped[tiles]) & Load(skipped[tile]))

    def is_needed(tile: Index) -> Expr | Mask:
        return ~Load(skipped[tile]) if masked else ()

    def copy_keys_and_values(first_key: Index) -> None:
        """Up to a whole micro-tile, the last key repeats and the spare columns are zero."""
        filled = round_up(value_dim, lanes)
        with builder.loop(key_block, stop=problem.seqlen_k - first_key + height - 1) as j:
            position = minimum(first_key + j, problem.seqlen_k - 1)
            with vector_loop(builder, round_up(head_dim, lanes), lanes) as k:
                builder.store(keys[j, k], head.key(position, k, below(k, head_dim)))
            with vector_loop(builder, filled, lanes) as k:
                builder.store(values[j, k], head.value(position, k, below(k, value_dim)))
            if columns > filled:
                with vector_loop(builder, round_up(columns, lanes) - filled, lanes, UNROLL) as k:
                    builder.store(values[j, filled + k], 0)

    def micro_kernel(
        left_at: Callable[[Index, Index], Access],
        right_at: Callable[[Index, Index], Access],
        used: int,
        depth: int,
        stop: Index | None = None,
    ) -> None:
        """Leave a product in `registers`, for the `used` queries of a tile."""
        with builder.loop(height, UNROLL) as i, each_query(used) as q:
            builder.store(registers[i, q], 0)
        with builder.loop(depth, stop=stop) as k:
            with each_query(used) as q:
                builder.store(right[q], Load(right_at(k, q)))
            with builder.loop(height, UNROLL) as i:
                left = builder.load(left_at(i, k))
                with each_query(used) as q:
                    total = apply(Op.FMA, left, Load(right[q]), Load(registers[i, q]))
                    builder.store(registers[i, q], total)

    def multiply_keys(tile: Index, used: int, count: Index) -> None:
        with builder.loop(key_block // height, stop=ceil_div(count, height)) as step:
            first = step * height
            micro_kernel(
                lambda i, k: keys[first + i, k], lambda k, q: queries[tile, k, q], used, head_dim
            )
            with builder.loop(height, UNROLL) as i, each_query(used) as q:
                builder.store(scores[first + i, q], Load(registers[i, q]))

    def online_softmax(tile: Index, used: int, count: Index, top: Index, first_key: Index) -> None:
        """Turn the products into weights, and find the factors that rescale the output so far."""
        with each_query(used) as q:
            builder.store(new_max[q], Load(row_max[tile, q]))
        with builder.loop(key_block, stop=count) as j, each_query(used) as q:
            with builder.when(below(top + q, seqlen_q)):
                score = head.score(top + q, first_key + j, builder.load(scores[j, q]), transposed)
                builder.store(scores[j, q], score)
            builder.store(new_max[q], greater(builder.load(new_max[q]), builder.load(scores[j, q])))
        with each_query(used) as q:
            builder.store(shift[q], safe_max(builder.load(new_max[q])))
            builder.store(rescale[q], weight(Load(row_max[tile, q]), Load(shift[q])))
            builder.store(row_max[tile, q], Load(new_max[q]))
            builder.store(block_sum[q], 0)
        with builder.loop(key_block, stop=count) as j, each_query(used) as q:
            power = builder.let(weight(Load(scores[j, q]), Load(shift[q])))
            builder.store(scores[j, q], power)
            builder.store(block_sum[q], Load(block_sum[q]) + power)
        with each_query(used) as q:
            old_sum = builder.let(Load(row_sum[tile, q]) * Load(rescale[q]))
            builder.store(row_sum[tile, q], old_sum + Load(block_sum[q]))
            builder.store(reciprocal[q], 1 / Load(row_sum[tile, q]))
            builder.store(rescale[q], normalised(old_sum, Load(reciprocal[q])))
        with builder.loop(key_block, stop=count) as j, each_query(used) as q:
            builder.store(scores[j, q], normalised(Load(scores[j, q]), Load(reciprocal[q])))

    def multiply_values(tile: Index, used: int, count: Index) -> None:
        with builder.loop(columns // height) as step:
            first = step * height
            micro_kernel(
                lambda i, j: values[j, first + i], lambda j, q: scores[j, q], used, key_block, count
            )
            with builder.loop(height, UNROLL) as i, each_query(used) as q:
                at = output[tile, first + i, q]
                builder.store(at, apply(Op.FMA, Load(at), Load(rescale[q]), Load(registers[i, q])))

    with each_tile() as (tile, top):
        with builder.loop(width) as q, builder.loop(head_dim) as k:
            row = minimum(top + q, seqlen_q - 1)  # spare lanes repeat the last query
            builder.store(queries[tile, k, q], head.query(row, k))
        with vector_loop(builder, width, lanes) as q:
            builder.store(row_max[tile, q], -math.inf)
            builder.store(row_sum[tile, q], 0)
            with builder.loop(columns) as column:
                builder.store(output[tile, column, q], 0)
        if masked:
            masked.measure_queries(tile)

    with builder.loop(ceil_div(problem.seqlen_k, key_block)) as block:
        first_key, count = block * key_block, problem.seqlen_k - block * key_block
        if masked:
            find_skipped(masked, first_key)
        with builder.when(is_needed(tiles)):
            copy_keys_and_values(first_key)
        with each_tile() as (tile, top), builder.when(is_needed(tile)):
            for used, fits in covering_sizes(_tile_widths(seqlen_q, width, lanes), seqlen_q - top):
                with builder.when(fits):
                    multiply_keys(tile, used, count)
                    online_softmax(tile, used, count, top, first_key)
                    multiply_values(tile, used, count)

    with each_tile() as (tile, top):
        with builder.loop(value_dim) as column, vector_loop(builder, width, lanes) as q:
            at = output[tile, column, q]
            builder.store(at, head.result(Load(at), Load(row_sum[tile, q])))
        with (
            builder.loop(width, stop=seqlen_q - top) as q,
            vector_loop(builder, round_up(value_dim, lanes), lanes) as column,
            builder.when(below(top + q, seqlen_q) + below(column, value_dim)),
        ):
            head.finish(top + q, column, Load(output[tile, column, q]))


def _tile_widths(seqlen_q: Index, width: int, lanes: int) -> list[int]:
    """How many lanes a tile may use. Each width gets a copy of the code."""
    if not isinstance(seqlen_q, int):
        return list(range(lanes, width + 1, lanes))
    first, last = min(seqlen_q, width), (seqlen_q - 1) % width + 1
    return [round_up(first, lanes), round_up(last, lanes)]
