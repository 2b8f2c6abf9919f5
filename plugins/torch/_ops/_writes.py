"""ATen's writes to a slice, a position or a diagonal, which tracing makes of `x[...] = y`.

A write to a stored tensor, such as a cache or a loop's state, is an update, and so costs what it
writes. A write to a computed one is a `where`, which fuses with that computation.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle import ops
from treadle.ir import (
    Control,
    Index,
    Input,
    Mask,
    Scatter,
    Update,
    Value,
    Var,
    View,
    at_least,
    at_most,
    below,
    require,
    specialise,
    substitute,
)
from treadle.ops import where
from treadle.plugins.torch._ops._formulas import Table
from treadle.plugins.torch._ops._slices import from_front, replaced, slice_bounds
from treadle.plugins.torch._steps import Call

Locate: TypeAlias = Callable[[Sequence[Index]], Sequence[Index]]

converts = Table()


def _is_stored(x: Value) -> bool:
    while isinstance(x.node, View):
        x = x.node.source
    return isinstance(x.node, Input | Update | Scatter | Control)


def _is_part(part: Value, x: Value, locate: Locate) -> bool:
    """Whether `part` is the view of `x` at these places."""
    node = part.node
    if not isinstance(node, View) or node.source is not x or node.mask:
        return False
    return node.indices == tuple(substitute(index, {}) for index in locate(node.axes))


def _updated(x: Value, new: Value, locate: Locate) -> Value:
    """`x[0][:, 3] = y` is traced as a write to `x[0]`, and one of all that to `x`. Join the two."""
    inner = new.node
    if isinstance(inner, Update) and _is_part(inner.base, x, locate):

        def through(at: Sequence[Index]) -> Sequence[Index]:
            axes = dict(zip(inner.axes, at, strict=True))
            return locate([substitute(index, axes) for index in inner.indices])

        return ops.update(x, inner.value, through)
    if isinstance(inner, Scatter) and inner.op is None and _is_part(inner.base, x, locate):
        offsets = ops.view(ops.reshape(ops.arange(x.type.size), x.shape), new.shape, locate)
        indices = ops.expand_dims(inner.indices, range(len(inner.indices.shape), len(new.shape)))
        indices = ops.broadcast_to(indices, inner.updates.shape)
        places = ops.take_along_axis(offsets, indices, inner.axis)
        flat = ops.put_points(ops.reshape(x, [x.type.size]), [places], inner.updates)
        return ops.reshape(flat, x.shape)
    return ops.update(x, new, locate)


def _holds(shape: Sequence[Index], mask: Callable[[tuple[Var, ...]], Mask]) -> Value:
    return ops.view(ops.constant(True), shape, lambda _: (), mask)


@converts("slice_scatter")
def _slice_scatter(
    call: Call, x: Value, new: Value, axis: int, start: Index | None, end: Index | None, step: Index
) -> Value:
    stride = specialise(step)
    first, count = slice_bounds(x.shape[axis], start, end, stride)
    new = ops.broadcast_to(ops.cast(new, x.dtype), replaced(x.shape, axis, count))
    if count == x.shape[axis]:
        return new
    if _is_stored(x):
        return _updated(x, new, lambda at: replaced(at, axis, first + at[axis] * stride))

    def inside(at: Sequence[Var]) -> Mask:
        offset = at[axis] - first
        return at_least(offset, 0) + below(offset // stride, count) + at_most(offset % stride, 0)

    spread = ops.view(
        new, x.shape, lambda at: replaced(at, axis, (at[axis] - first) // stride), inside
    )
    return where(_holds(x.shape, inside), spread, x)


@converts("select_scatter")
def _select_scatter(call: Call, x: Value, new: Value, axis: int, position: Index) -> Value:
    axis = ops.normalise_axis(axis, len(x.shape))
    place, stray = from_front(position, x.shape[axis]), f"an index is out of range for axis {axis}"
    require((place, x.shape[axis] - 1 - place), stray, error=IndexError)
    new = ops.broadcast_to(ops.cast(new, x.dtype), x.shape[:axis] + x.shape[axis + 1 :])
    if _is_stored(x):
        return _updated(x, new, lambda at: (*at[:axis], place, *at[axis:]))
    chosen = _holds(x.shape, lambda at: (at[axis] - place, place - at[axis]))
    return where(chosen, ops.expand_dims(new, [axis]), x)


@converts("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Value, new: Value, offset: int, one: int, two: int) -> Value:
    axes = ops.normalise_axes([one, two], len(x.shape))

    def on(at: Sequence[Var]) -> Mask:
        return at[two] - at[one] - offset, at[one] + offset - at[two]

    def locate(at: Sequence[Var]) -> list[Index]:
        return [*(i for k, i in enumerate(at) if k not in axes), at[one if offset >= 0 else two]]

    return where(_holds(x.shape, on), ops.view(ops.cast(new, x.dtype), x.shape, locate, on), x)
