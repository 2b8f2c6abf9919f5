"""Attention in a group: its operands, its score, the online softmax and the epilogue.

Keys come a block at a time. Each query keeps the greatest score so far, its `peak`, the `total` of
the weights relative to that peak, and the weighted mean of the values so far. Weights are divided
by the total before they meet a value, as in the written softmax. Dividing once at the end would be
cheaper, but a sum of large values can overflow where their mean does not.
"""

import math
from collections.abc import Mapping, Sequence

import attrs

from treadle.ir import (
    DType,
    Expr,
    Holds,
    Index,
    KernelBuilder,
    Mask,
    Op,
    Shape,
    Value,
    apply,
    simplify_mask,
    specialise,
)
from treadle.ops import Attention
from treadle.schedule import Element, Elements, Group, Provider


@attrs.frozen
class Problem:
    """`batch` times, `rows` queries of `depth` attend to `length` keys with values of `width`."""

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
    def rows(self) -> Index:
        return self.node.queries.shape[-2]

    @property
    def length(self) -> Index:
        return self.node.keys.shape[-1]

    @property
    def depth(self) -> int:
        return specialise(self.node.queries.shape[-1])

    @property
    def width(self) -> int:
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
        total: Expr,
        moved: Mapping[Value, Provider] | None = None,
    ) -> Expr:
        """The score for a query's product with a key. `moved` overrides inputs of the group."""
        node = self.problem.node
        outer = Elements(self.builder, {**self.problem.group.sources, **(moved or {})})
        extras = dict(zip(node.score.inputs[1:], node.extras, strict=True))

        def provide(element: Element) -> Expr:
            if element.value in extras:
                return outer.get(extras[element.value], element.indices)
            return total.cast(element.value.dtype)

        inner = Elements(self.builder, dict.fromkeys(node.score.inputs, provide))
        return inner.get(node.score.outputs[0], (*self.batch, row, position)).cast(total.dtype)

    def result(self, mean: Expr, total: Expr) -> Expr:
        """The mean, or NaN if the softmax of the row is NaN and the op does not replace that."""
        if self.problem.node.zero_nan:
            return mean
        has_keys = Holds(simplify_mask([self.problem.length - 1]))
        return apply(Op.SELECT, total > 0, mean, apply(Op.SELECT, has_keys, math.nan, mean))

    def finish(self, row: Index, column: Index, result: Expr) -> None:
        """Run the epilogue on one element, and store its results."""
        node, at = self.problem.node, (*self.batch, row, column)
        self.problem.group.store_epilogue(self.builder, node, at, [result.cast(node.values.dtype)])


def higher(peak: Expr, score: Expr) -> Expr:
    """It may drop a NaN, which reaches the total through its own weight all the same."""
    return apply(Op.SELECT, score > peak, score, peak)


def origin(peak: Expr) -> Expr:
    """What scores are measured from. While all are masked, any finite number serves."""
    return apply(Op.SELECT, peak > -math.inf, peak, 0)


def weight(score: Expr, start: Expr) -> Expr:
    return apply(Op.EXP, score - start)


def fraction(part: Expr, reciprocal: Expr) -> Expr:
    """A part of the total weight, given one over that total.

    If that is not finite, all keys so far are masked or a score is NaN, and the fraction is zero.
    """
    return apply(Op.SELECT, reciprocal < math.inf, part * reciprocal, 0)
