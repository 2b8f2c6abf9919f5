"""Read and write the elements where a mask holds. The data decides how many there are."""

from treadle._errors import InputError
from treadle.ir import DType, Map, Op, Size, Value, View, expect_equal
from treadle.ops._arithmetic import where
from treadle.ops._elementwise import cast, constant, elementwise, size_value
from treadle.ops._indexing import put_points
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._selecting._compress import Compress, merge_axes, packed_offsets
from treadle.ops._selecting._unpacking import unpack
from treadle.ops._sizes import run_time_size
from treadle.ops._views import (
    broadcast_to,
    describe_shape,
    expand_dims,
    normalise_axis,
    reshape,
    swap_axes,
    view,
)

_SHORT_TEST = 4  # ops in a chain
_MISFIT = "a mask does not have the shape of the axes that it selects from"


def _count(mask: Value) -> Size:
    total = reduce(Fold(Op.ADD), where(mask, constant(1, DType.INT64), 0), range(len(mask.shape)))
    return run_time_size(total, at_most=mask.type.size)


def nonzero(source: Value) -> tuple[Value, ...]:
    """`numpy.nonzero`: for each axis, the int64 coordinates of the elements that are not zero.

    Their length is a run-time size, which equal masks share. The work is linear.
    """
    if not source.shape:
        raise InputError("nonzero takes an array of rank 1 or more")
    mask = cast(source, DType.BOOL)
    offsets, coordinates = packed_offsets(mask, _count(mask)), []
    for extent in reversed(source.shape[1:]):
        coordinates.append(elementwise(Op.FLOOR_MOD, offsets, size_value(extent)))
        offsets = elementwise(Op.FLOOR_DIV, offsets, size_value(extent))
    return offsets, *reversed(coordinates)


def _aligned(source: Value, mask: Value, axis: int) -> tuple[Value, Value, int]:
    """The source with the mask's own extents, the mask as bool, and its first axis."""
    axis = normalise_axis(axis, len(source.shape) + (0 if mask.shape else 1))
    shape, end = source.shape, axis + len(mask.shape)
    if end > len(shape) or not all(
        expect_equal(extent, own, _MISFIT)
        for extent, own in zip(shape[axis:end], mask.shape, strict=True)
    ):
        raise InputError(
            f"a mask of {describe_shape(mask.shape)} does not fit"
            f" {describe_shape(shape)} from axis {axis} on"
        )
    respelled = view(source, (*shape[:axis], *mask.shape, *shape[end:]), lambda at: at)
    return respelled, cast(mask, DType.BOOL), axis


def compress(source: Value, mask: Value, axis: int = 0) -> Value:
    """`source[mask]`, where the mask covers the axes from `axis` on. They become one axis."""
    source, mask, axis = _aligned(source, mask, axis)
    return Compress(source, _tested_again(mask, source), axis, _count(mask)).output()


def _tested_again(mask: Value, source: Value) -> Value:
    """A copy of a short test of the source, such as `abs(x) < limit`, or else the mask itself.

    Counting and packing then each test the elements that they read anyway, and no mask is stored.
    """
    copies: dict[Value, Value] = {}

    def copy(value: Value, depth: int) -> Value | None:
        node = value.node
        if value is source or (isinstance(node, View) and not node.source.shape):
            return value
        if not isinstance(node, Map) or node.op not in Compress.quick_ops or depth == 0:
            return None
        operands = [found for each in node.operands if (found := copy(each, depth - 1))]
        if len(operands) < len(node.operands):
            return None
        return copies.setdefault(value, Map(node.op, tuple(operands), node.target).output())

    return copy(mask, _SHORT_TEST) or mask


def put_compressed(base: Value, mask: Value, updates: Value, axis: int = 0) -> Value:
    """A copy of `base` after `base[mask] = updates`. It is the inverse of `compress`.

    The updates broadcast. No run-time size is needed if all selected places get the same ones, or
    if elementwise ops made them from selections by an equal mask.
    """
    if updates.dtype is not base.dtype:
        raise InputError(f"cannot put {updates.dtype} into an array of {base.dtype}")
    old, mask, axis = _aligned(base, mask, axis)
    rank, after = len(mask.shape), old.shape[axis + len(mask.shape) :]
    if len(updates.shape) <= len(after):
        chosen = expand_dims(mask, range(rank, rank + len(after)))
        result = where(chosen, broadcast_to(updates, old.shape), old)
        return view(result, base.shape, lambda at: at)
    count = _count(mask)
    updates = broadcast_to(updates, (*old.shape[:axis], count, *after))
    if unpacked := unpack(updates, axis, mask):
        return view(where(unpacked.mask, unpacked.whole, old), base.shape, lambda at: at)
    rows, new = swap_axes(merge_axes(old, axis, rank), 0, axis), swap_axes(updates, 0, axis)
    result = swap_axes(put_points(rows, [packed_offsets(mask, count)], new), 0, axis)
    return view(reshape(result, old.shape), base.shape, lambda at: at)
