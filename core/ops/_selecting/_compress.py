"""The op that packs the elements where a mask holds, once their number is known."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs

from treadle._errors import IRError
from treadle.ir import (
    Array,
    Complex,
    Composite,
    DType,
    Failure,
    Gather,
    Index,
    Op,
    Parts,
    Size,
    TensorType,
    Value,
    evaluate_index,
    product,
)
from treadle.ir._failure import check_error
from treadle.ops._arithmetic import equal, subtract, where
from treadle.ops._checks import check
from treadle.ops._elementwise import arange, cast, constant, elementwise, size_value
from treadle.ops._indexing import put_points
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce, scan
from treadle.ops._views import broadcast_to, reshape, view


@attrs.frozen
class Compress(Composite):
    """`source[mask]`, where the mask covers the axes from `axis` on.

    The call fails unless the mask holds `count` times. `compress` works that number out.
    """

    name: ClassVar[str] = "compress"
    failure: ClassVar[Failure] = Failure("a mask selects another number of elements", "ValueError")
    quick_ops: ClassVar[frozenset[Op]] = frozenset(
        [Op.ABS, Op.NEG, Op.ADD, Op.SUB, Op.EQ, Op.NE, Op.LT, Op.LE, Op.AND, Op.OR, Op.NOT, Op.CAST]
    )
    """Those that add little to a scalar loop."""
    _moves_slices: ClassVar[bool] = True

    source: Value
    mask: Value
    axis: int
    count: Index

    def infer(self) -> tuple[TensorType, ...]:
        shape, end = self.source.shape, self.axis + len(self.mask.shape)
        fits = 0 <= self.axis <= len(shape) and shape[self.axis : end] == self.mask.shape
        if self.mask.dtype is not DType.BOOL or not fits:
            raise IRError(f"cannot select from {self.source.type} by {self.mask.type}")
        return (TensorType(self.source.dtype, (*shape[: self.axis], self.count, *shape[end:])),)

    def decompose(self) -> Sequence[Value]:
        if self.source.dtype.kind == "c":
            parts = (attrs.evolve(self, source=part) for part in Parts(self.source).outputs)
            return Complex(*(part.output() for part in parts)).outputs
        merged = merge_axes(self.source, self.axis, len(self.mask.shape))
        if self.source.shape != self.mask.shape:  # whole slices are copied, once they are found
            return [Gather(merged, packed_offsets(self.mask, self.count), self.axis).output()]
        length, count = merged.shape[0], size_value(self.count)
        mask = reshape(self.mask, [length])
        ones = cast(mask, DType.INT64)
        # The other elements all go to one spare place at the end.
        places = elementwise(Op.MIN, subtract(scan(Fold(Op.ADD), ones, 0), 1), count)
        room = broadcast_to(constant(0, merged.dtype), [self.count + 1])
        filled = put_points(room, [where(mask, places, count)], merged)
        is_right = equal(reduce(Fold(Op.ADD), ones, [0]), count)
        return [check(view(filled, [self.count], lambda at: at), is_right, self.failure.message)]

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        source, mask = operands
        key: Any = (*[slice(None)] * self.axis, mask)
        result = source[key]
        if result.shape[self.axis] != evaluate_index(self.count, sizes):
            raise check_error(self.failure)
        return [result]


def merge_axes(source: Value, first: int, count: int) -> Value:
    shape, end = source.shape, first + count
    return reshape(source, (*shape[:first], product(shape[first:end]), *shape[end:]))


def packed_offsets(mask: Value, count: Index) -> Value:
    """The row-major offsets of the `count` elements that are true."""
    return Compress(reshape(arange(mask.type.size), mask.shape), mask, 0, count).output()
