"""Redo the work on selected elements on all elements, so that nothing has to be packed.

`x[m] = 2 * y[m]` is `where(m, 2 * y, x)`, and `(2 * y[m]).sum()` is `where(m, 2 * y, 0).sum()`.
These forms fuse into one kernel, and need no run-time size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from treadle.ir import (
    Check,
    Complex,
    Gather,
    Index,
    Map,
    Op,
    Parts,
    Size,
    Value,
    View,
    holds,
    sizes_in,
    variables,
)
from treadle.ir._indices._run_time import open_regions
from treadle.ops._arithmetic import bitwise_or, where
from treadle.ops._elementwise import elementwise
from treadle.ops._selecting._compress import Compress
from treadle.ops._views import broadcast_to, expand_dims, view

_DEEPEST = 150  # ops in a chain. A longer one is packed, which keeps within Python's stack.


class Unpacked(NamedTuple):
    """What `uncompressed` finds."""

    whole: Value
    """It has the axes of the mask in place of the compressed one."""
    mask: Value
    """Which of its elements count. It broadcasts to the shape of `whole`."""


def uncompressed(value: Value, axis: int) -> Unpacked | None:
    """The array of which `value` is a selection along an axis, or None if there is none to see.

    There is one if elementwise ops made the value from results of `compress` with equal masks.
    """
    count, behind = value.shape[axis], value
    if not isinstance(count, Size):
        return None
    while not isinstance(node := behind.node, Compress):
        operand = next((each for each in node.inputs if count in each.shape), None)
        if operand is None:
            return None
        behind = operand
    return unpack(value, axis, node.mask) if node.count == count else None


def unpack(value: Value, axis: int, mask: Value) -> Unpacked | None:
    """As `uncompressed`, for an axis whose extent is known to be the count of this mask."""
    unpacker = _Unpacker(mask, value.shape[axis])
    try:
        return Unpacked(unpacker.whole(value, axis, 0), unpacker.mask_for(value, axis))
    except _MustPackError:
        return None


class _MustPackError(Exception):
    """Some element depends on where a selected one lies among the others."""


@attrs.define
class _Unpacker:
    mask: Value
    count: Index
    done: dict[tuple[Value, int], Value] = attrs.Factory(dict)

    def mask_for(self, value: Value, axis: int) -> Value:
        rank = len(self.mask.shape)
        return expand_dims(self.mask, range(rank, rank + len(value.shape) - axis - 1))

    def whole(self, value: Value, axis: int, depth: int) -> Value:
        others = (*value.shape[:axis], *value.shape[axis + 1 :])
        is_repeated = any(sizes_in(self.count) & sizes_in(extent) for extent in others)
        if depth > _DEEPEST or value.shape[axis] != self.count or is_repeated:
            raise _MustPackError
        if (value, axis) not in self.done:
            self.done[value, axis] = self._redone(value, axis, depth + 1)
        return self.done[value, axis]

    def _redone(self, value: Value, axis: int, depth: int) -> Value:
        match node := value.node:
            case Compress() if node.axis == axis and node.mask.shape == self.mask.shape:
                region = open_regions()[0]
                # What was packed once before a loop is less work for each trip.
                if region is None or node._serial > region.start:
                    return node.source
            case Map() | Complex() | Parts():
                operands = [self.whole(v, axis, depth) for v in node.inputs]
                return node.with_inputs(operands).output(value.index)
            case Check():  # an element that is not selected must not fail the call
                source, condition = (self.whole(v, axis, depth) for v in node.inputs)
                passes = bitwise_or(condition, elementwise(Op.NOT, self.mask_for(value, axis)))
                return node.with_inputs([source, broadcast_to(passes, source.shape)]).output()
            case Gather(table, indices, start) if start <= axis < start + len(indices.shape):
                if holds(table.shape[start] - 1):  # so that 0 is a safe index
                    places = self.whole(indices, axis - start, depth)
                    safe = where(self.mask_for(indices, axis - start), places, 0)
                    return Gather(table, safe, start).output()
            case View() if not node.mask:
                return self._view(node, axis, depth)
        raise _MustPackError

    def _view(self, node: View, axis: int, depth: int) -> Value:
        """It may repeat its source along the axis, or pass that axis on as it is."""
        var, end, shape = node.axes[axis], axis + len(self.mask.shape), node.types[0].shape
        moved = [k for k, index in enumerate(node.indices) if var in variables(index)]
        if len(moved) > 1 or (moved and node.indices[moved[0]] != var):
            raise _MustPackError

        def locate(out: Sequence[Index]) -> list[Index]:
            indices = list(node.locate((*out[:axis], 0, *out[end:]))[0])
            for k in moved:
                indices[k : k + 1] = out[axis:end]
            return indices

        source = self.whole(node.source, moved[0], depth) if moved else node.source
        return view(source, (*shape[:axis], *self.mask.shape, *shape[axis + 1 :]), locate)
