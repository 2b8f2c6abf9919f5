"""ATen's sorts and order statistics. Where torch leaves a tie open, a stable sort settles it."""

import functools
import math
from collections.abc import Sequence

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Op, Value, is_run_time, maximum, require
from treadle.ops import elementwise, equal, less, subtract, where
from treadle.plugins.torch._ops._formulas import Operand, Table, promoted, ranked, typed
from treadle.plugins.torch._steps import Call

converts = Table()


@converts("topk")
def _top_k(
    call: Call, x: Value, count: Index, axis: int, largest: bool, ordered: bool = True
) -> Sequence[Value]:
    if not x.shape:
        return x, typed(0, DType.INT64)
    return ops.top_k(x, count, axis, largest=largest)


@converts("sort sort.stable")
def _sort(
    call: Call,
    x: Value,
    axis: int = -1,
    descending: bool = False,
    stable: bool = True,
    dim: int | None = None,
) -> Sequence[Value]:
    axis = axis if dim is None else dim  # the stable overload takes keywords
    return _top_k(call, x, ranked(x).shape[axis], axis, descending)


def _rows(x: Value, axis: int) -> tuple[Value, int]:
    x = ranked(x)
    axis = ops.normalise_axis(axis, len(x.shape))
    if is_run_time(x.shape[axis]):
        require((x.shape[axis] - 1,), "an empty axis has no element to choose", error=IndexError)
    elif x.shape[axis] == 0:
        raise UnsupportedError("its axis is empty")
    return x, axis


def _chosen(x: Value, places: Value, axis: int, keepdim: bool) -> list[Value]:
    """The element at one position of each row, and that position."""
    results = [ops.take_along_axis(x, places, axis), places]
    return results if keepdim else [ops.squeeze(result, [axis]) for result in results]


def _at_rank(x: Value, rank: Value, axis: int, keepdim: bool) -> list[Value]:
    ranks = ops.broadcast_to(rank, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return _chosen(x, ops.order_statistics(x, ranks, axis, positions=True), axis, keepdim)


@converts("kthvalue")
def _kth_value(call: Call, x: Value, k: Index, axis: int, keepdim: bool) -> list[Value]:
    rows, axis = _rows(x, axis)
    require((k - 1, rows.shape[axis] - k), "kthvalue's k is out of range", error=RuntimeError)
    return _at_rank(rows, typed(k - 1, DType.INT64), axis, keepdim and bool(x.shape))


def _median_rank(skips_nan: bool, x: Value, axis: int) -> Value:
    """The lower of two middle elements counts. Unless NaN is skipped, the first one wins."""
    length = x.shape[axis]
    middle = typed((length - 1) // 2, DType.INT64)
    if x.dtype.kind != "f":
        return middle
    numbers = ops.reduce(
        ops.Fold(Op.ADD), ops.cast(equal(x, x), DType.INT64), [axis], keepdims=True
    )
    if skips_nan:
        return where(less(0, numbers), elementwise(Op.SHR, subtract(numbers, 1), 1), middle)
    return where(less(numbers, typed(length, DType.INT64)), numbers, middle)


def _median_along(skips_nan: bool, call: Call, x: Value, axis: int, keepdim: bool) -> list[Value]:
    rows, axis = _rows(x, axis)
    return _at_rank(rows, _median_rank(skips_nan, rows, axis), axis, keepdim and bool(x.shape))


def _median(skips_nan: bool, call: Call, x: Value) -> Value:
    row = ops.reshape(x, [x.type.size])
    if row.shape == (0,) or is_run_time(row.shape[0]):  # the median of nothing is NaN
        spare = maximum(1 - row.shape[0], 0)
        row = ops.pad(row, [(0, spare)], fill=typed(math.nan, x.dtype))
    ranks = ops.reshape(_median_rank(skips_nan, row, 0), [1])
    return ops.reshape(ops.order_statistics(row, ranks), [])


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    converts(_name)(functools.partial(_median, _skips_nan))
    converts(f"{_name}.dim")(functools.partial(_median_along, _skips_nan))


@converts("mode")
def _mode(call: Call, x: Value, axis: int, keepdim: bool) -> list[Value]:
    """The least of the most frequent elements, and where it occurs last."""
    rows, axis = _rows(x, axis)
    order, rank = ops.sort(rows, axis)[1], len(rows.shape)
    in_order = ops.take_along_axis(rows, order, axis)
    before = ops.pad(in_order, [(1, -1) if k == axis else (0, 0) for k in range(rank)])
    here = ops.along_axis(ops.arange(rows.shape[axis]), axis, rank)
    starts = ops.scan(ops.Fold(Op.MAX), where(equal(in_order, before), 0, here), axis)
    end = ops.reduce(ops.ArgExtreme(Op.MAX), subtract(here, starts), [axis], keepdims=True)
    return _chosen(rows, ops.take_along_axis(order, end, axis), axis, keepdim and bool(x.shape))


@converts("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def _is_in(call: Call, keys: Operand, tests: Operand, assume_unique: bool, invert: bool) -> Value:
    dtype = promoted(keys, tests)
    found = ops.is_in(typed(keys, dtype), typed(tests, dtype))
    return elementwise(Op.NOT, found) if invert else found
