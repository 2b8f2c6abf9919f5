"""Patches: the parts of an array that its updates write, as outputs of a graph and on the host."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle.ir import (
    Array,
    Fused,
    Gather,
    Graph,
    Index,
    Iota,
    Map,
    Op,
    Scatter,
    Shape,
    Size,
    Update,
    Value,
    View,
    axes_of,
    evaluate_index,
    flatten,
    nonnegative,
    product,
    reindex,
    stride,
    substitute,
)
from treadle.ir._graphs._overwriting import storage_of
from treadle.ir._graphs._primitives import index_grid

Write: TypeAlias = Update | Scatter
_Layout: TypeAlias = tuple[list[Index], list[list[Index | None]]]

_PATCH_OVERHEAD = 2048  # elements that are copied in the time that one more output takes
_MOST_PATCHES = 64  # for an array whose size is symbolic


@attrs.frozen(eq=False)
class Patch:
    """Contents for the elements that `write` changes, or for the whole array if that is None.

    `values` has the contents. For a scatter, the row-major offsets of their slices follow.
    """

    write: Write | None
    values: tuple[Value, ...]

    @functools.cached_property
    def _layout(self) -> _Layout:
        """Where an update starts, and how far each of its axes moves each index."""
        write = self.write
        assert isinstance(write, Update)
        origin = [substitute(index, dict.fromkeys(write.axes, 0)) for index in write.indices]
        return origin, [[stride(index, axis) for index in write.indices] for axis in write.axes]

    def apply(self, target: Array, arrays: Sequence[Array], sizes: Mapping[Size, int]) -> None:
        """Store the computed `values` in a host array of any layout."""
        if self.write is None:
            np.copyto(target, arrays[0])
        elif arrays[0].size:
            shape = tuple([evaluate_index(extent, sizes) for extent in self.write.base.shape])
            if isinstance(self.write, Scatter):
                _apply_scatter(target, shape[len(self.write.indices.shape) :], *arrays)
                return
            shaped = target.reshape(shape)
            _apply_update(self.write, self._layout, shaped, arrays[0], sizes)
            if not np.may_share_memory(shaped, target):  # these strides allow no such view
                target[...] = shaped.reshape(target.shape)


def writes_between(old: Value, new: Value) -> list[Write] | None:
    """The updates that make `new` from `old`, in order, or None if it is made in another way."""
    writes: list[Write] = []
    while (new := storage_of(new)) is not old:
        if not isinstance(new.node, Update | Scatter):
            return None
        writes.append(new.node)
        new = new.node.base
    return writes[::-1]


def new_contents(old: Value, new: Value) -> list[Patch]:
    """The patches that turn `old` into `new`, if they are applied in order."""
    if (writes := _partial_writes(old, new)) is None:
        return [Patch(None, (new,))]
    patches = []
    for write in writes:
        if isinstance(write, Update):
            patches.append(Patch(write, (write.value,)))
        elif write.op is None:
            patches.append(Patch(write, (write.updates, _offsets(write))))
        else:
            patches.append(_scattered_part(write, write.output()))
    return patches


def old_contents(old: Value, new: Value) -> list[Patch]:
    """The patches that turn `new` back into `old`, even if a bad index made it."""
    if (writes := _partial_writes(old, new)) is None:
        # As an output in its own right, `old` would be copied only at the end.
        return [Patch(None, Fused.cut(Graph((old,), (old,)), frozenset()).outputs)]
    return [
        Patch(write, View(write.base, write.axes, write.indices).outputs)
        if isinstance(write, Update)
        else _scattered_part(write, write.base)
        for write in reversed(writes)
    ]


def _partial_writes(old: Value, new: Value) -> list[Write] | None:
    """As `writes_between`, but also None if one patch for the whole array is cheaper."""
    if not (writes := writes_between(old, new)):
        return writes
    size = old.type.size
    written = sum((w.value if isinstance(w, Update) else w.updates).type.size for w in writes)
    if isinstance(size, int):
        written += (len(writes) - 1) * _PATCH_OVERHEAD
    elif len(writes) > _MOST_PATCHES:
        return None
    return None if nonnegative(written - size) else writes


def _offsets(write: Scatter) -> Value:
    """For each index, the offset of its slice in the base. A bad one fails the call and gives 0."""
    axis, axes = write.axis, axes_of(write.indices.shape)
    leading = write.base.shape[: len(axes)]
    (position,) = positions = axes_of((leading[axis],))
    spacing = product(leading[axis + 1 :])
    along = Gather(Iota(positions, position * spacing).output(), write.indices, 0).output()
    if len(axes) == 1:
        return along
    across = Iota(axes, flatten((*axes[:axis], 0, *axes[axis + 1 :]), leading)).output()
    return Map(Op.ADD, (along, across)).output()


def _scattered_part(write: Scatter, source: Value) -> Patch:
    """What an array of the base's shape holds where the scatter writes."""
    rank, offsets = len(write.indices.shape), _offsets(write)
    shape: Shape = (product(source.shape[:rank]), *source.shape[rank:])
    axes = axes_of(shape)
    slices = View(source, axes, reindex(axes, shape, source.shape)).output()
    return Patch(write, (Gather(slices, offsets, 0).output(), offsets))


def _apply_update(
    write: Update, layout: _Layout, target: Array, contents: Array, sizes: Mapping[Size, int]
) -> None:
    origin, moves = layout
    if any(None in move for move in moves):
        shape, grid = index_grid(write.axes, write.indices, sizes)
        places = (np.broadcast_to(evaluate_index(index, grid), shape) for index in write.indices)
        target[tuple(places)] = contents
        return
    first = [evaluate_index(index, sizes) for index in origin]
    strides = [
        sum(evaluate_index(m or 0, sizes) * s for m, s in zip(move, target.strides, strict=True))
        for move in moves
    ]
    key: Any = (*(slice(start, start + 1) for start in first), ...)
    corner = target[key]
    bits = f"u{target.itemsize}"  # `as_strided` knows only NumPy's own types
    part = np.lib.stride_tricks.as_strided(corner.view(bits), contents.shape, strides)
    part.view(target.dtype)[...] = contents


def _apply_scatter(
    target: Array, slice_shape: Sequence[int], contents: Array, offsets: Array
) -> None:
    """The last of equal offsets wins, since NumPy goes through contiguous arrays in order."""
    rank = target.ndim - len(slice_shape)
    if rank > 0 and target.shape[rank:] == tuple(slice_shape):
        target[np.unravel_index(offsets, target.shape[:rank])] = contents
    else:
        width = math.prod(slice_shape)
        places = offsets.reshape(-1, 1) * width + np.arange(width)
        target.flat[places] = contents.reshape(places.shape)
