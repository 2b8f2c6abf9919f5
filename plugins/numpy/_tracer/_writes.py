"""The new contents of an array after a write through a chain of its views, in one of two forms.

A *select* between the new and the old elements fuses like any elementwise op, but visits the whole
array. An *update* costs what it writes, but needs the array in memory and a kernel of its own.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from treadle import InputError, ops
from treadle.ir import (
    Gather,
    Graph,
    Index,
    Mask,
    Op,
    Scatter,
    Shape,
    Update,
    Value,
    Var,
    View,
    axes_of,
    example_shape,
    holds,
    is_equal,
    is_run_time,
    nonnegative,
    product,
    reindex,
    sizes_in,
    stride,
    substitute,
    variables,
)

Step: TypeAlias = View | Gather  # a gather picks one position that the data gives
READ_ONLY = "this array is read-only; write to a copy of it"

_SMALL_ARRAY = 4096  # elements. A select over so few takes a microsecond, and compiles sooner.
_SMALL_PART = 4  # a part of at most a quarter is updated sooner, even if it has to be staged


def is_small_part(part: Shape, whole: Shape) -> bool:
    """Whether an update of the part would be much cheaper than a pass over the whole."""
    size = product(whole)
    if isinstance(size, int) and size <= _SMALL_ARRAY:
        return False
    if is_run_time(size) or is_run_time(product(part)):
        return True
    if sizes_in(size) > sizes_in(product(part)):  # the whole can grow while the part does not
        return True
    return math.prod(example_shape(part)) * _SMALL_PART <= math.prod(example_shape(whole))


def suits_an_update(base: Value, steps: Sequence[Step], new: Value) -> bool:
    """Whether the steps pick evenly spaced elements of a large array, and this is no stencil.

    A stencil reads what it overwrites, so it needs a pass into another array in any case.
    """
    size = base.type.size
    if not steps or new.type.size == size or nonnegative(_SMALL_ARRAY - size):
        return False
    is_most = not nonnegative(2 * size - 3 * new.type.size)
    if is_most and any(base in node.inputs for node in Graph((base,), (new,)).nodes):
        return False
    return _strided_indices(steps, new.shape) is not None


def is_updated(value: Value) -> bool:
    """Whether the value is the result of an update, and so will be in memory."""
    while isinstance(value.node, View) and value.node.is_reshape:
        value = value.node.source
    return isinstance(value.node, Update | Scatter)


def replay(steps: Sequence[Step], value: Value) -> Value:
    """What the steps make of another array."""
    for step in steps:
        value = step.with_inputs([value, *step.inputs[1:]]).output()
    return value


def offsets(steps: Sequence[Step], shape: Shape) -> Value:
    """For each element that the steps pick from an array of this shape, its row-major offset."""
    return replay(steps, ops.reshape(ops.arange(product(shape)), shape))


def by_select(base: Value, steps: Sequence[Step], new: Value) -> Value:
    mask = None
    for step in reversed(steps):
        new, mask = _update_of_source(step, new, mask)
    return new if mask is None else ops.elementwise(Op.SELECT, mask, new, base)


def by_update(base: Value, steps: Sequence[Step], new: Value) -> Value:
    shaped, rest = base, list(steps)
    while rest and isinstance(rest[0], View) and rest[0].is_reshape:
        shaped = replay([rest.pop(0)], shaped)
    if len(rest) == 1 and isinstance(gather := rest[0], Gather):
        index = ops.broadcast_to(gather.indices, (*shaped.shape[: gather.axis], 1))
        result = Scatter(shaped, index, ops.expand_dims(new, [gather.axis]), gather.axis).output()
    elif (indices := _strided_indices(rest, new.shape)) is not None:
        result = Update(shaped, new, axes_of(new.shape), indices).output()
    else:
        return at_offsets(base, steps, offsets(steps, base.shape), new)
    return ops.reshape(result, base.shape)


def at_offsets(
    base: Value, steps: Sequence[Step], places: Value, new: Value, op: Op | None = None
) -> Value:
    """A scatter to single elements, which are some of the `offsets` of the steps."""
    _require_writable(steps)
    flat = ops.reshape(base, [base.type.size])
    return ops.reshape(ops.put_points(flat, [places], new, op), base.shape)


def _strided_indices(steps: Sequence[Step], shape: Shape) -> tuple[Index, ...] | None:
    """Where the steps find each element, if slices and transposes alone could say it."""
    indices = tuple(substitute(axis, {}) for axis in axes_of(shape))
    for step in reversed(steps):
        if isinstance(step, Gather):
            return None
        indices, _ = step.locate(indices)
    _require_writable(steps)
    for index in indices:
        moving = variables(index)
        if len(moving) > 1 or not all(isinstance(stride(index, axis), int) for axis in moving):
            return None
    return indices


def _require_writable(steps: Sequence[Step]) -> None:
    """Refuse steps that give one element twice, as a broadcast does."""
    for step in steps:
        if isinstance(step, View) and not (step.is_reshape or _is_guarded_reshape(step)):
            _invert(step, axes_of(step.source.shape))


def _update_of_source(step: Step, update: Value, mask: Value | None) -> tuple[Value, Value | None]:
    """An update of a step's result as one of its source, and where that one applies."""
    shape = step.inputs[0].shape
    if isinstance(step, Gather):
        positions = ops.arange(shape[step.axis])
        here = ops.elementwise(Op.EQ, positions, Gather(positions, step.indices, 0).output())
        here = ops.expand_dims(here, range(1, len(shape) - step.axis))
        if mask is not None:
            here = ops.elementwise(Op.AND, here, ops.expand_dims(mask, [step.axis]))
        spread = ops.broadcast_to(ops.expand_dims(update, [step.axis]), shape)
        return spread, ops.broadcast_to(here, shape)
    if step.is_reshape or _is_guarded_reshape(step):
        return ops.reshape(update, shape), None if mask is None else ops.reshape(mask, shape)

    def locate(out: tuple[Var, ...]) -> list[Index]:
        return _invert(step, out)[0]

    def inside(out: tuple[Var, ...]) -> Mask:
        return _invert(step, out)[1]

    lifted = ops.view(update, shape, locate, inside)
    if mask is not None:
        return lifted, ops.view(mask, shape, locate, inside)
    where = ops.view(ops.constant(True), shape, lambda _: (), inside)
    return lifted, where if isinstance(where.node, View) and where.node.mask else None


def _is_guarded_reshape(step: View) -> bool:
    """A reshape whose sizes agree only under a guard, as from `(n, m)` to `(6, 2)`."""
    source, target = step.source.type, step.types[0]
    if all(len(variables(i)) == 1 and stride(i, *variables(i)) == 1 for i in step.indices):
        return False  # `_invert` can do it, and needs no guard
    wanted = reindex(step.axes, target.shape, source.shape)
    spelled_alike = step.indices == tuple(substitute(index, {}) for index in wanted)
    return spelled_alike and is_equal(source.size, target.size)


def _invert(step: View, places: Sequence[Var]) -> tuple[list[Index], Mask]:
    """Which element of the view lies at a place in its source, and whether any does."""
    found: dict[Var, Index] = {}
    conditions: list[Index] = []
    for place, index in zip(places, step.indices, strict=True):
        new = list(variables(index).difference(found))
        if not new:
            exact = substitute(index, found)
            conditions += [place - exact, exact - place]
            continue
        spacing = stride(index, axis := new[0])
        if (
            len(variables(index)) > 1
            or spacing is None
            or not (type(spacing) is int or holds(spacing - 1))
        ):
            raise InputError(READ_ONLY)
        sign = 1 if holds(spacing) else -1
        distance, spacing = (place - substitute(index, {axis: 0})) * sign, spacing * sign
        found[axis] = distance // spacing
        conditions += [distance, (axis.extent - 1) * spacing - distance, -(distance % spacing)]
    if not all(axis in found or is_equal(axis.extent, 1) for axis in step.axes):
        raise InputError(READ_ONLY)
    return [found.get(axis, 0) for axis in step.axes], tuple(conditions)
