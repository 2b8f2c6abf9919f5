"""Rotary position embeddings: pairs of a head's elements turn by angles that a position gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import DType, Op, Value, is_equal, is_less, specialise
from treadle.ops import add, multiply

if TYPE_CHECKING:
    from treadle.plugins.onnx.converters import OnnxNode

_BASE = 10000.0  # of the wavelengths, where an op has no tables


@attrs.frozen
class Rotation:
    """`cos` and `sin` are `[batch or 1, length, pairs]`.

    A pair is two neighbours if `interleaved`, and else one element from each half.
    """

    cos: Value
    sin: Value
    interleaved: bool = False

    @classmethod
    def from_tables(cls, cos: Value, sin: Value, positions: Value, interleaved: bool) -> Rotation:
        rows = ops.checked_positions(positions, cos.shape[0], "a position of a rotary embedding")
        return cls(ops.take_points(cos, [rows]), ops.take_points(sin, [rows]), interleaved)

    @classmethod
    def computed(cls, positions: Value, width: int) -> Rotation:
        frequencies = ops.constant(_BASE ** (-np.arange(0, width, 2) / width), DType.FLOAT32)
        angles = multiply(ops.expand_dims(ops.cast(positions, DType.FLOAT32), [2]), frequencies)
        return cls(ops.elementwise(Op.COS, angles), ops.elementwise(Op.SIN, angles))

    def __call__(self, heads: Value) -> Value:
        """Rotate `[batch, heads, length, width]`. Elements past the pairs stay as they are."""
        pairs, width = self.cos.shape[-1], heads.shape[-1]
        if is_less(width, 2 * pairs):
            raise InputError("the rotary tables are wider than half of a head")
        side = 4 if self.interleaved else 3  # the axis that tells a pair's two elements apart
        front = ops.widen(ops.slice_axis(heads, 3, None, 2 * pairs))
        paired = ops.reshape(front, [*heads.shape[:3], *((pairs, 2) if side == 4 else (2, pairs))])
        cos, sin = (
            ops.broadcast_to(ops.expand_dims(ops.cast(table, front.dtype), [1, side]), paired.shape)
            for table in (self.cos, self.sin)
        )
        signs = ops.along_axis(ops.constant([-1, 1], front.dtype), side, 5)
        turned = add(
            multiply(paired, cos), multiply(multiply(ops.flip(paired, [side]), signs), sin)
        )
        result = ops.cast(ops.reshape(turned, front.shape), heads.dtype)
        if is_equal(width, 2 * pairs):
            return result
        return ops.concatenate([result, ops.slice_axis(heads, 3, 2 * pairs, None)], 3)


def _rotary_embedding(node: OnnxNode) -> Value:
    source, positions, cos, sin = (node[k] for k in range(4))
    if node.attribute("is_packed_batching", 0):
        raise UnsupportedError("is_packed_batching is not supported")
    if node.attribute("scale", 1) != 1:
        raise UnsupportedError("a scale other than 1 is not supported")
    count, rotated = node.attribute("num_heads", 0), node.attribute("rotary_embedding_dim", 0)
    if rotated and not count:
        raise ModelError("rotary_embedding_dim needs num_heads")
    heads = source
    if len(source.shape) == 3:
        heads = ops.split_heads(source, count or specialise(source.shape[2] // (2 * cos.shape[1])))
    pairs = (rotated or heads.shape[3]) // 2
    cos, sin = (ops.slice_axis(table, 1, None, pairs) for table in (cos, sin))
    if not is_equal(cos.shape[1], pairs):
        raise InputError("the rotary tables must have a column for each pair of elements")
    if len(positions.shape) < 2:  # the first position, which the others follow
        positions = add(ops.reshape(positions, [1, 1]), ops.arange(heads.shape[2]))
    interleaved = bool(node.attribute("interleaved", 0))
    result = Rotation.from_tables(cos, sin, positions, interleaved)(heads)
    return result if heads is source else ops.merge_heads(result)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {"RotaryEmbedding": _rotary_embedding}
