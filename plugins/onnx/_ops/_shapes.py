"""ONNX's ops that select, join and rearrange elements, and those that make shapes."""

import functools
import itertools

import numpy as np

from treadle import InputError, ModelError, ops
from treadle.ir import (
    DType,
    Index,
    Op,
    Value,
    ceil_div,
    expect_at_most,
    expect_equal,
    is_equal,
    is_run_time,
    is_surely_equal,
    maximum,
    minimum,
    product,
    require,
)
from treadle.ops import equal, multiply, where
from treadle.plugins.onnx._node import OnnxNode, as_value, integers, operands
from treadle.plugins.onnx._ops._formulas import Converters, choice, dtype_of

_ZERO_COPIES = (
    "an extent of a Reshape that the data decides is 0, which would copy the input's extent. Set"
    " allowzero if it means 0."
)
_RANK_CHANGES = (
    "an extent that the data decides is 1, so a Squeeze without axes would change the rank. Give"
    " it axes."
)


def _shape(node: OnnxNode) -> Value:
    extents = node[0].shape[node.attribute("start", 0) : node.attribute("end", None)]
    if all(isinstance(extent, int) for extent in extents):
        return ops.constant(extents, DType.INT64)
    return ops.stack([ops.size_value(extent) for extent in extents], 0)


def _reshape(node: OnnxNode) -> Value:
    source, given = node[0], node.integers(1)
    # An extent of 0 stands for that of the source, on the axes that the source has.
    copied = () if node.attribute("allowzero", 0) else source.shape
    for axis, (extent, own) in enumerate(zip(given, copied, strict=False)):
        if isinstance(extent, Value):
            given[axis] = where(equal(extent, 0), ops.size_value(own), extent)
        elif extent == own:
            continue
        elif not is_run_time(extent):
            given[axis] = own if is_equal(extent, 0) else extent
        elif product(e for e in given if not isinstance(e, Value)) != source.type.size:
            # Otherwise a copy could fit only if it is 0 too. A formula for the choice would hide
            # from all later ops which extents are equal.
            require((extent - minimum(own, 1),), _ZERO_COPIES)
    if not any(isinstance(extent, Value) for extent in given):
        return ops.reshape(source, [extent for extent in given if not isinstance(extent, Value)])
    factors = (where(equal(extent, -1), 1, extent) for extent in map(as_value, given))
    total = ops.size_value(source.type.size)
    rest = ops.elementwise(Op.FLOOR_DIV, total, functools.reduce(multiply, factors))
    shape = [node.size(where(equal(e, -1), rest, e)) if isinstance(e, Value) else e for e in given]
    return ops.reshape(source, shape)


def _flatten(node: OnnxNode) -> Value:
    shape, axis = node[0].shape, node.attribute("axis", 1)
    if abs(axis) > len(shape):
        raise InputError(f"axis {axis} is out of range for an array of rank {len(shape)}")
    return ops.reshape(node[0], [product(shape[:axis]), product(shape[axis:])])


def _squeeze(node: OnnxNode) -> Value:
    axes = integers(node, 1, "axes")
    # An empty attribute counts as none, while the input that replaced it may name no axis.
    if axes is None or not (axes or node.opset >= 13):
        axes = [axis for axis, extent in enumerate(node[0].shape) if is_surely_equal(extent, 1)]
        for axis, extent in enumerate(node[0].shape):
            if axis not in axes and is_run_time(extent):
                require((maximum(extent - 2, -extent),), _RANK_CHANGES)
    return ops.squeeze(node[0], axes)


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
        filled = [part for part in parts if not is_surely_equal(part.type.size, 0)]
        if len(filled) in (0, len(parts)):
            raise
    return ops.concatenate(filled, axis)


def _constant_of_shape(node: OnnxNode) -> Value:
    fill = node.attribute("value", np.zeros(1, np.float32)).reshape(())
    return ops.broadcast_to(ops.constant(fill), node.sizes(0))


def _split(node: OnnxNode) -> list[Value]:
    source, count = node[0], node.output_count
    axis = ops.normalise_axis(node.attribute("axis", 0), len(source.shape))
    extent = source.shape[axis]
    lengths = node.sizes(1) if node.optional(1) else node.attribute("split", None)
    if node.attribute("num_outputs", count) != count:
        raise ModelError(f"num_outputs is not {count}, the number of its outputs")
    if not lengths:
        part = ceil_div(extent, count)
        if is_surely_equal(extent % count, 0):  # so that all parts have one formula
            part = extent // count
        lengths = [part] * (count - 1) + [extent - part * (count - 1)]
    starts: list[Index] = [0, *itertools.accumulate(lengths)]
    problem = "the lengths of a Split do not add up to its axis"
    if not (
        len(lengths) == count
        and expect_equal(starts[-1], extent, problem)
        and all(expect_at_most(0, length, problem) for length in lengths)
    ):
        listed, whole = ", ".join(map(ops.describe_extent, lengths)), ops.describe_extent(extent)
        raise InputError(f"[{listed}] is no split of {whole} into {count} parts")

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
        node[0], ops.broadcast_shapes(node[0].shape, tuple(node.sizes(1)))
    ),
    "ConstantOfShape": _constant_of_shape,
    "Size": lambda node: ops.size_value(node[0].type.size),
    "Split": _split,
    "Pad": _pad,
    "Tile": lambda node: ops.tile(node[0], node.sizes(1)),
    "Trilu": _trilu,
    "EyeLike": _eye_like,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
