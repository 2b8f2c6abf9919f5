"""ATen's binary searches, and its running extremes."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import (
    DType,
    Expr,
    Gather,
    Literal,
    Op,
    Reducer,
    State,
    Value,
    apply,
    is_less,
    product,
)
from treadle.ops import add, less, less_equal, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Operand, Table, filled, promoted, require, typed
from treadle.plugins.torch._steps import Call

converts = Table()


def _search(table: Value, keys: Operand, *, right: bool) -> Value:
    """For each key, its place in the row of the table that has the same leading indices."""
    dtype = promoted(table, keys)
    wide = DType.UINT8 if dtype is DType.BOOL else dtype.accumulator
    table, keys = (ops.cast(typed(operand, dtype), wide) for operand in (table, keys))
    if table.type.size == 0:
        return filled(keys.shape, 0, DType.INT64)
    search = ops.search_sorted if len(table.shape) == 1 else _search_rows
    places = search(table, keys, right=right)
    return where(ops.isnan(keys), typed(table.shape[-1], places.dtype), places)


def _search_rows(table: Value, keys: Value, *, right: bool) -> Value:
    """All searches take each step together. An answer lies from `low` to `low + span`."""
    (*rows, span), flat = table.shape, ops.reshape(table, [table.type.size])
    dtype = DType.INT32 if is_less(table.type.size, 2**31) else DType.INT64
    low = first = ops.cast(ops.reshape(ops.arange(product(rows), 0, span), [*rows, 1]), dtype)
    while is_less(0, span):
        step, span = typed(span - span // 2, dtype), span // 2
        probe = Gather(flat, add(low, subtract(step, 1)), 0).output()
        passes = less_equal(probe, keys) if right else less(probe, keys)
        low = add(low, multiply(ops.cast(passes, dtype), step))
    return subtract(low, first)


@converts("bucketize.Tensor bucketize.Scalar")
def _bucketize(call: Call, keys: Operand, table: Value, out_int32: bool, right: bool) -> Value:
    return _search(table, keys, right=right)


@converts("searchsorted.Tensor searchsorted.Scalar")
def _search_sorted(
    call: Call,
    table: Value,
    keys: Operand,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Value | None,
) -> Value:
    if sorter is not None and table.type.size != 0:
        length = typed(table.shape[-1], sorter.dtype)
        inside = ops.bitwise_and(less_equal(0, sorter), less(sorter, length))
        table = ops.take_along_axis(table, require(sorter, inside, "sorter index out of range"), -1)
    return _search(table, keys, right=right or side == "right")


@attrs.frozen
class _LatestExtreme(Reducer):
    """The least or greatest element so far, and its position. The later wins a tie, as NaN does."""

    name: ClassVar[str] = "latest-extreme"

    op: Op

    def identity(self, dtypes: Sequence[DType]) -> State:
        return *ops.Fold(self.op).identity(dtypes), Literal(0, DType.INT64)

    def lift(self, elements: State, position: Expr) -> State:
        return elements[0], position

    def combine(self, left: State, right: State) -> State:
        (a, here), (b, there) = left, right
        wins = (b <= a if self.op is Op.MIN else a <= b) | apply(Op.NE, b, b)
        place = apply(Op.SELECT, wins, apply(Op.MAX, here, there), here)  # `right` may be empty
        return apply(Op.SELECT, wins, b, a), place


def _running_extreme(op: Op, call: Call, x: Value, axis: int) -> Sequence[Value]:
    if not x.shape:
        return x, typed(0, DType.INT64)
    wide = DType.UINT8 if x.dtype is DType.BOOL else x.dtype.accumulator
    return ops.scan_many(_LatestExtreme(op), [ops.cast(x, wide)], axis)


converts("cummax")(functools.partial(_running_extreme, Op.MAX))
converts("cummin")(functools.partial(_running_extreme, Op.MIN))


@converts("logcumsumexp _logcumsumexp")
def _running_log_sum_exp(call: Call, x: Value, axis: int) -> Value:
    return ops.scan(ops.LogSumExp(), x, axis) if x.shape else x
