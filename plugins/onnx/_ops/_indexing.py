"""ONNX's ops that read or write at positions that come from the data."""

from collections.abc import Callable

from treadle import InputError, ModelError, ops
from treadle.ir import (
    DType,
    Gather,
    Op,
    Scatter,
    Value,
    expect_at_most,
    expect_equal,
    specialise,
)
from treadle.ops import add, checked_positions, elementwise, equal, less, subtract, where
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._ops._formulas import Converters, choice
from treadle.plugins.onnx._ops._positions import checked_lengths

_COMBINE = {"none": None, "add": Op.ADD, "mul": Op.MUL, "min": Op.MIN, "max": Op.MAX}


def _gather(node: OnnxNode) -> Value:
    table, indices = node[0], node[1]
    axis = ops.normalise_axis(node.attribute("axis", 0), len(table.shape))
    if not indices.shape and not node.is_data(1):  # a constant, an extent or a loop's counter
        return ops.take_one(table, axis, node.extents(1)[0])
    return Gather(table, indices, axis).output()


def _coordinates(points: Value) -> list[Value]:
    if not points.shape:
        raise InputError("the indices must have rank 1 or more")
    return [ops.take_one(points, -1, k) for k in range(specialise(points.shape[-1]))]


def _gather_nd(node: OnnxNode) -> Value:
    table, points, shared = node[0], node[1], node.attribute("batch_dims", 0)
    coordinates, rank = _coordinates(points), len(points.shape) - 1
    problem = f"the data and the indices do not share {shared} batch axes"
    pairs = zip(table.shape[:shared], points.shape, strict=False)
    if not 0 <= shared <= rank or not all(expect_equal(*pair, problem) for pair in pairs):
        raise InputError(problem)
    if not coordinates:
        raise InputError("the last axis of the indices is empty")
    batch = [ops.along_axis(ops.arange(points.shape[axis]), axis, rank) for axis in range(shared)]
    return ops.take_points(table, batch + coordinates)


def _scatter(node: OnnxNode, put: Callable[[Value, Value, Op | None], Value]) -> Value:
    base, updates = node[0], node[2]
    reduction = choice(node, "reduction", *_COMBINE, "mean")
    if reduction != "mean":
        op = _COMBINE[reduction]
        return put(base, updates, op and ops.op_for(op, base.dtype))
    ones = (ops.broadcast_to(ops.constant(1, DType.INT32), v.shape) for v in (base, updates))
    count = put(next(ones), next(ones), Op.ADD)
    wide = {"i": DType.INT64, "u": DType.UINT64}.get(base.dtype.kind, base.dtype.accumulator)
    total = put(ops.cast(base, wide), ops.cast(updates, wide), Op.ADD)
    mean = elementwise(Op.DIV if wide.kind == "f" else Op.FLOOR_DIV, total, ops.cast(count, wide))
    return ops.cast(mean, base.dtype)


def _scatter_nd(node: OnnxNode) -> Value:
    def put(base: Value, updates: Value, op: Op | None) -> Value:
        if points := _coordinates(node[1]):
            return ops.put_points(base, points, updates, op)
        # With no coordinates at all, each point is the whole array.
        zeros = ops.broadcast_to(ops.constant(0, DType.INT64), node[1].shape[:-1])
        return ops.take_one(ops.put_points(ops.expand_dims(base, [0]), [zeros], updates, op), 0, 0)

    return _scatter(node, put)


def _scatter_elements(node: OnnxNode) -> Value:
    axis = node.attribute("axis", 0)
    return _scatter(node, lambda base, new, op: ops.put_along_axis(base, node[1], new, axis, op))


def _tensor_scatter(node: OnnxNode) -> Value:
    cache, updates, rank = node[0], node[1], len(node[0].shape)
    axis = ops.normalise_axis(node.attribute("axis", -2), rank)
    if axis == 0:
        raise ModelError("its axis cannot be that of the batch")
    places = ops.arange(updates.shape[axis])
    if (starts := node.optional(2)) is not None:
        places = add(ops.along_axis(starts, 0, axis + 1), places)
    if choice(node, "mode", "linear", "circular") == "circular":
        places = elementwise(Op.FLOOR_MOD, places, ops.size_value(cache.shape[axis]))
    elif starts is not None:
        places = checked_positions(places, cache.shape[axis], "a write index of TensorScatter")
    shape = (*cache.shape[:axis], updates.shape[axis], *cache.shape[axis + 1 :])
    indices = ops.broadcast_to(places, shape[: axis + 1])
    return Scatter(cache, indices, ops.broadcast_to(updates, shape), axis).output()


def _one_hot(node: OnnxNode) -> Value:
    indices, rank = ops.cast(node[0], DType.INT64), len(node[0].shape) + 1
    axis = ops.normalise_axis(node.attribute("axis", -1), rank)
    depth = node.size(ops.elementwise(Op.MAX, ops.cast(node[1], DType.INT64), 0))
    if not expect_at_most(1, depth, "the depth of a OneHot must be positive"):
        raise InputError("the depth must be positive")
    if node.opset >= 11 and node[0].dtype.kind != "u":
        indices = where(less(indices, 0), add(indices, ops.size_value(depth)), indices)
    hot = equal(ops.expand_dims(indices, [axis]), ops.along_axis(ops.arange(depth), axis, rank))
    return where(hot, ops.take_one(node[2], 0, 1), ops.take_one(node[2], 0, 0))


def _reverse_sequence(node: OnnxNode) -> Value:
    source, time, batch = node[0], node.attribute("time_axis", 0), node.attribute("batch_axis", 1)
    if {time, batch} != {0, 1}:
        raise InputError("the time axis and the batch axis must be the first two")
    points = [ops.along_axis(ops.arange(source.shape[axis]), axis, 2) for axis in range(2)]
    lengths = checked_lengths(node[1], source.shape[time], "a sequence length of ReverseSequence")
    ends, step = ops.along_axis(lengths, 1 - time, 2), points[time]
    points[time] = where(less(step, ends), subtract(subtract(ends, 1), step), step)
    return ops.take_points(source, points)


def _top_k(node: OnnxNode) -> tuple[Value, Value]:
    count = node.size(1) if node.opset >= 10 else node.attribute("k")
    node.attribute("sorted", None)  # they always are
    largest = bool(node.attribute("largest", 1))
    return ops.top_k(node[0], count, node.attribute("axis", -1), largest=largest)


CONVERTERS: Converters = {
    "Gather": _gather,
    "GatherElements": lambda node: ops.take_along_axis(node[0], node[1], node.attribute("axis", 0)),
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "TopK": _top_k,
}
