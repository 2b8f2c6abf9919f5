"""A matrix product in a group, with open slots for its operands' views and for its epilogue."""

from collections.abc import Sequence
from typing import Literal

import attrs

from treadle.ir import (
    DType,
    Expr,
    Index,
    KernelBuilder,
    Mask,
    Shape,
    Var,
    flatten,
    product,
    simplify_mask,
    unflatten,
)
from treadle.ops import MatMul
from treadle.schedule import Elements, Group


@attrs.frozen
class Problem:
    """`batch` products of `rows` x `depth` by `depth` x `columns`.

    If all the batch shares one right operand, its axes count as rows.
    """

    group: Group
    node: MatMul

    @property
    def dtype(self) -> DType:
        return self.node.left.dtype

    @property
    def batch(self) -> Shape:
        return self.node.right.shape[:-2]

    @property
    def _row_shape(self) -> Shape:
        return self.node.left.shape[len(self.batch) : -1]

    @property
    def rows(self) -> Index:
        return product(self._row_shape)

    @property
    def depth(self) -> Index:
        return self.node.right.shape[-2]

    @property
    def columns(self) -> Index:
        return self.node.right.shape[-1]

    def left(
        self, builder: KernelBuilder, batch: Sequence[Index], row: Index, k: Index, mask: Mask = ()
    ) -> Expr:
        indices = (*batch, *unflatten(row, self._row_shape), k)
        return Elements(builder, self.group.sources).get(
            self.node.left, indices, simplify_mask(mask)
        )

    def right(
        self,
        builder: KernelBuilder,
        batch: Sequence[Index],
        k: Index,
        column: Index,
        mask: Mask = (),
    ) -> Expr:
        elements = Elements(builder, self.group.sources)
        return elements.get(self.node.right, (*batch, k, column), simplify_mask(mask))

    def finish(
        self, builder: KernelBuilder, batch: Sequence[Index], row: Index, column: Index, total: Expr
    ) -> None:
        """Run the epilogue on one element of the product, and store its results."""
        indices = (*batch, *unflatten(row, self._row_shape), column)
        self.group.store_epilogue(builder, self.node, indices, [total])

    def addressing(self, side: Literal["left", "right"]) -> tuple[Index, Var]:
        """Where an operand's elements lie in memory, and the variable for `k` in that offset."""
        operand = getattr(self.node, side)
        axes = tuple(map(Var, operand.shape))
        elements = Elements(KernelBuilder(), self.group.sources)
        elements.get(operand, tuple(axis + 0 for axis in axes))
        loads = (
            flatten(e.indices, e.value.shape)
            for e in elements.known
            if e.value in self.group.sources
        )
        return next(loads, 0), axes[-1 if side == "left" else -2]
