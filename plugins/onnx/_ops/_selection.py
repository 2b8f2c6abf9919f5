"""ONNX's ops whose results have a length that the data decides."""

from treadle import InputError, ops
from treadle.ir import Gather, Value, is_surely_equal
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._ops._formulas import Converters
from treadle.plugins.onnx._ops._suppression import non_max_suppression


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


CONVERTERS: Converters = {
    "NonZero": _non_zero,
    "Compress": _compress,
    "Unique": _unique,
    "NonMaxSuppression": non_max_suppression,
}
