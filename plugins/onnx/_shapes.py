"""ONNX's ops that select, join and rearrange elements, and those that make shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import InputError, ModelError, ops
from treadle.ir import (
    Constant,
    DType,
    Gather,
    Index,
    Value,
    ceil_div,
    is_equal,
    is_less,
    maximum,
    product,
    specialise,
)
from treadle.plugins.onnx._node import OnnxNode

_UNBOUNDED = 2**62  # exporters write INT64_MAX, or about that, for "to the end"


def _shape(node: OnnxNode) -> Value:
    extents = node[0].shape[node.attribute("start", 0) : node.attribute("end", None)]
    if all(isinstance(extent, int) for extent in extents):
        return ops.constant(extents, DType.INT64)
    return ops.concatenate([ops.expand_dims(ops.size_value(e), [0]) for e in extents], 0)


def _reshape(node: OnnxNode) -> Value:
    source, copies = node[0], not node.attribute("allowzero", 0)
    shape: list[Index] = []
    for axis, extent in enumerate(node.extents(1)):
        same = axis < len(source.shape) and extent == source.shape[axis]
        shape.append(source.shape[axis] if copies and (same or is_equal(extent, 0)) else extent)
    return ops.reshape(source, shape)


def _flatten(node: OnnxNode) -> Value:
    shape, axis = node[0].shape, node.attribute("axis", 1)
    if abs(axis) > len(shape):
        raise InputError(f"axis {axis} is out of range for an array of rank {len(shape)}")
    return ops.reshape(node[0], [product(shape[:axis]), product(shape[axis:])])


def _unsqueeze(node: OnnxNode) -> Value:
    if (axes := node.integers(1, "axes")) is None:
        raise ModelError("it lacks its axes")
    return ops.expand_dims(node[0], axes)


def _slice(node: OnnxNode) -> Value:
    result = node[0]
    starts, ends = (
        node.extents(k) if node.opset >= 10 else node.attribute(name)
        for k, name in ((1, "starts"), (2, "ends"))
    )
    axes: Sequence[int] = node.integers(3, "axes") or range(len(starts))
    steps = node.integers(4, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent = result.shape[ops.normalise_axis(axis, len(result.shape))]
        if step < 0 and is_less(start + extent, 0):
            start = 0  # ONNX clamps to the first element, where Python would take nothing
        if isinstance(end, int) and end * (1 if step > 0 else -1) >= _UNBOUNDED:
            end = None
        result = ops.slice_axis(result, axis, start, end, step)
    return result


def _gather(node: OnnxNode) -> Value:
    table, indices = node[0], node[1]
    axis = ops.normalise_axis(node.attribute("axis", 0), len(table.shape))
    if isinstance(indices.node, Constant) and not indices.shape:
        return ops.take_one(table, axis, node.extents(1)[0])
    return Gather(table, indices, axis).output()


def _sizes(node: OnnxNode, position: int) -> tuple[Index, ...]:
    extents = tuple(node.extents(position))
    if any(is_less(extent, 0) for extent in extents):
        raise InputError("an extent is negative")
    return extents


def _constant_of_shape(node: OnnxNode) -> Value:
    fill = node.attribute("value", np.zeros(1, np.float32)).reshape(())
    return ops.broadcast_to(ops.constant(fill), _sizes(node, 0))


def _range(node: OnnxNode) -> Value:
    (start,), (limit,), (delta,) = map(node.extents, range(3))
    if (step := specialise(delta)) == 0:
        raise InputError("the step is zero")
    count = ceil_div(maximum((limit - start) * (1 if step > 0 else -1), 0), abs(step))
    return ops.cast(ops.arange(count, start, step), node[0].dtype)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Shape": _shape,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": lambda node: ops.squeeze(node[0], node.integers(1, "axes")),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda node: ops.transpose(
        node[0], node.attribute("perm", range(len(node[0].shape))[::-1])
    ),
    "Concat": lambda node: ops.concatenate(node.operands, node.attribute("axis")),
    "Expand": lambda node: ops.broadcast_to(
        node[0], ops.broadcast_shapes(node[0].shape, _sizes(node, 1))
    ),
    "Slice": _slice,
    "Gather": _gather,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
}
