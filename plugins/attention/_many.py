"""A query in each lane. The softmax then crosses no lanes, and keys and values need no packing."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

from treadle.ir import Buffer, Index, Load, LoopKind, Op, Value, apply, below, ceil_div, minimum
from treadle.plugins.attention._problem import Head, higher, origin, weight
from treadle.schedule import Provider

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR
_BLOCK = 64  # keys. With heads of 64, their block of keys, values and scores fits a 48 KB L1


def side_by_side(
    head: Head, top: Index, vectors: int, lanes: int, height: int, moved: Mapping[Value, Provider]
) -> None:
    """Up to `vectors * lanes` queries from `top`. Both products use register tiles of `height`."""
    builder, problem, span = head.builder, head.problem, vectors * lanes
    dtype, depth, width, rows = problem.dtype, problem.depth, problem.width, problem.rows
    unit = math.lcm(lanes, height)
    tall = -(-width // unit) * unit
    queries = builder.private(dtype, (depth, span), "queries")
    keys = builder.private(dtype, (_BLOCK, -(-depth // lanes) * lanes), "keys")
    values = builder.private(dtype, (_BLOCK, tall), "values")
    scores = builder.private(dtype, (_BLOCK, span), "scores")
    results = builder.private(dtype, (tall, span), "results")
    tile = builder.private(dtype, (height, span), "tile")
    peak, total, start, scale, part, right = (builder.private(dtype, (span,)) for _ in range(6))

    @contextlib.contextmanager
    def across(count: int = vectors, kind: LoopKind = UNROLL) -> Iterator[Index]:
        with builder.loop(count, kind) as vector, builder.loop(lanes, VECTOR) as lane:
            yield vector * lanes + lane

    def multiply(
        left: Callable[[Index, Index], Load], source: Buffer, extent: int, stop: Index
    ) -> None:
        with builder.loop(height, UNROLL) as line, across() as q:
            builder.store(tile[line, q], 0)
        with builder.loop(extent, stop=stop) as k:
            with across() as q:
                builder.store(right[q], Load(source[k, q]))
            with builder.loop(height, UNROLL) as line:
                factor = builder.let(left(line, k))
                with across() as q:
                    builder.store(
                        tile[line, q], apply(Op.FMA, factor, Load(right[q]), Load(tile[line, q]))
                    )

    with builder.loop(span) as q, builder.loop(depth) as k:  # spare lanes repeat the last query
        builder.store(queries[k, q], head.query(minimum(top + q, rows - 1), k))
    with across() as q:
        builder.store(peak[q], -math.inf)
        builder.store(total[q], 0)
    with builder.loop(tall) as column, across() as q:
        builder.store(results[column, q], 0)

    with builder.loop(ceil_div(problem.length, _BLOCK)) as number:
        first, count = number * _BLOCK, problem.length - number * _BLOCK
        with builder.loop(_BLOCK, stop=count + height - 1) as j:
            position = minimum(first + j, problem.length - 1)
            with across(-(-depth // lanes), LoopKind.SERIAL) as k:
                builder.store(keys[j, k], head.key(position, k, below(k, depth)))
            with across(tall // lanes, LoopKind.SERIAL) as k:
                builder.store(values[j, k], head.value(position, k, below(k, width)))
        with builder.loop(_BLOCK // height, stop=ceil_div(count, height)) as step:
            multiply(lambda line, k: Load(keys[step * height + line, k]), queries, depth, depth)
            with builder.loop(height, UNROLL) as line, across() as q:
                builder.store(scores[step * height + line, q], Load(tile[line, q]))

        with across() as q:
            builder.store(scale[q], Load(peak[q]))
        with builder.loop(_BLOCK, stop=count) as j, across() as q:
            with builder.when(below(top + q, rows)):
                score = head.score(top + q, first + j, builder.load(scores[j, q]), moved)
                builder.store(scores[j, q], score)
            builder.store(peak[q], higher(builder.load(peak[q]), builder.load(scores[j, q])))
        with across() as q:
            builder.store(start[q], origin(builder.load(peak[q])))
            builder.store(scale[q], weight(Load(scale[q]), Load(start[q])))
            builder.store(part[q], 0)
        with builder.loop(_BLOCK, stop=count) as j, across() as q:
            share = builder.let(weight(Load(scores[j, q]), Load(start[q])))
            builder.store(scores[j, q], share)
            builder.store(part[q], Load(part[q]) + share)
        with across() as q:
            builder.store(total[q], apply(Op.FMA, Load(total[q]), Load(scale[q]), Load(part[q])))

        with builder.loop(-(-width // height)) as step:
            multiply(lambda line, j: Load(values[j, step * height + line]), scores, _BLOCK, count)
            with builder.loop(height, UNROLL) as line, across() as q:
                at = results[step * height + line, q]
                builder.store(at, apply(Op.FMA, Load(at), Load(scale[q]), Load(tile[line, q])))

    with builder.loop(width) as column, across() as q:
        builder.store(results[column, q], head.normalise(Load(results[column, q]), Load(total[q])))
    with (
        builder.loop(span, stop=rows - top) as q,
        across(-(-width // lanes), LoopKind.SERIAL) as column,
        builder.when(below(top + q, rows) + below(column, width)),
    ):
        head.finish(top + q, column, Load(results[column, q]))
