"""ATen's ops that read or write at positions that come from the data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from treadle import UnsupportedError, ops
from treadle.ir import DType, Gather, Index, Op, Scatter, Value, expect_equal, product
from treadle.ops import add, equal, less, where
from treadle.plugins.torch._ops._formulas import (
    Operand,
    Table,
    filled,
    fitted,
    ranked,
    require,
    typed,
)
from treadle.plugins.torch._steps import Call

converts = Table()
_COMBINE = {"add": Op.ADD, "sum": Op.ADD, "mean": Op.ADD, "multiply": Op.MUL, "prod": Op.MUL}
_COMBINE |= {"amax": Op.MAX, "amin": Op.MIN}
_MISFIT = "a mask does not have the shape of the axes that it selects from"


def _checked(indices: Value, extent: Index, *, from_end: bool = False) -> Value:
    """Only `x[indices]` and `take` count from the end. Elsewhere a negative index is an error.

    A gather alone would accept that, and would check only the elements that a result needs.
    """
    indices = ops.cast(indices, DType.INT64)
    low, high = (typed(bound, DType.INT64) for bound in (-extent if from_end else 0, extent))
    inside = ops.bitwise_and(ops.less_equal(low, indices), less(indices, high))
    length = f" of length {extent}" if isinstance(extent, int) else ""
    return require(indices, inside, f"an index is out of range for an axis{length}")


@converts("embedding")
def _embedding(call: Call, table: Value, indices: Value, *for_the_gradient: Any) -> Value:
    return Gather(table, _checked(indices, table.shape[0]), 0).output()


@converts("index_select")
def _index_select(call: Call, x: Value, axis: int, indices: Value) -> Value:
    table = ranked(x)
    axis = ops.normalise_axis(axis, len(table.shape))
    picked = Gather(table, _checked(ranked(indices), table.shape[axis]), axis).output()
    return picked if x.shape else ops.reshape(picked, [])


@converts("take")
def _take(call: Call, x: Value, indices: Value) -> Value:
    places = _checked(indices, x.type.size, from_end=True)
    return Gather(ops.reshape(x, [x.type.size]), places, 0).output()


@converts("gather")
def _gather(call: Call, x: Value, axis: int, indices: Value, sparse_grad: bool) -> Value:
    if indices.type.size == 0:
        return filled(indices.shape, 0, x.dtype)
    x = ranked(x)
    picked = ops.take_along_axis(x, _checked(ranked(indices), x.shape[axis]), axis)
    return ops.reshape(picked, indices.shape)


def _scatter(x: Value, axis: int, indices: Value, source: Operand, op: Op | None) -> Value:
    if indices.type.size == 0:
        return x
    base, indices = ranked(x), ranked(indices)
    updates = fitted(source, x.dtype)
    if updates.shape:  # it may be larger than the indices
        updates = ops.view(updates, indices.shape, lambda at: at[: len(updates.shape)])
    places, op = _checked(indices, base.shape[axis]), op and ops.op_for(op, x.dtype)
    return ops.reshape(ops.put_along_axis(base, places, updates, axis, op), x.shape)


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter_over(
    call: Call, x: Value, axis: int, indices: Value, source: Operand, reduce: str | None = None
) -> Value:
    return _scatter(x, axis, indices, source, _COMBINE[reduce] if reduce else None)


@converts("scatter_add")
def _scatter_add(call: Call, x: Value, axis: int, indices: Value, source: Value) -> Value:
    return _scatter(x, axis, indices, source, Op.ADD)


def _reduced_into(
    put: Callable[[Value, Operand, Op | None], Value],
    x: Value,
    source: Value,
    how: str,
    include_self: bool,
) -> Value:
    """`put` combines a source with a tensor, at the places that the op's indices give."""
    op = _COMBINE[how]
    if how == "mean" and x.dtype is DType.BOOL:
        raise UnsupportedError(f"a mean of {x.dtype} is not supported")
    if not include_self:  # an extreme may start from any of its elements
        start = {Op.ADD: 0, Op.MUL: 1}.get(op)
        x = put(x, source if start is None else start, None)
    result = put(x, source, op)
    if how != "mean":
        return result
    counts = put(filled(x.shape, 0, DType.INT64), 1, Op.ADD)
    counts = add(counts, 1) if include_self else where(equal(counts, 0), 1, counts)
    division = Op.DIV if x.dtype.kind == "f" else Op.FLOOR_DIV
    return ops.elementwise(division, result, ops.cast(counts, x.dtype))


@converts("scatter_reduce.two")
def _scatter_reduce(
    call: Call, x: Value, axis: int, indices: Value, source: Value, how: str, include_self: bool
) -> Value:
    def put(base: Value, updates: Operand, op: Op | None) -> Value:
        return _scatter(base, axis, indices, updates, op)

    return _reduced_into(put, x, source, how, include_self)


@converts("index_reduce")
def _index_reduce(
    call: Call, x: Value, axis: int, indices: Value, source: Value, how: str, include_self: bool
) -> Value:
    rows, source = (ops.swap_axes(ranked(tensor), 0, axis) for tensor in (x, source))
    places = _checked(ranked(indices), rows.shape[0])

    def put(base: Value, updates: Operand, op: Op | None) -> Value:
        return ops.put_points(
            base, [places], typed(updates, base.dtype), op and ops.op_for(op, base.dtype)
        )

    result = _reduced_into(put, rows, source, how, include_self)
    return ops.reshape(ops.swap_axes(result, 0, axis), x.shape)


@converts("put")
def _put(call: Call, x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    if indices.type.size == 0:
        return x
    places, flat = _checked(indices, x.type.size, from_end=True), ops.reshape(x, [x.type.size])
    op = ops.op_for(Op.ADD, x.dtype) if accumulate else None
    return ops.reshape(
        ops.put_points(flat, [places], ops.reshape(source, places.shape), op), x.shape
    )


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.UINT8)


def _lone_mask(indices: Sequence[Value | None]) -> tuple[Value, int] | None:
    """The mask and its first axis, if there is no other index."""
    given = [(index, axis) for axis, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and _is_mask(given[0][0]) else None


def _without_masks(x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    """The indices, with the coordinates that a mask selects in its place."""
    plain: list[Value | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            plain.append(index)
            continue
        covered = x.shape[len(plain) :][: len(index.shape)]
        pairs = zip(covered, index.shape, strict=False)
        if not 0 < len(covered) == len(index.shape) or not all(
            expect_equal(*pair, _MISFIT) for pair in pairs
        ):
            raise UnsupportedError(_MISFIT)
        plain += ops.nonzero(index)
    return plain


def _indexed(x: Value, indices: Sequence[Value | None]) -> tuple[list[int], list[Value], int]:
    """An order with the indexed axes first, their indices, and where those land in a result."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    are_adjacent = axes == list(range(axes[0], axes[-1] + 1))
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    return axes + others, given, axes[0] if are_adjacent else 0


def _index(call: Call, x: Value, indices: Sequence[Value | None], *, is_trusted: bool) -> Value:
    if masked := _lone_mask(indices):
        return ops.compress(x, *masked)
    order, given, lead = _indexed(x, _without_masks(x, indices))
    if not is_trusted and 0 not in call.shapes[0]:  # eager torch checks nothing for an empty result
        given = [_checked(i, x.shape[k], from_end=True) for i, k in zip(given, order, strict=False)]
    if len(given) == 1:
        return Gather(x, given[0], order[0]).output()
    picked = ops.take_points(ops.transpose(x, order), given)
    rank, axes = max(len(index.shape) for index in given), range(len(picked.shape))
    return ops.transpose(picked, [*axes[rank : rank + lead], *axes[:rank], *axes[rank + lead :]])


converts("index.Tensor")(functools.partial(_index, is_trusted=False))
converts("_unsafe_index.Tensor")(functools.partial(_index, is_trusted=True))


@converts("index_put _unsafe_index_put")
def _index_put(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    values, op = ops.cast(values, x.dtype), ops.op_for(Op.ADD, x.dtype) if accumulate else None
    if masked := _lone_mask(indices):
        mask, axis = masked
        covered = x.shape[axis:][: len(mask.shape)]
        if values.type.size == 1 and covered == mask.shape:
            rest = len(x.shape) - axis - len(mask.shape)
            chosen = ops.reshape(ops.cast(mask, DType.BOOL), [*mask.shape, *[1] * rest])
            value = ops.reshape(values, [])
            return where(chosen, ops.elementwise(op, x, value) if op else value, x)
    order, given, lead = _indexed(x, _without_masks(x, indices))
    rank = max(len(index.shape) for index in given)
    axes = range(rank + len(x.shape) - len(given))
    values = ops.reshape(values, ([1] * len(axes) + list(values.shape))[len(values.shape) :])
    if op is None and order != sorted(order):
        return _put_in_place(x, dict(zip(order, given, strict=False)), values, lead)
    values = ops.transpose(values, [*axes[lead : lead + rank], *axes[:lead], *axes[lead + rank :]])
    result = ops.put_points(ops.transpose(x, order), given, values, op)
    return ops.transpose(result, [order.index(k) for k in range(len(order))])


def _put_in_place(x: Value, indices: dict[int, Value], values: Value, lead: int) -> Value:
    """An assignment such as `x[:, :, positions] = values` that does not transpose `x`.

    It can therefore reuse the memory of `x`, as a write to a cache must.
    """
    points = ops.broadcast_shapes(*(index.shape for index in indices.values()))
    if len(indices) == 1:
        before, count, after = x.shape[:lead], product(points), x.shape[lead + 1 :]
        places = ops.broadcast_to(ops.reshape(indices[lead], [count]), [*before, count])
        values = ops.broadcast_to(values, [*before, *points, *after])
        return Scatter(x, places, ops.reshape(values, [*before, count, *after]), lead).output()
    # Each axis that is skipped gets all its positions as an index, on its own axis of the values.
    skipped = [axis for axis in range(max(indices)) if axis not in indices]
    rank, full = len(points) + len(skipped), {}
    for k, axis in enumerate(skipped):
        place = k if k < lead else k + len(points)
        full[axis] = ops.along_axis(ops.arange(x.shape[axis]), place, rank)
    for axis, index in indices.items():
        full[axis] = ops.reshape(index, [*index.shape, *[1] * (len(skipped) - lead)])
    return ops.put_points(x, [full[axis] for axis in sorted(full)], values)
