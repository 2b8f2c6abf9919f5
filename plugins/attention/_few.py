"""One query at a time, as in decoding: vectors run along a head, and then along the keys."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator

from treadle.ir import (
    Access,
    Buffer,
    Expr,
    Index,
    Load,
    LoopKind,
    Op,
    Permute,
    Var,
    apply,
    below,
    ceil_div,
    specialise,
)
from treadle.plugins.attention._problem import Head, fraction, higher, origin, weight

_BLOCK = 256  # keys


def one_at_a_time(head: Head, top: Index, most: int, lanes: int) -> None:
    """Up to `most` queries from `top`."""
    builder, problem = head.builder, head.problem
    dtype, depth, width = problem.dtype, problem.depth, problem.width
    query = builder.private(dtype, (-(-depth // lanes) * lanes,), "query")
    results, sums = (builder.private(dtype, (-(-width // lanes) * lanes,)) for _ in range(2))
    scores, part = builder.private(dtype, (_BLOCK,), "scores"), builder.private(dtype, (lanes,))
    peak, total = (builder.private(dtype, ())[()] for _ in range(2))

    @contextlib.contextmanager
    def along(extent: int, stop: Index | None = None) -> Iterator[tuple[Index, Index]]:
        kind, vectors = LoopKind.UNROLL if stop is None else LoopKind.SERIAL, -(-extent // lanes)
        with (
            builder.loop(vectors, kind, None if stop is None else ceil_div(stop, lanes)) as vector,
            builder.loop(lanes, LoopKind.VECTOR) as lane,
            builder.when(() if stop is None else below(vector * lanes + lane, stop)),
        ):
            yield vector * lanes + lane, lane

    def fill(buffer: Buffer, value: Expr | float) -> None:
        with along(specialise(buffer.size)) as (place, _):
            builder.store(buffer[place], value)

    def fold(combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combine the lanes of `part`."""
        lane = Var(lanes)
        vector = builder.load(Access(part, (lane + 0,), (), lane if lanes > 1 else None))
        while (half := vector.lanes // 2) != 0:
            halves = (builder.let(Permute(vector, tuple(range(k, k + half)))) for k in (0, half))
            vector = builder.let(combine(*halves))
        return vector

    with builder.loop(most, stop=problem.rows - top) as line:
        row = top + line
        with along(depth) as (k, _):
            builder.store(query[k], head.query(row, k, below(k, depth)))
        fill(results, 0)
        builder.store(peak, -math.inf)
        builder.store(total, 0)
        with builder.loop(ceil_div(problem.length, _BLOCK)) as number:
            first, count = number * _BLOCK, problem.length - number * _BLOCK
            with builder.loop(_BLOCK, stop=count) as j:
                fill(part, 0)
                with along(depth) as (k, lane):
                    key = head.key(first + j, k, below(k, depth))
                    builder.store(part[lane], apply(Op.FMA, Load(query[k]), key, Load(part[lane])))
                builder.store(scores[j], fold(operator.add))

            fill(part, earlier := builder.load(peak))
            with along(_BLOCK, count) as (j, lane):
                score = builder.let(head.score(row, first + j, builder.load(scores[j])))
                builder.store(scores[j], score)
                builder.store(part[lane], higher(builder.load(part[lane]), score))
            builder.store(peak, fold(higher))
            start = builder.let(origin(builder.load(peak)))
            kept = builder.let(Load(total) * weight(earlier, start))
            fill(part, 0)
            with along(_BLOCK, count) as (j, lane):
                builder.store(scores[j], share := builder.let(weight(Load(scores[j]), start)))
                builder.store(part[lane], Load(part[lane]) + share)
            builder.store(total, kept + fold(operator.add))
            reciprocal = builder.let(1 / Load(total))
            scale = builder.let(fraction(kept, reciprocal))
            with along(_BLOCK, count) as (j, _):
                builder.store(scores[j], fraction(Load(scores[j]), reciprocal))

            fill(sums, 0)
            with builder.loop(_BLOCK, stop=count) as j, along(width) as (k, _):
                value = head.value(first + j, k, below(k, width))
                builder.store(sums[k], apply(Op.FMA, Load(scores[j]), value, Load(sums[k])))
            with along(width) as (k, _):
                builder.store(results[k], apply(Op.FMA, Load(results[k]), scale, Load(sums[k])))
        with along(width) as (k, _), builder.when(below(row, problem.rows) + below(k, width)):
            head.finish(row, k, head.result(Load(results[k]), Load(total)))
