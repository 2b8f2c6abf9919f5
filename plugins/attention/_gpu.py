"""Attention on a GPU: a square of threads, with the queries and a block's weights in local memory.

Thread (y, x) has the queries of stripe y. It scores them against every `side`-th key from x, and
sums every `side`-th column of their results from x.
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
from treadle.plugins.attention._problem import Head, Problem, fraction, higher, origin, weight

UNROLL = LoopKind.UNROLL
_MOST_SUMS = 64  # registers of a thread that may hold results


@attrs.frozen
class Tiling:
    side: int
    queries: int  # of one thread
    keys: int  # of one thread, in one block

    def local_shapes(self, problem: Problem) -> dict[str, tuple[int, int]]:
        """An odd row length spreads a column over the banks."""
        side, rows, block = self.side, self.side * self.queries, self.side * self.keys
        return {
            "queries": (rows, -(-problem.depth // side) * side + 1),
            "keys": (block, side + 1),
            "weights": (rows, block + 1),
            "values": (side, -(-problem.width // side) * side),
            "partial": (rows, side + 1),
        }


def tilings(problem: Problem, traits: Traits) -> list[Tiling]:
    """Those that fit the device, largest first."""
    side = 1 << min(16, math.isqrt(traits.max_threads)).bit_length() - 1
    most = [tile_size(ceil_div(extent, side), 4) for extent in (problem.rows, problem.length)]
    sizes = ((4, 4), (2, 4), (2, 2), (1, 2), (1, 1))
    return [
        tiling
        for tiling in dict.fromkeys(Tiling(side, *map(min, size, most)) for size in sizes)
        if tiling.queries * -(-problem.width // side) <= _MOST_SUMS
        and sum(map(math.prod, tiling.local_shapes(problem).values())) * problem.dtype.itemsize
        <= traits.local_bytes
    ]


def gpu_choices(problem: Problem, traits: Traits) -> Iterator[Choice]:
    smaller = attrs.evolve(traits, max_threads=min(64, traits.max_threads))
    for tiling in dict.fromkeys(tilings(problem, traits) + tilings(problem, smaller)):
        yield Choice(attrs.asdict(tiling), functools.partial(_kernels, problem, tiling))


def _kernels(problem: Problem, tiling: Tiling) -> list[Kernel]:
    head, dtype, side = Head.of(problem), problem.dtype, tiling.side
    builder, rows, length = head.builder, problem.rows, problem.length
    slabs, columns = (-(-extent // side) for extent in (problem.depth, problem.width))
    top = builder.group(ceil_div(rows, side * tiling.queries)) * side * tiling.queries
    y, x = builder.thread(side), builder.thread(side)
    queries, keys, weights, values, partial = (
        builder.local(dtype, shape, label) for label, shape in tiling.local_shapes(problem).items()
    )
    scores = builder.private(dtype, (tiling.queries, tiling.keys), "scores")
    results = builder.private(dtype, (tiling.queries, columns), "results")
    peak, total = (builder.private(dtype, (tiling.queries,)) for _ in range(2))

    @contextlib.contextmanager
    def own(count: int, thread: Index) -> Iterator[tuple[Index, Index]]:
        """A place among this thread's registers, and the same place in the group's tile."""
        with builder.loop(count, UNROLL) as k:
            yield k, k * side + thread

    def fold(line: Index, start: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        for other in range(side):
            start = builder.let(combine(start, builder.load(partial[line, other])))
        return start

    def add_product(sums: Buffer, at: tuple[Index, Index], left: Expr, right: Expr) -> None:
        builder.store(sums[at], apply(Op.FMA, left, right, Load(sums[at])))

    with own(tiling.queries, y) as (i, line):
        with builder.loop(slabs) as slab:
            inside = below(top + line, rows) + below(k := slab * side + x, problem.depth)
            builder.store(queries[line, k], head.query(top + line, k, inside))
        builder.store(peak[i], -math.inf)
        builder.store(total[i], 0)
        with own(columns, x) as (j, _):
            builder.store(results[i, j], 0)

    with builder.loop(ceil_div(length, side * tiling.keys)) as number:
        first = number * side * tiling.keys
        with own(tiling.queries, y) as (i, _), own(tiling.keys, x) as (j, _):
            builder.store(scores[i, j], 0)
        with builder.loop(slabs) as slab:
            with own(tiling.keys, y) as (_, key):
                inside = below(first + key, length) + below(slab * side + x, problem.depth)
                builder.store(keys[key, x], head.key(first + key, slab * side + x, inside))
            with builder.loop(side) as k, own(tiling.queries, y) as (i, line):
                query = builder.load(queries[line, slab * side + k])
                with own(tiling.keys, x) as (j, key):
                    add_product(scores, (i, j), query, Load(keys[key, k]))

        with own(tiling.queries, y) as (i, line):
            builder.store(partial[line, x], Load(peak[i]))
            with own(tiling.keys, x) as (j, key):
                product = builder.load(scores[i, j])
                builder.store(scores[i, j], -math.inf)
                with builder.when(below(top + line, rows) + below(first + key, length)):
                    builder.store(scores[i, j], head.score(top + line, first + key, product))
                best = higher(builder.load(partial[line, x]), builder.load(scores[i, j]))
                builder.store(partial[line, x], best)
        with own(tiling.queries, y) as (i, line):
            earlier = builder.load(peak[i])
            builder.store(peak[i], highest := fold(line, earlier, higher))
            start = builder.let(origin(highest))
            builder.store(total[i], Load(total[i]) * weight(earlier, start))
            with own(tiling.keys, x) as (j, _):
                builder.store(scores[i, j], weight(Load(scores[i, j]), start))
        with own(tiling.queries, y) as (i, line):
            shares = (Load(scores[i, j]) for j in range(tiling.keys))
            builder.store(partial[line, x], functools.reduce(operator.add, shares))
        with own(tiling.queries, y) as (i, line):
            kept = builder.load(total[i])
            builder.store(total[i], kept + fold(line, Literal(0, dtype), operator.add))
            reciprocal = builder.let(1 / Load(total[i]))
            scale = builder.let(fraction(kept, reciprocal))
            with own(columns, x) as (j, _):
                builder.store(results[i, j], Load(results[i, j]) * scale)
            with own(tiling.keys, x) as (j, key):
                builder.store(weights[line, key], fraction(Load(scores[i, j]), reciprocal))

        with builder.loop(tiling.keys) as slab:
            with own(columns, x) as (_, column):
                position = first + slab * side + y
                inside = below(position, length) + below(column, problem.width)
                builder.store(values[y, column], head.value(position, column, inside))
            with builder.loop(side) as k, own(tiling.queries, y) as (i, line):
                share = builder.load(weights[line, slab * side + k])
                with own(columns, x) as (j, column):
                    add_product(results, (i, j), share, Load(values[k, column]))

    with (
        own(tiling.queries, y) as (i, line),
        own(columns, x) as (j, column),
        builder.when(below(top + line, rows) + below(column, problem.width)),
    ):
        head.finish(top + line, column, head.result(Load(results[i, j]), Load(total[i])))
    return [builder.finish()]
