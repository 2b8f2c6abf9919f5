"""Attention in a group: its operands, its score, the online softmax and the epilogue.

As in FlashAttention, keys come a block at a time, and each query keeps its greatest score so far
(`row_max`), the sum of its weights relative to that (`row_sum`), and its output so far. Unlike
there, weights are divided by the sum before they meet a value, as in the written softmax. Dividing
once at the end would be cheaper, but a sum of large values can overflow where their mean does not.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import attrs

from treadle.ir import (
    Access,
    Buffer,
    DType,
    Expr,
    Holds,
    Index,
    KernelBuilder,
    Literal,
    Mask,
    Op,
    Permute,
    Shape,
    Value,
    Var,
    apply,
    at_least,
    ceil_div,
    simplify_mask,
    specialise,
)
from treadle.ops import Attention
from treadle.schedule import Element, Elements, Group, Provider


@attrs.frozen
class Problem:
    """In each head of `batch`, `seqlen_q` queries attend to `seqlen_k` keys."""

    group: Group
    node: Attention

    @property
    def dtype(self) -> DType:
        """What the kernel computes in."""
        return self.node.values.dtype.accumulator

    @property
    def batch(self) -> Shape:
        return self.node.queries.shape[:-2]

    @property
    def seqlen_q(self) -> Index:
        return self.node.queries.shape[-2]

    @property
    def seqlen_k(self) -> Index:
        return self.node.keys.shape[-1]

    @property
    def head_dim(self) -> int:
        return specialise(self.node.queries.shape[-1])

    @property
    def value_dim(self) -> int:
        return specialise(self.node.values.shape[-1])


@attrs.frozen
class Head:
    """One of the batch, in the kernel that is being built."""

    problem: Problem
    builder: KernelBuilder
    batch: Sequence[Index]

    @classmethod
    def of(cls, problem: Problem) -> "Head":
        builder = KernelBuilder("attention")
        return cls(problem, builder, [builder.group(extent) for extent in problem.batch])

    def _read(self, operand: Value, at: tuple[Index, Index], mask: Mask) -> Expr:
        """Zero where the mask fails, whatever maps lead up to the operand."""
        mask, sources = simplify_mask(mask), self.problem.group.sources
        element = Elements(self.builder, sources).get(operand, (*self.batch, *at), mask)
        wide = element.cast(self.problem.dtype)
        return apply(Op.SELECT, Holds(mask), wide, 0) if mask else wide

    def query(self, row: Index, k: Index, mask: Mask = ()) -> Expr:
        return self._read(self.problem.node.queries, (row, k), mask)

    def key(self, position: Index, k: Index, mask: Mask = ()) -> Expr:
        return self._read(self.problem.node.keys, (k, position), mask)

    def value(self, position: Index, column: Index, mask: Mask = ()) -> Expr:
        return self._read(self.problem.node.values, (position, column), mask)

    def score(
        self,
        row: Index,
        position: Index,
        product: Expr,
        overrides: Mapping[Value, Provider] | None = None,
        unknown: Sequence[Value] = (),
    ) -> Expr:
        """The score for a query's product with a key.

        `overrides` stand for inputs of the group, and NaN for the `unknown` values of the score.
        """
        node = self.problem.node
        outer = Elements(self.builder, {**self.problem.group.sources, **(overrides or {})})
        extras = dict(zip(node.score.inputs[1:], node.extras, strict=True))

        def provide(element: Element) -> Expr:
            if element.value in extras:
                return outer.get(extras[element.value], element.indices)
            if element.value in unknown:
                return Literal(math.nan, element.value.dtype)
            return product.cast(element.value.dtype)

        inner = Elements(self.builder, dict.fromkeys([*node.score.inputs, *unknown], provide))
        return inner.get(node.score.outputs[0], (*self.batch, row, position)).cast(product.dtype)

    def result(self, mean: Expr, row_sum: Expr) -> Expr:
        """The mean, or NaN if the softmax of the row is NaN and the op does not replace that."""
        if self.problem.node.zero_nan:
            return mean
        has_keys = Holds(at_least(self.problem.seqlen_k, 1))
        return apply(Op.SELECT, row_sum > 0, mean, apply(Op.SELECT, has_keys, math.nan, mean))

    def finish(self, row: Index, column: Index, result: Expr) -> None:
        """Run the epilogue on one element, and store its results."""
        node, at = self.problem.node, (*self.batch, row, column)
        self.problem.group.store_epilogue(self.builder, node, at, [result.cast(node.values.dtype)])


def round_up(extent: int, multiple: int) -> int:
    return ceil_div(extent, multiple) * multiple


def fold_lanes(
    builder: KernelBuilder, partial: Buffer, combine: Callable[[Expr, Expr], Expr]
) -> Expr:
    """Combine the elements of a buffer that is one vector long."""
    lane = Var(partial.size)
    vector = builder.load(Access(partial, (lane + 0,), (), None if partial.size == 1 else lane))
    while (half := vector.lanes // 2) != 0:
        halves = (builder.let(Permute(vector, tuple(range(k, k + half)))) for k in (0, half))
        vector = builder.let(combine(*halves))
    return vector


def greater(row_max: Expr, score: Expr) -> Expr:
    """It may drop a NaN, which reaches the row's sum through its own weight all the same."""
    return apply(Op.SELECT, score > row_max, score, row_max)


def safe_max(row_max: Expr) -> Expr:
    """What is subtracted from the scores. While all are masked, any finite number serves."""
    return apply(Op.SELECT, row_max > -math.inf, row_max, 0)


def weight(score: Expr, shift: Expr) -> Expr:
    return apply(Op.EXP, score - shift)


def normalised(weights: Expr, reciprocal: Expr) -> Expr:
    """A weight, or a sum of them, times one over the row's sum.

    If that is not finite, all keys so far are masked or a score is NaN, and the result is zero.
    """
    return apply(Op.SELECT, reciprocal < math.inf, weights * reciprocal, 0)
