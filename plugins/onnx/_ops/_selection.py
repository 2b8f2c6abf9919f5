"""ONNX's ops whose results have a length that the data decides."""

import math

from treadle import InputError, ops
from treadle.ir import DType, Gather, Index, Op, Value, expect_equal, is_surely_equal
from treadle.ops import add, elementwise, less, multiply, subtract, where
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._ops._formulas import Converters

_LOW, _HIGH, _AREA = 0, 2, 4  # rows of a table of boxes: two corners, and the area


def _non_zero(node: OnnxNode) -> Value:
    """As in ONNX Runtime, a scalar counts as a vector of one element."""
    source = node[0] if node[0].shape else ops.expand_dims(node[0], [0])
    return ops.stack(ops.nonzero(source), 0)


def _compress(node: OnnxNode) -> Value:
    source, mask, axis = node[0], node[1], node.attribute("axis", None)
    if axis is None:
        source, axis = ops.reshape(source, [source.type.size]), 0
    axis = ops.normalise_axis(axis, len(source.shape))
    if len(mask.shape) != 1:
        raise InputError(f"the condition must have rank 1, not {len(mask.shape)}")
    if is_surely_equal(mask.shape[0], source.shape[axis]):
        return ops.compress(source, mask, axis)
    return Gather(source, ops.nonzero(mask)[0], axis).output()  # the lengths may differ


def _unique(node: OnnxNode) -> ops.Unique:
    by_value = bool(node.attribute("sorted", 1))
    return ops.unique(node[0], node.attribute("axis", None), by_value=by_value)


def _box_table(boxes: Value, *, by_centres: bool) -> Value:
    """For boxes of shape `(n, 4)`, a table of shape `(5, n)`."""
    first, second = (ops.slice_axis(ops.swap_axes(boxes), 0, k, k + 2) for k in (0, 2))
    if by_centres:
        low, high = subtract(first, multiply(second, 0.5)), add(first, multiply(second, 0.5))
    else:
        low, high = elementwise(Op.MIN, first, second), elementwise(Op.MAX, first, second)
    return ops.concatenate([low, high, ops.expand_dims(_area(low, high), [0])], 0)


def _area(low: Value, high: Value) -> Value:
    sides = elementwise(Op.MAX, subtract(high, low), 0)
    return multiply(ops.take_one(sides, 0, 0), ops.take_one(sides, 0, 1))


def _overlaps(table: Value, box: Value, threshold: Value) -> Value:
    """Whether each box of a table has an intersection over union with `box` above the threshold."""
    low, high = (
        elementwise(op, *(ops.slice_axis(boxes, 0, row, row + 2) for boxes in (table, box)))
        for op, row in ((Op.MAX, _LOW), (Op.MIN, _HIGH))
    )
    shared = _area(low, high)
    union = subtract(add(ops.take_one(table, 0, _AREA), ops.take_one(box, 0, _AREA)), shared)
    return ops.bitwise_and(less(0, shared), less(threshold, ops.divide(shared, union)))


def _suppressed(table: Value, scores: Value, counts: Value, most: Value, threshold: Value) -> Value:
    """The positions of the boxes that stay. The boxes come in groups, with a count for each.

    In each group, a trip takes the best box that is left and drops those that overlap it.
    """
    starts = subtract(ops.scan(ops.Fold(Op.ADD), counts, 0), counts)
    # Minus infinity marks a box that is gone.
    scores = elementwise(Op.MAX, scores, ops.finite_range(scores.dtype)[0])
    trips = ops.run_time_size(ops.clip(most, 0, ops.size_value(scores.shape[0])), "most")

    def each_group(group: Index, kept: Value, used: Value) -> list[Value]:
        start, count = (ops.take_one(part, 0, group) for part in (starts, counts))
        first, length = ops.run_time_size(start, "first"), ops.run_time_size(count)
        own_table = ops.view(table, [_AREA + 1, length], lambda at: (at[0], first + at[1]))

        def take_best(_: Index, __: Value, left: Value, kept: Value, used: Value) -> list[Value]:
            best = ops.reduce(ops.ArgExtreme(Op.MAX), left, [0], keepdims=True)
            drops = _overlaps(own_table, Gather(own_table, best, 1).output(), threshold)
            left = where(
                ops.bitwise_or(drops, ops.equal(ops.arange(length), best)), -math.inf, left
            )
            goes_on = ops.reduce(ops.Fold(Op.OR), elementwise(Op.NE, left, -math.inf), [0])
            kept = ops.put_points(kept, [used], ops.take_one(add(best, start), 0, 0))
            return [goes_on, left, kept, add(used, 1)]

        own_scores = ops.view(scores, [length], lambda at: [first + at[0]])
        initial = [less(0, count), own_scores, kept, used]
        return ops.loop(take_best, initial, trips=trips, tested=True)[2:]

    zero = ops.size_value(0)
    room = ops.broadcast_to(zero, scores.shape)
    kept, used = ops.loop(each_group, [room, zero], trips=counts.shape[0])
    return ops.view(kept, [ops.run_time_size(used, at_most=scores.shape[0])], lambda at: at)


def _non_max_suppression(node: OnnxNode) -> Value:
    boxes, scores = ops.widen(node[0]), ops.widen(node[1])
    problem = "it takes boxes of shape (batch, n, 4) and scores of shape (batch, classes, n)"
    if len(boxes.shape) != 3 or len(scores.shape) != 3:
        raise InputError(problem)
    batch, classes, count = scores.shape
    if not all(
        expect_equal(*pair, problem) for pair in zip(boxes.shape, (batch, count, 4), strict=True)
    ):
        raise InputError(problem)

    def scalar(position: int, dtype: DType) -> Value:
        return ops.cast(ops.reshape(node.optional(position) or ops.constant(0), []), dtype)

    def pass_threshold(scores: Value) -> Value:
        if node.optional(4):
            return less(scalar(4, scores.dtype), scores)
        return ops.broadcast_to(ops.constant(True), scores.shape)

    # Only the boxes that pass the score's threshold enter the loops, and a detector has few. A
    # reduction drops those that pass for no class, which is much cheaper than listing all pairs.
    (hopeful,) = ops.nonzero(ops.reduce(ops.Fold(Op.OR), pass_threshold(scores), [0, 1]))
    scores = Gather(scores, hopeful, 2).output()
    passes = pass_threshold(scores)
    images, labels, places = ops.nonzero(passes)
    numbers = Gather(hopeful, places, 0).output()
    candidates = ops.take_points(ops.broadcast_to(boxes, [batch, count, 4]), [images, numbers])
    table = _box_table(candidates, by_centres=bool(node.attribute("center_point_box", 0)))
    counts = ops.reduce(ops.Fold(Op.ADD), ops.cast(passes, DType.INT64), [2])
    kept = _suppressed(
        table,
        ops.compress(scores, passes),
        ops.reshape(counts, [batch * classes]),
        scalar(2, DType.INT64),
        scalar(3, boxes.dtype),
    )
    return ops.stack([Gather(part, kept, 0).output() for part in (images, labels, numbers)], 1)


CONVERTERS: Converters = {
    "NonZero": _non_zero,
    "Compress": _compress,
    "Unique": _unique,
    "NonMaxSuppression": _non_max_suppression,
}
