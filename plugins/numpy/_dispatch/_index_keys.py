"""Find the part of a traced array that an index means, by NumPy's rules."""

from typing import Any

import attrs
import numpy as np

from treadle import InputError, UnsupportedError, ops
from treadle.ir import (
    DType,
    Gather,
    Index,
    Shape,
    Value,
    expect_at_most,
    holds,
    is_equal,
    is_run_time,
    specialise,
)
from treadle.plugins.numpy._introspection._frames import is_caught
from treadle.plugins.numpy._nesting import map_leaves
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace, peeked, tracers_in
from treadle.plugins.numpy._tracer._memory import Memory
from treadle.plugins.numpy._tracer._sizes import SymbolicInt, as_index


class IndexInputError(InputError, IndexError):
    """NumPy raises `IndexError` for it, and the traced code may be waiting for that."""


@attrs.define
class Place:
    """An index: the view that its slices and integers give, and the arrays that apply to that."""

    memory: Memory
    arrays: dict[int, Value]  # by axis of the view
    position: int  # where the axes of the arrays go in the result
    is_element: bool
    copies: bool
    mask: Value | None = None
    """A boolean index of the view's axes from `position` on, if that is the only array."""

    def leading(self) -> Memory:
        """The view with the indexed axes first."""
        rest = [axis for axis in range(len(self.memory.shape)) if axis not in self.arrays]
        return _view(self.memory, ops.transpose(self.memory.value, [*self.arrays, *rest]))

    def points(self) -> Shape:
        try:
            return ops.broadcast_shapes(*(array.shape for array in self.arrays.values()))
        except InputError as error:
            raise IndexInputError(f"the index arrays do not fit together: {error}") from None


def _view(memory: Memory, value: Value) -> Memory:
    view = memory.view(value)
    assert view is not None
    return view


def _parts(trace: Trace, key: Any) -> list[Any]:
    """The parts of a key. An array becomes a value, and a known mask its true positions."""
    parts: list[Any] = []
    for part in key if isinstance(key, tuple) else [key]:
        if part is None or part is Ellipsis or type(part) in (int, slice, SymbolicInt):
            parts.append(part)
            continue
        if hasattr(type(part), "_as_position"):
            part = part._as_position()
        if isinstance(part, list | tuple | range) and not len(part):
            part = np.zeros(0, np.int64)
        kind = np.dtype(trace.dtype(part)).kind
        if kind not in "iub":
            raise IndexInputError(f"an index must be an integer, not {np.dtype(trace.dtype(part))}")
        if kind == "b" and not np.ndim(part) and not isinstance(part, TracedArray):
            raise UnsupportedError("True or False as an index cannot be compiled; use an if")
        is_integer = isinstance(part, int | np.integer) and not isinstance(part, TracedArray)
        parts.append(int(part) if is_integer else (part, trace.value(part)))
    return parts


def _width(part: Any) -> int:
    """How many axes a part uses up."""
    if isinstance(part, tuple) and part[1].dtype is DType.BOOL:
        return len(part[1].shape)
    return 0 if part is None or part is Ellipsis else 1


def locate(array: TracedArray, key: Any, *, keep_masks: bool) -> Place:
    """A mask that is the only array is kept if it depends on the data or `keep_masks` is set."""
    trace = array._trace
    parts, value, axis = _parts(trace, key), trace.value(array), 0
    spare = array.ndim - sum(map(_width, parts))
    if spare < 0 or sum(part is Ellipsis for part in parts) > 1:
        raise IndexInputError(f"too many indices for an array of rank {array.ndim}")
    picks = [k for k, p in enumerate(parts) if not (p is None or p is ... or type(p) is slice)]
    given = [part for part in parts if isinstance(part, tuple)]
    indexed = [part for part in given if part[1].shape or part[1].dtype is DType.BOOL]
    together = not picks or picks[-1] - picks[0] < len(picks)
    arrays, position, only_mask = dict[int, Value](), 0, None
    for k, part in enumerate(parts):
        if picks and k == picks[0] and together:
            position = axis
        if part is Ellipsis:
            axis += spare
        elif part is None:
            value, axis = ops.expand_dims(value, [axis]), axis + 1
        elif type(part) is slice:
            start, stop = (None if e is None else as_index(e) for e in (part.start, part.stop))
            step = 1 if part.step is None else as_index(part.step)
            step = step if is_run_time(step) else specialise(step)
            value, axis = _slice(value, axis, start, stop, step), axis + 1
        elif not isinstance(part, tuple):
            value = _take_one(value, axis, as_index(part))
        elif part[1].dtype is DType.BOOL:
            source, mask = part
            _check_mask(mask, value.shape[axis : axis + len(mask.shape)])
            known = mask.shape and (not isinstance(source, TracedArray) or source._is_known())
            if len(indexed) == 1 and together and (keep_masks or not known):
                only_mask = mask
            elif known:
                places = np.nonzero(np.asarray(source))
                arrays.update({axis + j: trace.value(p) for j, p in enumerate(places)})
            elif mask.shape:
                arrays.update(enumerate(ops.nonzero(mask), axis))
            else:
                raise UnsupportedError(
                    "a single bool cannot be compiled as an index beside another. Use an if."
                )
            axis += len(mask.shape)
        else:
            if trace._is_exact or is_caught():
                _check_now(trace, part[0], value, axis)
            if part[1].shape:
                arrays[axis], axis = part[1], axis + 1
            else:
                value = Gather(value, part[1], axis).output()
    is_element = not value.shape and not any(part is Ellipsis for part in parts)
    copies = any(not getattr(source, "_scalar", False) for source, _ in given)
    memory = _view(array._memory, value)
    return Place(memory, arrays, position, is_element, copies, only_mask)


def _slice(value: Value, axis: int, start: Index | None, stop: Index | None, step: Index) -> Value:
    """If a guard can keep a counter's slice within its axis, its length needs no clamping."""
    first, last = start or 0, value.shape[axis] if stop is None else stop
    margins = (first, last - first, value.shape[axis] - last)
    if step != 1 or not any(map(is_run_time, margins)) or not all(map(holds, margins)):
        return ops.slice_axis(value, axis, start, stop, step)
    shape = (*value.shape[:axis], last - first, *value.shape[axis + 1 :])
    return ops.view(value, shape, lambda at: (*at[:axis], first + at[axis], *at[axis + 1 :]))


def _take_one(value: Value, axis: int, position: Index) -> Value:
    try:
        return ops.take_one(value, axis, position)
    except InputError as error:
        raise IndexInputError(*error.args) from None


def _check_now(trace: Trace, indices: Any, value: Value, axis: int) -> None:
    """Give an `except` its error at once, unless the trace can run again when a check fails."""
    if not trace._guard.retrace_reason and tracers_in(indices):
        return
    known = np.asarray(map_leaves(lambda leaf: peeked(leaf, "it tries an index"), indices))
    if known.size:
        for end in (known.min(), known.max()):
            try:
                _take_one(value, axis, int(end))
            except InputError as error:  # a `ValueError` too, so the wrong handler might take it
                size = specialise(value.shape[axis])
                message = f"index {end} is out of bounds for axis {axis} with size {size}"
                raise IndexError(message) from error


def _check_mask(mask: Value, shape: Shape) -> None:
    problem = "a boolean index does not have the shape of the axes that it selects from"
    pairs = (*zip(mask.shape, shape, strict=True), *zip(shape, mask.shape, strict=True))
    if any(map(is_run_time, (*mask.shape, *shape))):
        fits = all(expect_at_most(a, b, problem, error=IndexError) for a, b in pairs)
    else:
        fits = all(map(is_equal, mask.shape, shape))
    if not fits:
        raise IndexInputError(
            f"a boolean index of shape {ops.describe_shape(mask.shape)} does not fit"
            f" {ops.describe_shape(shape)}"
        )
