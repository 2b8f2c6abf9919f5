"""One query at a time, as in decoding: vectors run along a head, and then along the keys."""

import functools
import math
import operator

from treadle.ir import (
    Buffer,
    Expr,
    Index,
    Load,
    LoopKind,
    Op,
    apply,
    below,
    ceil_div,
)
from treadle.plugins.attention._problem import (
    Head,
    fold_lanes,
    greater,
    normalised,
    round_up,
    safe_max,
    weight,
)
from treadle.schedule import vector_loop

UNROLL = LoopKind.UNROLL
_KEY_BLOCK = 256  # a larger one rescales the output less often, and keeps more scores in the cache


def decode(head: Head, top: Index, most: int, lanes: int) -> None:
    """Up to `most` queries from `top`."""
    builder, problem, dtype = head.builder, head.problem, head.problem.dtype
    head_dim, value_dim = round_up(problem.head_dim, lanes), round_up(problem.value_dim, lanes)
    query = builder.private(dtype, (head_dim,), "query")
    output, block_output = (builder.private(dtype, (value_dim,)) for _ in range(2))
    scores = builder.private(dtype, (_KEY_BLOCK,), "scores")
    partial = builder.private(dtype, (lanes,))
    row_max, row_sum = (builder.private(dtype, ())[()] for _ in range(2))

    fold = functools.partial(fold_lanes, builder, partial)

    def fill(buffer: Buffer, value: Expr | float) -> None:
        with vector_loop(builder, buffer.size, lanes, UNROLL) as k:
            builder.store(buffer[k], value)

    def multiply_keys(first_key: Index, count: Index) -> None:
        with builder.loop(_KEY_BLOCK, stop=count) as j:
            fill(partial, 0)
            with vector_loop(builder, head_dim, lanes, UNROLL) as k:
                key = head.key(first_key + j, k, below(k, problem.head_dim))
                total = partial[k % lanes]
                builder.store(total, apply(Op.FMA, Load(query[k]), key, Load(total)))
            builder.store(scores[j], fold(operator.add))

    def online_softmax(row: Index, first_key: Index, count: Index) -> Expr:
        """Turn the products into weights. Gives the factor that rescales the output so far."""
        old_max = builder.load(row_max)
        fill(partial, old_max)
        with vector_loop(builder, _KEY_BLOCK, lanes, stop=count) as j:
            score = builder.let(head.score(row, first_key + j, builder.load(scores[j])))
            builder.store(scores[j], score)
            builder.store(partial[j % lanes], greater(builder.load(partial[j % lanes]), score))
        builder.store(row_max, fold(greater))
        shift = builder.let(safe_max(builder.load(row_max)))
        old_sum = builder.let(Load(row_sum) * weight(old_max, shift))
        fill(partial, 0)
        with vector_loop(builder, _KEY_BLOCK, lanes, stop=count) as j:
            power = builder.let(weight(Load(scores[j]), shift))
            builder.store(scores[j], power)
            builder.store(partial[j % lanes], Load(partial[j % lanes]) + power)
        builder.store(row_sum, old_sum + fold(operator.add))
        reciprocal = builder.let(1 / Load(row_sum))
        rescale = builder.let(normalised(old_sum, reciprocal))
        with vector_loop(builder, _KEY_BLOCK, lanes, stop=count) as j:
            builder.store(scores[j], normalised(Load(scores[j]), reciprocal))
        return rescale

    def multiply_values(first_key: Index, count: Index, rescale: Expr) -> None:
        fill(block_output, 0)
        with (
            builder.loop(_KEY_BLOCK, stop=count) as j,
            vector_loop(builder, value_dim, lanes, UNROLL) as k,
        ):
            value = head.value(first_key + j, k, below(k, problem.value_dim))
            total = block_output[k]
            builder.store(total, apply(Op.FMA, Load(scores[j]), value, Load(total)))
        with vector_loop(builder, value_dim, lanes, UNROLL) as k:
            builder.store(output[k], apply(Op.FMA, Load(output[k]), rescale, Load(block_output[k])))

    with builder.loop(most, stop=problem.seqlen_q - top) as i:
        row = top + i
        with vector_loop(builder, head_dim, lanes, UNROLL) as k:
            builder.store(query[k], head.query(row, k, below(k, problem.head_dim)))
        fill(output, 0)
        builder.store(row_max, -math.inf)
        builder.store(row_sum, 0)
        with builder.loop(ceil_div(problem.seqlen_k, _KEY_BLOCK)) as key_block:
            first_key = key_block * _KEY_BLOCK
            count = problem.seqlen_k - first_key
            multiply_keys(first_key, count)
            rescale = online_softmax(row, first_key, count)
            multiply_values(first_key, count, rescale)
        with (
            vector_loop(builder, value_dim, lanes, UNROLL) as k,
            builder.when(below(row, problem.seqlen_q) + below(k, problem.value_dim)),
        ):
            head.finish(row, k, head.result(Load(output[k]), Load(row_sum)))
