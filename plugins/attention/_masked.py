"""Find the blocks of keys that cannot change a tile's result, without multiplying anything.

A block may be skipped if each of its weights is exactly zero and each of its values is finite,
since zero times infinity is NaN. A weight is zero if its score lies far enough below the row's
greatest.

A score is a function of the product, which is unknown here. But the product is at most some `bound`
in magnitude, and scales, biases and masks are monotonic, so the score lies between those for
`bound` and `-bound`. This covers every spelling of a mask: a select, or adding minus infinity or a
large negative number. A NaN or an infinity in the operands makes the bound NaN or infinite. Then
only a select still hides the score, just as it does when the product is computed.
"""

import math
import operator

from treadle.ir import (
    Buffer,
    DType,
    Expr,
    Graph,
    Index,
    Load,
    LoopKind,
    Map,
    Op,
    Value,
    View,
    apply,
    below,
    variables,
)
from treadle.plugins.attention._problem import Head, Problem, fold_lanes, round_up
from treadle.schedule import vector_loop

UNROLL = LoopKind.UNROLL
_UNDERFLOW = {DType.FLOAT32: 110.0, DType.FLOAT64: 750.0}  # exp(-x) is zero from here on
_FEWEST_KEYS = 193  # with fewer, there are too few blocks for the test to pay
_MONOTONIC = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.CAST)


def _unbounded(score: Graph) -> list[Value]:
    """The values in a score that may rise and fall as the product rises."""
    dependent, found = {score.inputs[0]}, []
    for node in score.nodes:
        assert isinstance(node, Map)
        uses = [operand in dependent for operand in node.operands]
        if not any(uses):
            continue
        dependent.add(node.output())
        is_monotonic = (
            (node.op in _MONOTONIC and sum(uses) == 1)
            or (node.op is Op.DIV and not uses[1])
            or (node.op is Op.SELECT and not uses[0])
        )
        if not is_monotonic or node.output().dtype.kind != "f":
            found.append(node.output())
    return found


def _varies_by_key(extra: Value) -> bool:
    view = extra.node
    return not isinstance(view, View) or any(
        view.axes[-1] in variables(index) for index in (*view.indices, *view.mask)
    )


def may_mask_blocks(problem: Problem) -> bool:
    """Whether it is worth looking for masked blocks."""
    if isinstance(problem.seqlen_k, int) and problem.seqlen_k < _FEWEST_KEYS:
        return False
    return any(map(_varies_by_key, problem.node.extras)) and all(
        value.dtype.kind == "f" for value in _unbounded(problem.node.score)
    )


class MaskedBlocks:
    """The test in one kernel. `queries` is its copy of them, as `[tile, k, query]`."""

    def __init__(self, head: Head, queries: Buffer, lanes: int, key_block: int) -> None:
        self._head, self._queries, self._lanes, self._key_block = head, queries, lanes, key_block
        builder, dtype = head.builder, head.problem.dtype
        self._greatest = builder.private(dtype, (queries.shape[0], queries.shape[2]))
        self._partial = builder.private(dtype, (lanes,))

    def measure_queries(self, tile: Index) -> None:
        builder, (_, head_dim, width) = self._head.builder, self._queries.shape
        with vector_loop(builder, width, self._lanes) as q:
            greatest = self._greatest[tile, q]
            builder.store(greatest, 0)
            with builder.loop(head_dim) as k:
                magnitude = abs(Load(self._queries[tile, k, q]))
                builder.store(greatest, apply(Op.MAX, Load(greatest), magnitude))

    def measure_block(self, first_key: Index) -> tuple[Expr, Expr]:
        """The sum of the magnitudes of the block's keys, and whether its values are finite."""
        head, lanes, problem = self._head, self._lanes, self._head.problem
        builder, totals = head.builder, []
        for read, width in ((head.key, problem.head_dim), (head.value, problem.value_dim)):
            sums = builder.private(problem.dtype, (round_up(width, lanes),))
            with vector_loop(builder, sums.size, lanes, UNROLL) as k:
                builder.store(sums[k], 0)
            with (
                builder.loop(self._key_block, stop=problem.seqlen_k - first_key) as j,
                vector_loop(builder, sums.size, lanes, UNROLL) as k,
            ):
                builder.store(sums[k], Load(sums[k]) + abs(read(first_key + j, k, below(k, width))))
            self._clear()
            with vector_loop(builder, sums.size, lanes, UNROLL) as k:
                total = self._partial[k % lanes]
                builder.store(total, Load(total) + Load(sums[k]))
            totals.append(fold_lanes(builder, self._partial, operator.add))
        return totals[0], builder.let(totals[1] < math.inf)

    def hides(
        self, tile: Index, q: Index, row: Index, first_key: Index, key_sum: Expr, row_max: Expr
    ) -> Expr:
        """Whether all the weights of one query are zero in this block."""
        head, lanes, problem = self._head, self._lanes, self._head.problem
        builder, unknown = head.builder, _unbounded(problem.node.score)
        bound = builder.let(Load(self._greatest[tile, q]) * key_sum * 2)  # twice, for rounding
        # The last term keeps the margin where `row_max` is so large that it absorbs the second.
        limit = builder.let(row_max - _UNDERFLOW[problem.dtype] - abs(row_max) / 1024)
        self._clear()
        with vector_loop(builder, self._key_block, lanes, stop=problem.seqlen_k - first_key) as j:
            low, high = (
                head.score(row, first_key + j, product, unknown=unknown)
                for product in (0 - bound, bound)
            )
            seen = self._partial[j % lanes]
            builder.store(seen, apply(Op.SELECT, (low <= limit) & (high <= limit), Load(seen), 1))
        return builder.let(fold_lanes(builder, self._partial, operator.add) < 1)

    def _clear(self) -> None:
        with vector_loop(self._head.builder, self._lanes, self._lanes, UNROLL) as k:
            self._head.builder.store(self._partial[k], 0)
