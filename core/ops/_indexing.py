"""Pad arrays, and read or write them at positions that come from the data."""

from collections.abc import Sequence

from treadle._errors import InputError, near_match
from treadle.ir import (
    Constant,
    DType,
    Gather,
    Index,
    Iota,
    Mask,
    Op,
    Scatter,
    Value,
    Var,
    at_least,
    axes_of,
    below,
    expect_at_most,
    flatten,
    holds,
    is_run_time,
    is_surely_equal,
    maximum,
    minimum,
    product,
    require,
)
from treadle.ir._failure import index_error
from treadle.ir._indices._run_time import is_in_region
from treadle.ir._indices._sizes import passes_the_end
from treadle.ops._elementwise import arange, cast, constant, elementwise, size_value
from treadle.ops._views import (
    VAST_OFFSET,
    along_axis,
    broadcast_to,
    describe_shape,
    normalise_axis,
    reshape,
    view,
)

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(
    source: Value,
    widths: Sequence[tuple[Index, Index]],
    mode: str = "constant",
    fill: Value | None = None,
) -> Value:
    """`numpy.pad`, with a (before, after) pair for each axis. A negative width crops first.

    `fill` is the scalar that the mode `constant` pads with; the default is zero.
    """
    if mode not in _PAD_MODES:
        raise InputError(f"there is no padding mode {mode!r}. {near_match(mode, _PAD_MODES)}")
    if len(widths) != len(source.shape):
        raise InputError(f"{len(widths)} pairs of widths cannot pad {describe_shape(source.shape)}")
    shape = [n + before + after for n, (before, after) in zip(source.shape, widths, strict=True)]
    if not all(expect_at_most(0, n, "the padding crops more than there is") for n in shape):
        raise InputError(f"the padding crops more than there is of {describe_shape(source.shape)}")
    if mode != "constant":
        return view(
            source,
            shape,
            lambda out: [
                _folded(place, extent, *pair, mode)
                for place, extent, pair in zip(out, source.shape, widths, strict=True)
            ],
        )

    # A vast crop of one side and a vast padding of the other move the source out of the result.
    if any(
        passes_the_end(-before, n, VAST_OFFSET) or passes_the_end(-after, n, VAST_OFFSET)
        for n, (before, after) in zip(source.shape, widths, strict=True)
    ):
        return broadcast_to(fill or constant(0, source.dtype), shape)

    def locate(out: tuple[Var, ...]) -> list[Index]:
        return [place - before for place, (before, _) in zip(out, widths, strict=True)]

    def inside(out: tuple[Var, ...]) -> Mask:
        pairs = zip(locate(out), source.shape, strict=True)
        return sum((at_least(at, 0) + below(at, extent) for at, extent in pairs), ())

    padded = view(source, shape, locate, inside)
    if fill is None or (isinstance(fill.node, Constant) and not any(fill.node.data)):
        return padded
    return elementwise(Op.SELECT, view(constant(True), shape, lambda _: (), inside), padded, fill)


def _positive_part(width: Index) -> Index:
    if holds(width):
        return width
    return maximum(width, 0) if is_run_time(width) else 0


def _folded(place: Index, extent: Index, before: Index, after: Index, mode: str) -> Index:
    """Where a position of a padded axis lies in the source."""
    if holds(-before) and holds(-after):
        return place - before
    lead, trail = _positive_part(before), _positive_part(after)
    start = lead - before
    last = extent - start + after - trail - 1
    problem = f"the mode {mode!r} cannot pad an empty axis"
    needed = minimum(lead + trail, 1) if is_run_time(lead + trail) else 1
    if not expect_at_most(needed, last + 1, problem):
        raise InputError(problem)
    at = place - lead
    if mode == "wrap":
        return start + at % (last + 1)
    if mode == "reflect":
        near = holds(last - lead) and holds(last - after)
        at = maximum(at, -at) if near else at % (2 * last)
        at = minimum(at, 2 * last - at)
    if mode == "symmetric":
        near = holds(last + 1 - lead) and holds(last + 1 - after)
        at = maximum(at, -1 - at) if near else at % (2 * last + 2)
        at = minimum(at, 2 * last + 1 - at)
    return start + minimum(maximum(at, 0), last)


def _offsets(indices: Sequence[Value], shape: Sequence[Index]) -> Value:
    """The row-major offsets of points in the leading axes."""
    if len(indices) > len(shape):
        raise InputError(f"{len(indices)} indices are too many for {describe_shape(shape)}")
    for index in indices:
        if index.dtype.kind not in "iu":
            raise InputError(f"an index must be an integer, not {index.dtype}")
    if len(indices) == 1:
        return indices[0]
    offset = constant(0, DType.INT64)
    for index, extent in zip(indices, shape, strict=False):
        # Each axis is checked by itself: a bad index may still give an offset that is in range.
        checked = take_points(arange(extent), [index])
        offset = elementwise(Op.ADD, elementwise(Op.MUL, offset, size_value(extent)), checked)
    return offset


def _merged(source: Value, count: int) -> Value:
    return reshape(source, (product(source.shape[:count]), *source.shape[count:]))


def _always_fails(extent: Index, indices: Value) -> bool:
    """Whether a region's body indexes an empty axis. That is an error only if the body runs."""
    count = indices.type.size
    if fails := is_in_region() and extent == 0 and isinstance(count, int) and count > 0:
        require((-1,), str(index_error(0)), error=IndexError)
    return fails


def take_points(table: Value, indices: Sequence[Value]) -> Value:
    """`table[tuple(indices)]`, for integer arrays that broadcast together."""
    offsets = _offsets(indices, table.shape)
    table = _merged(table, len(indices))
    if _always_fails(table.shape[0], offsets):
        return broadcast_to(constant(0, table.dtype), offsets.shape + table.shape[1:])
    return Gather(table, offsets, 0).output()


def _points(table: Value, indices: Value, axis: int) -> list[Value]:
    """The full coordinates of the elements that `indices` picks along an axis."""
    rank = len(table.shape)
    if len(indices.shape) != rank or not all(
        k == axis or expect_at_most(indices.shape[k], table.shape[k], "the indices do not fit")
        for k in range(rank)
    ):
        raise InputError(
            f"indices of shape {describe_shape(indices.shape)} do not fit"
            f" {describe_shape(table.shape)} along axis {axis}"
        )
    return [
        indices if k == axis else along_axis(arange(extent), k, rank)
        for k, extent in enumerate(indices.shape)
    ]


def take_along_axis(table: Value, indices: Value, axis: int) -> Value:
    """`torch.gather`: the result has the shape of `indices`, which does not broadcast."""
    axis = normalise_axis(axis, len(table.shape))
    points = _points(table, indices, axis)
    if len(points) == 1 or indices.dtype.kind not in "iu":
        return take_points(table, points)
    axes = axes_of(indices.shape)
    row = Iota(axes, flatten((*axes[:axis], 0, *axes[axis + 1 :]), table.shape)).output()
    step = size_value(product(table.shape[axis + 1 :]))
    along = elementwise(Op.MUL, take_points(arange(table.shape[axis]), [indices]), step)
    return take_points(_merged(table, len(points)), [elementwise(Op.ADD, row, along)])


def put_points(
    base: Value, indices: Sequence[Value], updates: Value, op: Op | None = None
) -> Value:
    """A copy of `base` after `base[tuple(indices)] = updates`, or after `op.at` if there is an op.

    Updates broadcast, and those to one element apply in row-major order.
    """
    offsets, rest = _offsets(indices, base.shape), base.shape[len(indices) :]
    count = offsets.type.size
    rows = reshape(broadcast_to(updates, offsets.shape + rest), (count, *rest))
    result = _scatter(_merged(base, len(indices)), reshape(offsets, [count]), rows, 0, op)
    return reshape(result, base.shape)


def put_along_axis(
    base: Value, indices: Value, updates: Value, axis: int, op: Op | None = None
) -> Value:
    """`torch.scatter`, the inverse of `take_along_axis`. `op` is as for `put_points`."""
    axis = normalise_axis(axis, len(base.shape))
    points = _points(base, indices, axis)
    shape = (*base.shape[:axis], indices.shape[axis], *base.shape[axis + 1 :])
    if indices.dtype.kind not in "iu" or not all(map(is_surely_equal, shape, indices.shape)):
        return put_points(base, points, updates, op)
    return _scatter(base, broadcast_to(indices, shape), broadcast_to(updates, shape), axis, op)


def _scatter(base: Value, indices: Value, updates: Value, axis: int, op: Op | None) -> Value:
    if updates.dtype is not base.dtype:
        raise InputError(f"cannot put {updates.dtype} into an array of {base.dtype}")
    if _always_fails(base.shape[axis], indices):
        return base
    wide = base.dtype.accumulator if op in (Op.ADD, Op.MUL) else base.dtype
    node = Scatter(cast(base, wide), indices, cast(updates, wide), axis, op)
    return cast(node.output(), base.dtype)
