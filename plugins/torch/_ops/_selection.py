"""ATen's ops that select by a mask or by value, so that the data decides how much they give."""

from collections.abc import Sequence

from treadle import UnsupportedError, ops
from treadle.ir import DType, Gather, Index, Op, Value, View, holds, product, variables
from treadle.ops import equal, less_equal, subtract, where
from treadle.plugins.torch._ops._formulas import Table, filled, require, total, typed
from treadle.plugins.torch._steps import Call

converts = Table()


def _flat(x: Value) -> Value:
    return ops.reshape(x, [x.type.size])


def _running_total(x: Value) -> Value:
    return ops.scan(ops.Fold(Op.ADD), ops.cast(x, DType.INT64), 0)


def _together(x: Value, mask: Value) -> tuple[Value, Value]:
    if mask.dtype is not DType.BOOL:
        raise UnsupportedError(f"its mask is of {mask.dtype}")
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    return ops.broadcast_to(x, shape), ops.broadcast_to(mask, shape)


@converts("nonzero")
def _nonzero(call: Call, x: Value) -> Value:
    if x.shape:
        return ops.stack(ops.nonzero(x), 1)
    return filled([*ops.nonzero(_flat(x))[0].shape, 0], 0, DType.INT64)


@converts("nonzero_static")
def _nonzero_static(call: Call, x: Value, size: Index, fill_value: int) -> Value:
    found, fill = _nonzero(call, x), typed(fill_value, DType.INT64)
    return ops.pad(found, [(0, size - found.shape[0]), (0, 0)], fill=fill)


@converts("masked_select")
def _masked_select(call: Call, x: Value, mask: Value) -> Value:
    x, mask = _together(x, mask)
    return ops.compress(_flat(x), _flat(mask))


def _by_rows(x: Value, mask: Value) -> tuple[Value, Value]:
    """`x` as a matrix, and a flag for each row.

    A row is one element, or the last axis if the mask is broadcast along it, as one of tokens is.
    """
    x, mask = _together(x, mask)
    if isinstance(node := mask.node, View) and x.shape and holds(x.shape[-1] - 1):
        used = {var for index in (*node.indices, *node.mask) for var in variables(index)}
        if node.axes[-1] not in used:
            flags = _flat(ops.take_one(mask, -1, 0))
            return ops.reshape(x, [flags.type.size, x.shape[-1]]), flags
    return ops.reshape(x, [x.type.size, 1]), _flat(mask)


def _ordinals(flags: Value, available: Index) -> Value:
    """For each flag, 0 if it is false, and else its place among the true, from 1."""
    ones = ops.cast(flags, DType.INT64)
    is_enough = less_equal(total(ones, [0]), typed(available, DType.INT64))
    ordinals = ops.multiply(ones, _running_total(ones))
    return require(ordinals, is_enough, "masked_scatter has fewer elements than its mask selects")


@converts("masked_scatter")
def _masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    rows, flags = _by_rows(x, mask)
    count, width = source.type.size // rows.shape[1], rows.shape[1]
    new = ops.view(_flat(source), [count, width], lambda at: [at[0] * width + at[1]])
    picked = Gather(ops.pad(new, [(1, 0), (0, 0)]), _ordinals(flags, count), 0).output()
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    return ops.reshape(where(ops.expand_dims(flags, [1]), picked, rows), shape)


@converts("masked_scatter_backward")
def _masked_scatter_backward(
    call: Call, gradient: Value, mask: Value, shape: Sequence[Index]
) -> Value:
    rows, flags = _by_rows(gradient, mask)
    size, width = product(shape), rows.shape[1]
    zeros = filled([size // width + 2, width], 0, rows.dtype)  # the first row takes what is unused
    packed = ops.put_points(zeros, [_ordinals(flags, size // width)], rows)
    return ops.reshape(ops.view(_flat(packed), [size], lambda at: [width + at[0]]), shape)


@converts("repeat_interleave.Tensor")
def _repeat_interleave(call: Call, repeats: Value, output_size: Index | None) -> Value:
    """Position `k` as many times as `repeats[k]` says: the number of runs that have ended."""
    if len(repeats.shape) != 1:
        raise UnsupportedError("its repeats are not a vector")
    repeats = ops.cast(repeats, DType.INT64)
    repeats = require(repeats, less_equal(0, repeats), "repeats can not be negative")
    if output_size is None:
        output_size = ops.run_time_size(total(repeats, [0]))
    else:
        is_right = equal(total(repeats, [0]), typed(output_size, DType.INT64))
        repeats = require(repeats, is_right, "output_size is not the sum of the repeats")
    zeros, one = filled([output_size + 1], 0, DType.INT64), typed(1, DType.INT64)
    ends = ops.put_points(zeros, [_running_total(repeats)], one, Op.ADD)
    return _running_total(ops.pad(ends, [(0, -1)]))


def _runs(x: Value, axis: int) -> tuple[Value, Value, Value]:
    """The first slice of each run of equal ones, the run of each slice, and the runs' lengths."""
    axis = ops.normalise_axis(axis, len(x.shape))
    length, others = x.shape[axis], [k for k in range(len(x.shape)) if k != axis]
    before = ops.pad(x, [(1, -1) if k == axis else (0, 0) for k in range(len(x.shape))])
    differs = ops.elementwise(Op.NE, x, before)
    if others:
        differs = ops.reduce(ops.Fold(Op.OR), differs, others)
    is_first = ops.bitwise_or(differs, equal(ops.arange(length), 0))
    (starts,) = ops.nonzero(is_first)
    ends = ops.pad(starts, [(-1, 1)], fill=typed(length, DType.INT64))
    firsts = Gather(x, starts, axis).output()
    return firsts, subtract(_running_total(is_first), 1), subtract(ends, starts)


def _unique(call: Call, x: Value, axis: int | None, *, consecutive: bool) -> list[Value]:
    """Eager torch sorts even if it is not asked to. What was not asked for is empty."""
    if axis is not None and x.shape.count(0) == 1 and x.shape[axis] == 0:
        return [x, filled([0], 0, DType.INT64), filled([0], 0, DType.INT64)]
    if axis is not None and (not x.shape or 0 in x.shape):
        raise UnsupportedError("its tensor is empty or has no axis")
    source = _flat(x) if axis is None else x
    if consecutive:
        values, inverse, counts = _runs(source, axis or 0)
    else:
        values, _, inverse, counts = ops.unique(source, axis or 0, equal_nan=False)
    extras = ops.reshape(inverse, x.shape) if axis is None else inverse, counts
    pairs = zip(extras, call.shapes[1:], strict=True)
    return [values, *(filled([0], 0, DType.INT64) if s == (0,) else v for v, s in pairs)]


converts("_unique2")(lambda call, x, *wanted: _unique(call, x, None, consecutive=False))
converts("unique_dim")(lambda call, x, axis, *wanted: _unique(call, x, axis, consecutive=False))
converts("unique_consecutive")(
    lambda call, x, inverse, counts, axis: _unique(call, x, axis, consecutive=True)
)
