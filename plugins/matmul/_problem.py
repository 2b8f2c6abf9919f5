"""A matrix product in a group, with open slots for its operands' views and for its epilogue."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

import attrs

from treadle.ir import (
    Buffer,
    DType,
    Expr,
    Graph,
    Holds,
    Index,
    KernelBuilder,
    Mask,
    Node,
    Op,
    Shape,
    Value,
    Var,
    View,
    apply,
    flatten,
    product,
    simplify_mask,
    stride,
    substitute,
    unflatten,
    variables,
)
from treadle.schedule import Element, Elements, Group

Side: TypeAlias = Literal["left", "right"]


@attrs.frozen
class Problem:
    """`batch` products of `rows` x `depth` by `depth` x `columns`, which make up `node`.

    Axes of the left operand that the right one lacks count as rows.
    """

    group: Group
    node: Node
    operands: tuple[Value, ...] = attrs.Factory(lambda self: self.node.inputs, takes_self=True)
    staged: Mapping[Value, Buffer] = attrs.Factory(dict)
    """Values that an earlier kernel has stored."""

    @property
    def dtype(self) -> DType:
        return self.operands[0].dtype

    @property
    def accumulator(self) -> DType:
        """The type of the sums on a CPU, to which narrow operands widen in registers."""
        if self.dtype.kind in "biu" and self.dtype.itemsize < 4:
            return DType.INT32  # its low bits are those of the narrow sum
        return self.dtype.accumulator

    @property
    def batch(self) -> Shape:
        return self.operands[1].shape[:-2]

    @property
    def _row_shape(self) -> Shape:
        return self.operands[0].shape[len(self.batch) : -1]

    @property
    def rows(self) -> Index:
        return product(self._row_shape)

    @property
    def wants_lower_tiles(self) -> bool:
        """Whether the rows are symbolic and may be few, as in a decoder.

        The kernel then has lower tiles for its last rows, and takes twice as long to compile.
        """
        return not isinstance(self.rows, int)

    @property
    def depth(self) -> Index:
        return self.operands[1].shape[-2]

    @property
    def columns(self) -> Index:
        return self.operands[1].shape[-1]

    @property
    def segments(self) -> int:
        """Into how many equal segments the depth falls, each with a total of its own."""
        return 1

    @property
    def segment_depth(self) -> Index:
        return self.depth // self.segments

    @property
    def has_fixed_weights(self) -> bool:
        """Whether the right operand is the same in every call."""
        return self.node.inputs[1] in self.group.fixed

    @property
    def taps(self) -> int:
        """The taps of a filter, if they vary fastest in memory but slowest along the depth."""
        return 1

    def in_memory_order(self, step: Index) -> Index:
        """The place along the depth that comes at this step in the right operand's memory."""
        return step % self.taps * (self.depth // self.taps) + step // self.taps

    @property
    def is_transposed(self) -> bool:
        """Whether each column of the right operand, which is packed in every call, is one run."""
        (offset, k), run = self.addressing("right"), self.depth // self.taps
        if self.taps == 1:
            return not self.has_fixed_weights and stride(offset, k) == 1
        tap, place = Var(self.taps), Var(run)
        offset = substitute(offset, {k: tap * run + place})
        return (stride(offset, tap), stride(offset, place)) == (1, self.taps)

    @property
    def is_symmetric(self) -> bool:
        """Whether the right operand is the transpose of the left one."""
        left, right = self.operands
        if len(left.shape) != len(right.shape) or self.rows != self.columns:
            return False
        *batch, i, k = (Var(extent) + 0 for extent in left.shape)
        mirrored = Element(right, (*batch, k, i))
        return Element(left, (*batch, i, k)).skip_views() == mirrored.skip_views()

    def producers(self, operand: Value) -> Sequence[Node]:
        """The nodes of the group that compute an operand."""
        return Graph(self.group.graph.inputs, (operand,)).nodes

    @property
    def _buffers(self) -> dict[Value, Buffer]:
        return {**self.group.sources, **self.staged}

    def left(
        self, builder: KernelBuilder, batch: Sequence[Index], row: Index, k: Index, mask: Mask = ()
    ) -> Expr:
        indices = (*batch, *unflatten(row, self._row_shape), k)
        return self._read(builder, self.operands[0], indices, mask)

    def right(
        self,
        builder: KernelBuilder,
        batch: Sequence[Index],
        k: Index,
        column: Index,
        mask: Mask = (),
    ) -> Expr:
        return self._read(builder, self.operands[1], (*batch, k, column), mask)

    def widened(
        self,
        side: Side,
        builder: KernelBuilder,
        batch: Sequence[Index],
        line: Index,
        k: Index,
        mask: Mask = (),
    ) -> Expr:
        """Step `k` of a row of the left operand or a column of the right, as an `accumulator`."""
        if side == "left":
            return self.left(builder, batch, line, k, mask).cast(self.accumulator)
        return self.right(builder, batch, k, line, mask).cast(self.accumulator)

    def _read(self, builder: KernelBuilder, operand: Value, at: Shape, mask: Mask) -> Expr:
        """Zero where the mask fails. A masked load is, but a constant or an iota is not."""
        mask, buffers = simplify_mask(mask), self._buffers
        element = Elements(builder, buffers).get(operand, at, mask)
        while operand not in buffers and isinstance(operand.node, View):
            operand = operand.node.source
        if operand in buffers or not mask:
            return element
        return apply(Op.SELECT, Holds(mask), element, 0)

    def place(self, batch: Sequence[Index], row: Sequence[Index], column: Index) -> Shape:
        """Where an element of the product lies in the node's output."""
        return (*batch, *row, column)

    def finish(
        self, builder: KernelBuilder, batch: Sequence[Index], row: Index, column: Index, total: Expr
    ) -> None:
        """Run the epilogue on one element of the product, and store its results."""
        indices = self.place(batch, unflatten(row, self._row_shape), column)
        self.group.store_epilogue(builder, self.node, indices, [total.cast(self.dtype)])

    def finish_segments(
        self,
        builder: KernelBuilder,
        batch: Sequence[Index],
        row: Index,
        column: Index,
        total: Callable[[Index], Expr],
    ) -> None:
        """`finish`, given the total of each segment."""
        self.finish(builder, batch, row, column, total(0))

    def is_depth_contiguous(self, side: Side) -> bool:
        """Whether an operand is best read along the depth. A convolution's patches count as so."""
        step = stride(*self.addressing(side))
        return step == 1 or (step is None and side == "left")

    def is_contiguous_across(self, side: Side) -> bool:
        """Whether the rows of the left operand, or the columns of the right, are neighbours."""
        offset, axes = self._offset(side)
        return len(axes) > 1 and stride(offset, axes[-2 if side == "left" else -1]) == 1

    def addressing(self, side: Side) -> tuple[Index, Var]:
        """Where an operand's elements lie in memory, and the variable for `k` in that offset."""
        offset, axes = self._offset(side)
        return offset, axes[-1 if side == "left" else -2]

    def _offset(self, side: Side) -> tuple[Index, tuple[Var, ...]]:
        operand, buffers = self.operands[0 if side == "left" else 1], self._buffers
        axes = tuple(map(Var, operand.shape))
        elements = Elements(KernelBuilder(), buffers)
        elements.get(operand, tuple(axis + 0 for axis in axes))
        loads = (flatten(e.indices, e.value.shape) for e in elements.known if e.value in buffers)
        # Of the arrays that a prologue reads, the one that moves along the most axes.
        return max(loads, key=lambda offset: len(variables(offset)), default=0), axes
