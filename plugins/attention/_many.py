"""A query in each lane. The softmax then crosses no lanes, and keys and values need no packing.

A group copies a block of keys and values once, and takes several tiles of queries through it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import attrs

from treadle.ir import Index, Load, LoopKind, Op, Value, apply, below, ceil_div, minimum
from treadle.plugins.attention._problem import Head, fraction, higher, origin, weight
from treadle.schedule import Provider

SERIAL, UNROLL, VECTOR = LoopKind.SERIAL, LoopKind.UNROLL, LoopKind.VECTOR


@attrs.frozen
class Band:
    """A group's queries: up to `tiles` tiles of `vectors * lanes`, from `top`."""

    top: Index
    tiles: int
    vectors: int
    lanes: int
    height: int  # of the register tiles of both products
    block: int  # keys that are taken at once. `height` divides it


def side_by_side(head: Head, band: Band, moved: Mapping[Value, Provider]) -> None:
    builder, problem, lanes, height = head.builder, head.problem, band.lanes, band.height
    dtype, depth, width, rows = problem.dtype, problem.depth, problem.width, problem.rows
    span, tall, block = band.vectors * lanes, -(-width // height) * height, band.block
    queries = builder.private(dtype, (band.tiles, depth, span), "queries")
    keys = builder.private(dtype, (block, -(-depth // lanes) * lanes), "keys")
    values = builder.private(dtype, (block, -(-tall // lanes) * lanes), "values")
    scores = builder.private(dtype, (block, span), "scores")
    results = builder.private(dtype, (band.tiles, -(-tall // lanes) * lanes, span), "results")
    peaks, totals = (builder.private(dtype, (band.tiles, span)) for _ in range(2))
    tile = builder.private(dtype, (height, span), "tile")
    peak, start, scale, part, right = (builder.private(dtype, (span,)) for _ in range(5))
    reciprocal = builder.private(dtype, (span,))

    @contextlib.contextmanager
    def across(count: int, kind: LoopKind = UNROLL) -> Iterator[Index]:
        with builder.loop(count, kind) as vector, builder.loop(lanes, VECTOR) as lane:
            yield vector * lanes + lane

    @contextlib.contextmanager
    def each_tile() -> Iterator[tuple[Index, Index]]:
        with builder.loop(band.tiles, stop=ceil_div(rows - band.top, span)) as number:
            yield number, band.top + number * span

    def multiply(
        left: Callable[[Index, Index], Load],
        source: Callable[[Index, Index], Load],
        vectors: int,
        extent: int,
        stop: Index,
    ) -> None:
        with builder.loop(height, UNROLL) as line, across(vectors) as q:
            builder.store(tile[line, q], 0)
        with builder.loop(extent, stop=stop) as k:
            with across(vectors) as q:
                builder.store(right[q], source(k, q))
            with builder.loop(height, UNROLL) as line:
                factor = builder.let(left(line, k))
                with across(vectors) as q:
                    total = apply(Op.FMA, factor, Load(right[q]), Load(tile[line, q]))
                    builder.store(tile[line, q], total)

    def attend(t: Index, top: Index, vectors: int, first: Index) -> None:
        """Take tile `t`, whose queries fill this many vectors, through the block from `first`."""
        count = problem.length - first
        with builder.loop(block // height, stop=ceil_div(count, height)) as step:
            multiply(
                lambda line, k: Load(keys[step * height + line, k]),
                lambda k, q: Load(queries[t, k, q]),
                vectors,
                depth,
                depth,
            )
            with builder.loop(height, UNROLL) as line, across(vectors) as q:
                builder.store(scores[step * height + line, q], Load(tile[line, q]))

        with across(vectors) as q:
            builder.store(peak[q], Load(peaks[t, q]))
        with builder.loop(block, stop=count) as j, across(vectors) as q:
            with builder.when(below(top + q, rows)):
                score = head.score(top + q, first + j, builder.load(scores[j, q]), moved)
                builder.store(scores[j, q], score)
            builder.store(peak[q], higher(builder.load(peak[q]), builder.load(scores[j, q])))
        with across(vectors) as q:
            builder.store(start[q], origin(builder.load(peak[q])))
            builder.store(scale[q], weight(Load(peaks[t, q]), Load(start[q])))
            builder.store(peaks[t, q], Load(peak[q]))
            builder.store(part[q], 0)
        with builder.loop(block, stop=count) as j, across(vectors) as q:
            share = builder.let(weight(Load(scores[j, q]), Load(start[q])))
            builder.store(scores[j, q], share)
            builder.store(part[q], Load(part[q]) + share)
        with across(vectors) as q:
            earlier = builder.let(Load(totals[t, q]) * Load(scale[q]))
            builder.store(totals[t, q], earlier + Load(part[q]))
            builder.store(reciprocal[q], 1 / Load(totals[t, q]))
            builder.store(scale[q], fraction(earlier, Load(reciprocal[q])))
        with builder.loop(block, stop=count) as j, across(vectors) as q:
            builder.store(scores[j, q], fraction(Load(scores[j, q]), Load(reciprocal[q])))

        with builder.loop(tall // height) as step:
            multiply(
                lambda line, j: Load(values[j, step * height + line]),
                lambda j, q: Load(scores[j, q]),
                vectors,
                block,
                count,
            )
            with builder.loop(height, UNROLL) as line, across(vectors) as q:
                at = results[t, step * height + line, q]
                builder.store(at, apply(Op.FMA, Load(at), Load(scale[q]), Load(tile[line, q])))

    with each_tile() as (t, top):
        with builder.loop(span) as q, builder.loop(depth) as k:  # spare lanes repeat the last query
            builder.store(queries[t, k, q], head.query(minimum(top + q, rows - 1), k))
        with across(band.vectors, SERIAL) as q:
            builder.store(peaks[t, q], -math.inf)
            builder.store(totals[t, q], 0)
            with builder.loop(tall) as column:
                builder.store(results[t, column, q], 0)

    forms = list(range(1, band.vectors + 1))
    if isinstance(rows, int):
        forms = sorted({-(-n // lanes) for n in (min(rows, span), (rows - 1) % span + 1)})
    with builder.loop(ceil_div(problem.length, block)) as number:
        first = number * block
        with builder.loop(block, stop=problem.length - first + height - 1) as j:
            position = minimum(first + j, problem.length - 1)
            with across(-(-depth // lanes), SERIAL) as k:
                builder.store(keys[j, k], head.key(position, k, below(k, depth)))
            with across(-(-width // lanes), SERIAL) as k:
                builder.store(values[j, k], head.value(position, k, below(k, width)))
            if tall > (filled := -(-width // lanes) * lanes):
                with across(-((filled - tall) // lanes)) as k:
                    builder.store(values[j, filled + k], 0)
        with each_tile() as (t, top):
            for fewer, vectors in zip([0, *forms], forms, strict=False):
                more = (rows - top - fewer * lanes - 1,) * (fewer > 0)
                with builder.when(more + (vectors * lanes - rows + top,) * (vectors < forms[-1])):
                    attend(t, top, vectors, first)

    with each_tile() as (t, top):
        with builder.loop(width) as column, across(band.vectors, SERIAL) as q:
            at = results[t, column, q]
            builder.store(at, head.result(Load(at), Load(totals[t, q])))
        with (
            builder.loop(span, stop=rows - top) as q,
            across(-(-width // lanes), SERIAL) as column,
            builder.when(below(top + q, rows) + below(column, width)),
        ):
            head.finish(top + q, column, Load(results[t, column, q]))
