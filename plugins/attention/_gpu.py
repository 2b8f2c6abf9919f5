"""Attention on a GPU: a square of threads, with the queries and a block's weights in local memory.

Thread (y, x) has every `side`-th query from y. It scores them against every `side`-th key from x,
and sums every `side`-th column of their output from x.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator

import attrs

from treadle.ir import (
    Buffer,
    Expr,
    Index,
    Kernel,
    Literal,
    Load,
    LoopKind,
    Op,
    Traits,
    apply,
    below,
    ceil_div,
    tile_size,
)
from treadle.pipeline import Choice
from treadle.plugins.attention._problem import (
    Head,
    Problem,
    greater,
    normalised,
    round_up,
    safe_max,
    weight,
)

UNROLL = LoopKind.UNROLL
_MOST_SUMS = 64  # registers of a thread that may hold its output


@attrs.frozen
class Tiling:
    side: int
    queries: int  # of one thread
    keys: int  # of one thread, in one block

    def local_shapes(self, problem: Problem) -> dict[str, tuple[int, int]]:
        """An odd row length spreads a column over the banks."""
        side, rows, block = self.side, self.side * self.queries, self.side * self.keys
        return {
            "queries": (rows, round_up(problem.head_dim, side) + 1),
            "keys": (block, side + 1),
            "weights": (rows, block + 1),
            "values": (side, round_up(problem.value_dim, side)),
            "partial": (rows, side + 1),
        }


def tilings(problem: Problem, traits: Traits) -> list[Tiling]:
    """Those that fit the device, largest first."""
    side = 2 ** int(math.log2(min(16, math.isqrt(traits.max_threads))))
    most = [tile_size(ceil_div(extent, side), 4) for extent in (problem.seqlen_q, problem.seqlen_k)]
    sizes = ((4, 4), (2, 4), (2, 2), (1, 2), (1, 1))
    return [
        tiling
        for tiling in dict.fromkeys(Tiling(side, *map(min, size, most)) for size in sizes)
        if tiling.queries * ceil_div(problem.value_dim, side) <= _MOST_SUMS
        and sum(map(math.prod, tiling.local_shapes(problem).values())) * problem.dtype.itemsize
        <= traits.local_bytes
    ]


def gpu_choices(problem: Problem, traits: Traits) -> Iterator[Choice]:
    smaller = attrs.evolve(traits, max_threads=min(64, traits.max_threads))
    for tiling in dict.fromkeys(tilings(problem, traits) + tilings(problem, smaller)):
        yield Choice(attrs.asdict(tiling), functools.partial(_kernels, problem, tiling))


def _kernels(problem: Problem, tiling: Tiling) -> list[Kernel]:
    head, dtype, side = Head.of(problem), problem.dtype, tiling.side
    builder, seqlen_q, seqlen_k = head.builder, problem.seqlen_q, problem.seqlen_k
    depth_blocks, columns = ceil_div(problem.head_dim, side), ceil_div(problem.value_dim, side)
    top = builder.group(ceil_div(seqlen_q, side * tiling.queries)) * side * tiling.queries
    y, x = builder.thread(side), builder.thread(side)
    queries, keys, weights, values, partial = (
        builder.local(dtype, shape, label) for label, shape in tiling.local_shapes(problem).items()
    )
    scores = builder.private(dtype, (tiling.queries, tiling.keys), "scores")
    output = builder.private(dtype, (tiling.queries, columns), "results")
    row_max, row_sum = (builder.private(dtype, (tiling.queries,)) for _ in range(2))

    @contextlib.contextmanager
    def own(count: int, thread: Index) -> Iterator[tuple[Index, Index]]:
        """A place among this thread's registers, and the same place in the group's tile."""
        with builder.loop(count, UNROLL) as k:
            yield k, k * side + thread

    def fold(row: Index, total: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        for other in range(side):
            total = builder.let(combine(total, builder.load(partial[row, other])))
        return total

    def add_product(sums: Buffer, at: tuple[Index, Index], left: Expr, right: Expr) -> None:
        builder.store(sums[at], apply(Op.FMA, left, right, Load(sums[at])))

    def multiply_keys(first_key: Index) -> None:
        with own(tiling.queries, y) as (i, _), own(tiling.keys, x) as (j, _):
            builder.store(scores[i, j], 0)
        with builder.loop(depth_blocks) as depth_block:
            start = depth_block * side
            with own(tiling.keys, y) as (_, key):
                inside = below(first_key + key, seqlen_k) + below(start + x, problem.head_dim)
                builder.store(keys[key, x], head.key(first_key + key, start + x, inside))
            with builder.loop(side) as k, own(tiling.queries, y) as (i, row):
                query = builder.load(queries[row, start + k])
                with own(tiling.keys, x) as (j, key):
                    add_product(scores, (i, j), query, Load(keys[key, k]))

    def online_softmax(first_key: Index) -> None:
        """Turn the products into weights, and rescale the output so far."""
        with own(tiling.queries, y) as (i, row):
            builder.store(partial[row, x], Load(row_max[i]))
            with own(tiling.keys, x) as (j, key):
                product = builder.load(scores[i, j])
                builder.store(scores[i, j], -math.inf)
                with builder.when(below(top + row, seqlen_q) + below(first_key + key, seqlen_k)):
                    builder.store(scores[i, j], head.score(top + row, first_key + key, product))
                best = greater(builder.load(partial[row, x]), builder.load(scores[i, j]))
                builder.store(partial[row, x], best)
        with own(tiling.queries, y) as (i, row):
            old_max = builder.load(row_max[i])
            new_max = fold(row, old_max, greater)
            builder.store(row_max[i], new_max)
            shift = builder.let(safe_max(new_max))
            builder.store(row_sum[i], Load(row_sum[i]) * weight(old_max, shift))
            with own(tiling.keys, x) as (j, _):
                builder.store(scores[i, j], weight(Load(scores[i, j]), shift))
        with own(tiling.queries, y) as (i, row):
            powers = (Load(scores[i, j]) for j in range(tiling.keys))
            builder.store(partial[row, x], functools.reduce(operator.add, powers))
        with own(tiling.queries, y) as (i, row):
            old_sum = builder.load(row_sum[i])
            builder.store(row_sum[i], old_sum + fold(row, Literal(0, dtype), operator.add))
            reciprocal = builder.let(1 / Load(row_sum[i]))
            rescale = builder.let(normalised(old_sum, reciprocal))
            with own(columns, x) as (j, _):
                builder.store(output[i, j], Load(output[i, j]) * rescale)
            with own(tiling.keys, x) as (j, key):
                builder.store(weights[row, key], normalised(Load(scores[i, j]), reciprocal))

    def multiply_values(first_key: Index) -> None:
        with builder.loop(tiling.keys) as step:
            with own(columns, x) as (_, column):
                position = first_key + step * side + y
                inside = below(position, seqlen_k) + below(column, problem.value_dim)
                builder.store(values[y, column], head.value(position, column, inside))
            with builder.loop(side) as k, own(tiling.queries, y) as (i, row):
                probability = builder.load(weights[row, step * side + k])
                with own(columns, x) as (j, column):
                    add_product(output, (i, j), probability, Load(values[k, column]))

    with own(tiling.queries, y) as (i, row):
        with builder.loop(depth_blocks) as depth_block:
            k = depth_block * side + x
            inside = below(top + row, seqlen_q) + below(k, problem.head_dim)
            builder.store(queries[row, k], head.query(top + row, k, inside))
        builder.store(row_max[i], -math.inf)
        builder.store(row_sum[i], 0)
        with own(columns, x) as (j, _):
            builder.store(output[i, j], 0)
    with builder.loop(ceil_div(seqlen_k, side * tiling.keys)) as key_block:
        first_key = key_block * side * tiling.keys
        multiply_keys(first_key)
        online_softmax(first_key)
        multiply_values(first_key)
    with (
        own(tiling.queries, y) as (i, row),
        own(columns, x) as (j, column),
        builder.when(below(top + row, seqlen_q) + below(column, problem.value_dim)),
    ):
        head.finish(top + row, column, head.result(Load(output[i, j]), Load(row_sum[i])))
    return [builder.finish()]
