"""Compute a slice of a node's result from slices of its operands."""

from collections.abc import Sequence

import attrs

from treadle import ops
from treadle.ir import (
    Check,
    Gather,
    Index,
    Iota,
    Map,
    Node,
    Reduce,
    Scan,
    Value,
    View,
    axes_of,
    simplify_mask,
    substitute,
    variables,
)

SLICEABLE = Map | Check | View | Iota | Reduce | Scan | Gather | ops.MatMul


def operand_axes(node: Node, axis: int) -> Sequence[int | None] | None:
    """For a slice along an axis of the result, the axis of each operand to slice alike.

    An operand that is needed whole has None. The answer is None if no slice can be computed alone.
    """
    rank = len(node.types[0].shape)
    match node:
        case Map() | Check() | Iota():
            return [axis] * len(node.inputs)
        case Scan() if axis != node.axis:
            return [axis] * len(node.inputs)
        case Reduce(_, operands, reduced):
            kept = [k for k in range(len(operands[0].shape)) if k not in reduced]
            return [kept[axis]] * len(operands)
        case ops.MatMul(_, right) if axis == rank - 1:
            return [None, len(right.shape) - 1]
        case ops.MatMul(_, right):
            return [axis, axis if axis < len(right.shape) - 2 else None]
        case Gather(_, indices, start) if start <= axis < start + len(indices.shape):
            return [None, axis - start]
        case Gather(_, indices, start):
            return [axis if axis < start else axis - len(indices.shape) + 1, None]
        case View(source, axes, indices):
            var = axes[axis]
            users = [k for k, index in enumerate(indices) if var in variables(index)]
            if len(users) == 1 and (indices[users[0]], source.shape[users[0]]) == (var, var.extent):
                return users
            return [None]
    return None


@attrs.frozen
class Slice:
    """The `length` positions from `start` on, along whichever axis is sliced."""

    start: Index
    length: Index

    def _shape(self, value: Value, axis: int) -> tuple[Index, ...]:
        return (*value.shape[:axis], self.length, *value.shape[axis + 1 :])

    def _moved(self, at: Sequence[Index], axis: int) -> list[Index]:
        return [index + self.start if k == axis else index + 0 for k, index in enumerate(at)]

    def read(self, value: Value, axis: int) -> Value:
        """The slice of a value that is computed whole."""
        return ops.view(value, self._shape(value, axis), lambda at: self._moved(at, axis))

    def write(self, array: Value, part: Value, axis: int) -> Value:
        """The array with `part` in the place of its slice."""
        return ops.update(array, part, lambda at: self._moved(at, axis))

    def compute(self, node: Node, axis: int, operands: Sequence[Value]) -> Sequence[Value]:
        """The slice of each result, from operands that are sliced as `operand_axes` says."""
        if not isinstance(node, View | Iota):
            return node.with_inputs(operands).outputs
        axes = axes_of(self._shape(node.output(), axis))
        moved = dict(zip(node.axes, self._moved(axes, axis), strict=True))
        if isinstance(node, Iota):
            return Iota(axes, substitute(node.index, moved)).outputs
        (sliced,) = operand_axes(node, axis) or ()
        indices = tuple(
            axes[axis] + 0 if k == sliced else substitute(index, moved)
            for k, index in enumerate(node.indices)
        )
        return View(operands[0], axes, indices, simplify_mask(node.mask, moved)).outputs
