"""ONNX's ops that select, join and rearrange elements, and those that make shapes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from treadle import InputError, ModelError, ops
from treadle.ir import (
    DType,
    Index,
    Value,
    ceil_div,
    is_equal,
    is_less,
    maximum,
    product,
    specialise,
)
from treadle.ops import add, equal, multiply
from treadle.plugins.onnx._node import OnnxNode, integers, operands
from treadle.plugins.onnx._ops._formulas import Converters, choice, dtype_of

_UNBOUNDED = 2**62  # exporters write INT64_MAX, or about that, for "to the end"


def _shape(node: OnnxNode) -> Value:
    extents = node[0].shape[node.attribute("start", 0) : node.attribute("end", None)]
    if all(isinstance(extent, int) for extent in extents):
        return ops.constant(extents, DType.INT64)
    return ops.stack([ops.size_value(extent) for extent in extents], 0)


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


def _squeeze(node: OnnxNode) -> Value:
    axes = integers(node, 1, "axes")
    # An empty attribute counts as none, while the input that replaced it may name no axis.
    return ops.squeeze(node[0], axes if axes or node.opset >= 13 else None)


def _unsqueeze(node: OnnxNode) -> Value:
    if (axes := integers(node, 1, "axes")) is None:
        raise ModelError("it lacks its axes")
    return ops.expand_dims(node[0], axes)


def _concat(node: OnnxNode) -> Value:
    parts, axis = operands(node), node.attribute("axis")
    try:
        return ops.concatenate(parts, axis)
    except InputError:
        # As in ONNX Runtime, an empty operand need not fit the others: it may be a first cache.
        filled = [part for part in parts if not is_equal(part.type.size, 0)]
        if len(filled) in (0, len(parts)):
            raise
    return ops.concatenate(filled, axis)


def _slice(node: OnnxNode) -> Value:
    result = node[0]
    starts, ends = (
        node.extents(k) if node.opset >= 10 else node.attribute(name)
        for k, name in ((1, "starts"), (2, "ends"))
    )
    axes: Sequence[int] = integers(node, 3, "axes") or range(len(starts))
    steps = integers(node, 4, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent = result.shape[ops.normalise_axis(axis, len(result.shape))]
        if step < 0 and is_less(start + extent, 0):
            start = 0  # ONNX clamps to the first element, where Python would take nothing
        if isinstance(end, int) and end * (1 if step > 0 else -1) >= _UNBOUNDED:
            end = None
        result = ops.slice_axis(result, axis, start, end, step)
    return result


def _sizes(node: OnnxNode, position: int) -> tuple[Index, ...]:
    extents = tuple(node.extents(position))
    if any(is_less(extent, 0) for extent in extents):
        raise InputError("an extent is negative")
    return extents


def _constant_of_shape(node: OnnxNode) -> Value:
    fill = node.attribute("value", np.zeros(1, np.float32)).reshape(())
    return ops.broadcast_to(ops.constant(fill), _sizes(node, 0))


def _float_range(node: OnnxNode) -> Value:
    start, limit, delta = (float(node.constant(k).item()) for k in range(3))
    if delta == 0 or not math.isfinite((limit - start) / delta):
        raise InputError(f"a range from {start} to {limit} in steps of {delta} has no end")
    steps = ops.arange(max(math.ceil((limit - start) / delta), 0))
    dtype = node[0].dtype
    return ops.cast(add(multiply(ops.cast(steps, dtype.accumulator), delta), start), dtype)


def _range(node: OnnxNode) -> Value:
    node.attribute("stash_type", None)  # each element is computed afresh, so nothing accumulates
    if node[0].dtype.kind == "f":
        return _float_range(node)
    (start,), (limit,), (delta,) = map(node.extents, range(3))
    if (step := specialise(delta)) == 0:
        raise InputError("the step is zero")
    count = ceil_div(maximum((limit - start) * (1 if step > 0 else -1), 0), abs(step))
    return ops.cast(ops.arange(count, start, step), node[0].dtype)


def _split(node: OnnxNode) -> list[Value]:
    source, count = node[0], node.output_count
    axis = ops.normalise_axis(node.attribute("axis", 0), len(source.shape))
    extent = source.shape[axis]
    lengths = _sizes(node, 1) if node.optional(1) else node.attribute("split", None)
    if node.attribute("num_outputs", count) != count:
        raise ModelError(f"num_outputs is not {count}, the number of its outputs")
    if not lengths:
        part = extent // count if is_equal(extent % count, 0) else extent // count + 1
        lengths = [part] * (count - 1) + [extent - part * (count - 1)]
    starts: list[Index] = [0, *itertools.accumulate(lengths)]
    if (
        len(lengths) != count
        or not is_equal(starts[-1], extent)
        or any(is_less(length, 0) for length in lengths)
    ):
        listed = [specialise(length) for length in lengths]
        raise InputError(f"{listed} is no split of {specialise(extent)} into {count} parts")

    def piece(start: Index, length: Index) -> Value:
        shape = (*source.shape[:axis], length, *source.shape[axis + 1 :])
        return ops.view(source, shape, lambda at: (*at[:axis], start + at[axis], *at[axis + 1 :]))

    return list(map(piece, starts, lengths))


def _pad(node: OnnxNode) -> Value:
    source, rank = node[0], len(node[0].shape)
    if node.opset >= 11:
        pads, fill = node.extents(1), node.optional(2)
    else:
        pads, fill = node.attribute("pads"), ops.constant(node.attribute("value", 0), source.dtype)
    given = integers(node, 3, "axes")
    axes = ops.normalise_axes(range(rank) if given is None else given, rank)
    if len(pads) != 2 * len(axes):
        raise InputError(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    widths = {axis: (pads[k], pads[len(axes) + k]) for k, axis in enumerate(axes)}
    return ops.pad(
        source,
        [widths.get(axis, (0, 0)) for axis in range(rank)],
        node.attribute("mode", "constant"),
        fill and ops.reshape(fill, ()),
    )


def _trilu(node: OnnxNode) -> Value:
    offset = node.optional(1) or ops.size_value(0)
    return ops.triangle(node[0], offset, upper=bool(node.attribute("upper", 1)))


def _eye_like(node: OnnxNode) -> Value:
    number = node.attribute("dtype", None)
    ones = equal(ops.diagonal_numbers(node[0].shape), node.attribute("k", 0))
    return ops.cast(ones, node[0].dtype if number is None else dtype_of(number))


def _block_size(node: OnnxNode) -> int:
    size: int = node.attribute("blocksize")
    if size < 1 or len(node[0].shape) != 4:
        raise InputError("it takes an array of rank 4 and a positive blocksize")
    return size


def _depth_to_space(node: OnnxNode) -> Value:
    size, (batch, channels, height, width) = _block_size(node), node[0].shape
    depth = channels // size**2
    if choice(node, "mode", "DCR", "CRD") == "DCR":
        shape, order = [batch, size, size, depth, height, width], [0, 3, 4, 1, 5, 2]
    else:
        shape, order = [batch, depth, size, size, height, width], [0, 1, 4, 2, 5, 3]
    blocks = ops.transpose(ops.reshape(node[0], shape), order)
    return ops.reshape(blocks, [batch, depth, height * size, width * size])


def _space_to_depth(node: OnnxNode) -> Value:
    size, (batch, depth, height, width) = _block_size(node), node[0].shape
    blocks = ops.reshape(node[0], [batch, depth, height // size, size, width // size, size])
    depth_last = choice(node, "mode", "DCR", "CRD") == "DCR"
    moved = ops.transpose(blocks, [0, 3, 5, 1, 2, 4] if depth_last else [0, 1, 3, 5, 2, 4])
    return ops.reshape(moved, [batch, depth * size**2, height // size, width // size])


CONVERTERS: Converters = {
    "Shape": _shape,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda node: ops.transpose(
        node[0], node.attribute("perm", range(len(node[0].shape))[::-1])
    ),
    "Concat": _concat,
    "Expand": lambda node: ops.broadcast_to(
        node[0], ops.broadcast_shapes(node[0].shape, _sizes(node, 1))
    ),
    "Slice": _slice,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Size": lambda node: ops.size_value(node[0].type.size),
    "Split": _split,
    "Pad": _pad,
    "Tile": lambda node: ops.tile(node[0], _sizes(node, 1)),
    "Trilu": _trilu,
    "EyeLike": _eye_like,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
