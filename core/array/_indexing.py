"""Read and write parts of a traced array, with NumPy's rules for indices."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from treadle import ops
from treadle._errors import InputError, UnsupportedError
from treadle.array import _advice
from treadle.array._frames import is_awaited
from treadle.array._memory import Memory
from treadle.array._nesting import leaves_of
from treadle.array._numbers import SymbolicInt, as_index
from treadle.array._selection import Picked, Selection, spread
from treadle.array._trace import StandIn, Trace
from treadle.array._traced import TracedArray, lift
from treadle.ir import DType, Gather, Index, Op, Shape, Value, is_equal
from treadle.ops._views import describe

_AT: dict[object, Op] = {
    np.add: Op.ADD,
    np.subtract: Op.SUB,
    np.multiply: Op.MUL,
    np.minimum: Op.MIN,
    np.maximum: Op.MAX,
    np.logical_or: Op.OR,
    np.logical_and: Op.AND,
    np.bitwise_or: Op.OR,
    np.bitwise_and: Op.AND,
    np.bitwise_xor: Op.XOR,
}


class IndexInputError(InputError, IndexError):
    """NumPy raises `IndexError` for it, and the traced code may be waiting for that."""


@attrs.define
class _Place:
    """An index: the view that its slices and integers give, and the arrays that apply to that."""

    memory: Memory
    arrays: dict[int, Value]  # by axis of the view
    position: int  # where the axes of the arrays go in the result
    is_element: bool
    copies: bool
    picked: Picked | None = None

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
    return part is not None and part is not Ellipsis


def _locate(array: TracedArray, key: Any, *, keep_masks: bool) -> _Place:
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
    arrays, position, picked = dict[int, Value](), 0, None
    for k, part in enumerate(parts):
        if picks and k == picks[0] and together:
            position = axis
        if part is Ellipsis:
            axis += spare
        elif part is None:
            value, axis = ops.expand_dims(value, [axis]), axis + 1
        elif type(part) is slice:
            start, stop = (None if e is None else as_index(e) for e in (part.start, part.stop))
            step = 1 if part.step is None else operator.index(part.step)
            value, axis = ops.slice_axis(value, axis, start, stop, step), axis + 1
        elif not isinstance(part, tuple):
            value = _take_one(value, axis, as_index(part))
        elif part[1].dtype is DType.BOOL:
            source, mask = part
            _check_mask(mask, value.shape[axis : axis + len(mask.shape)])
            known = mask.shape and (not isinstance(source, TracedArray) or source._is_known())
            if len(indexed) == 1 and together and (keep_masks or not known):
                picked = Picked(mask, axis, 0)
            elif known:
                places = np.nonzero(np.asarray(source))
                arrays.update({axis + j: trace.value(p) for j, p in enumerate(places)})
            else:
                raise UnsupportedError(
                    "a boolean index cannot be compiled beside another index array, or apart from"
                    " an integer. Index in two steps, or use np.where."
                )
            axis += len(mask.shape)
        else:
            if is_awaited(IndexError):
                _check_now(part[0], value, axis)
            if part[1].shape:
                arrays[axis], axis = part[1], axis + 1
            else:
                value = Gather(value, part[1], axis).output()
    if picked:
        after = len(value.shape) - picked.before - len(picked.mask.shape)
        picked = attrs.evolve(picked, after=after)
    is_element = not value.shape and not any(part is Ellipsis for part in parts)
    copies = any(not getattr(source, "_scalar", False) for source, _ in given)
    return _Place(_view(array._memory, value), arrays, position, is_element, copies, picked)


def _take_one(value: Value, axis: int, position: Index) -> Value:
    try:
        return ops.take_one(value, axis, position)
    except InputError as error:
        raise IndexInputError(*error.args) from None


def _check_now(indices: Any, value: Value, axis: int) -> None:
    """The program would check the indices too late for an `except`."""
    if not all(leaf._is_known() for leaf in leaves_of(indices) if isinstance(leaf, StandIn)):
        raise UnsupportedError(_advice.CAUGHT_INDEX)
    if (known := np.asarray(indices)).size:
        for end in (known.min(), known.max()):
            _take_one(value, axis, int(end))


def _check_mask(mask: Value, shape: Shape) -> None:
    if not all(map(is_equal, mask.shape, shape)):
        raise IndexInputError(
            f"a boolean index of shape {describe(mask.shape)} does not fit {describe(shape)}"
        )


def _move(value: Value, start: int, count: int, target: int) -> Value:
    """Move `count` axes, so that they begin at `target` and no longer at `start`."""
    rest = [axis for axis in range(len(value.shape)) if not start <= axis < start + count]
    return ops.transpose(value, [*rest[:target], *range(start, start + count), *rest[target:]])


def get_item(array: TracedArray, key: Any) -> Any:
    trace, place = array._trace, _locate(array, key, keep_masks=False)
    value, is_constant = place.memory.value, array._memory.root.constant is not None
    if place.picked:
        return Selection(TracedArray(trace, value), place.picked)
    if len(place.arrays) == 1:
        ((axis, indices),) = place.arrays.items()
        taken = Gather(value, indices, axis).output()
        value = _move(taken, axis, len(indices.shape), place.position)
    elif place.arrays:
        count = len(place.points())
        taken = ops.take_points(place.leading().value, list(place.arrays.values()))
        value = _move(taken, 0, count, place.position)
    elif not (place.is_element or place.copies or array._scalar):
        if any(isinstance(s, Gather) for s in place.memory.steps):
            array._memory.root.constant = None  # or its views would pass for constants
        return TracedArray(trace, place.memory)
    if is_constant and place.is_element and not _is_traced(key):
        return trace._evaluate(value)[()]
    return TracedArray(trace, value, place.is_element)


def _is_traced(key: Any) -> bool:
    parts = key if isinstance(key, tuple) else [key]
    return any(isinstance(part, StandIn) for part in parts)


def _writable(array: Any) -> TracedArray:
    if not isinstance(array, TracedArray):
        raise UnsupportedError(
            "a traced value cannot be written into an array that another library made. Write"
            " 'y = y + x' in place of 'y += x', or copy the array with np.array first."
        )
    if array._scalar:
        raise InputError(f"a {array.dtype} scalar cannot be written to")
    return array


def _fitted(array: TracedArray, update: Any, shape: Shape) -> Value:
    value = array._trace.value(update, array.dtype)
    if (extra := len(value.shape) - len(shape)) > 0 and all(
        is_equal(extent, 1) for extent in value.shape[:extra]
    ):
        value = ops.squeeze(value, range(extra))
    return ops.broadcast_to(value, shape)


def set_item(array: TracedArray, key: Any, update: Any) -> None:
    is_uniform = isinstance(update, Selection) or np.ndim(_assembled(array, update)) == 0
    place = _locate(_writable(array), key, keep_masks=is_uniform)
    memory, root = place.memory, array._memory.root
    was_constant = root.constant is not None
    if place.picked:
        mask = place.picked.mask
        rank = len(mask.shape)
        mask = ops.expand_dims(mask, range(rank, rank + place.picked.after))
        new = _fitted(array, spread(update, place.picked), memory.shape)
        memory.write(ops.elementwise(Op.SELECT, mask, new, memory.value))
    elif place.arrays:
        _scatter(array, place, update, None)
    elif not (isinstance(update, TracedArray) and memory.is_same_view(update._memory)):
        memory.write(_fitted(array, update, memory.shape))  # `x[1:] += y` has written already
    if was_constant and root.constant is None and array._trace._is_constant(root.value):
        folded = lift(array._trace, array._trace._evaluate(root.value))._memory
        root._value, root.constant = folded.value, folded.constant


def _assembled(array: TracedArray, update: Any) -> Any:
    if isinstance(update, list | tuple):
        return TracedArray(array._trace, array._trace.value(update, array.dtype))
    return update


def _scatter(array: TracedArray, place: _Place, update: Any, op: Op | None) -> None:
    target, points = place.leading(), place.points()
    rest, at = target.shape[len(place.arrays) :], place.position
    new = _move(_fitted(array, update, (*rest[:at], *points, *rest[at:])), at, len(points), 0)
    target.write(ops.put_points(target.value, list(place.arrays.values()), new, op))


def apply_at(ufunc: np.ufunc, array: Any, key: Any, *operands: Any) -> None:
    """`ufunc.at`, for which an element that is picked twice changes twice."""
    place = _locate(_writable(array), key, keep_masks=False)
    if not place.arrays:
        array[key] = ufunc(array[key], *operands)
        return
    op, dtype = _AT.get(ufunc), DType.of(array.dtype)
    if dtype is DType.BOOL:
        op = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND, None: None}.get(op, op)
    elif ufunc in (np.logical_or, np.logical_and):
        op = None
    if op is None or dtype.kind not in op.kinds:
        raise UnsupportedError(
            f"np.{ufunc.__name__}.at on {dtype} cannot be compiled. If no index repeats, write"
            f" x[i] = np.{ufunc.__name__}(x[i], ...)."
        )
    _check_cast(array, operands[0], "same_kind")
    given = array._trace.dtype(operands[0])
    wide = array.dtype if isinstance(given, type) else np.result_type(array.dtype, given)
    if op in (Op.MIN, Op.MAX) and wide != array.dtype and wide.kind in "iu":
        # A narrower copy of the operand would wrap around before it is compared.
        apply_at(ufunc, widened := array.astype(wide), key, *operands)
        array[...] = widened
    else:
        _scatter(array, place, operands[0], op)


def _check_cast(array: TracedArray, source: Any, casting: Any) -> None:
    dtype = array._trace.dtype(source)
    if isinstance(dtype, type):
        dtype = np.result_type(array.dtype, dtype())
    if not np.can_cast(dtype, array.dtype, casting):
        raise InputError(
            f"cannot write a result of dtype {dtype} to {array.dtype}; convert it with astype"
        )


def copy_to(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    _check_cast(_writable(dst), src, casting)
    dst[...] = src if where is True else np.where(where, _as_array(dst, src), dst)


def _as_array(like: TracedArray, source: Any) -> TracedArray:
    return TracedArray(like._trace, like._trace.value(source, like.dtype))


def _put_mask(a: Any, mask: Any, values: Any) -> None:
    if np.ndim(values) and np.shape(values) != np.shape(a):
        raise UnsupportedError("np.putmask compiles with a scalar or an array of the same shape")
    copy_to(a, values, "unsafe", mask)


def _fill_diagonal(a: Any, val: Any) -> None:
    positions = TracedArray(_writable(a)._trace, ops.arange(as_index(min(a.shape))))
    if a.ndim == 2 and not np.ndim(val):
        rows, columns = (TracedArray(a._trace, ops.arange(as_index(n))) for n in a.shape)
        a[rows[:, None] == columns] = val
    else:
        a[(positions,) * a.ndim] = val


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    if axis is None:
        _writable(arr).flat[indices] = values
        return
    trace, along = _writable(arr)._trace, ops.normalise_axis(axis, arr.ndim)
    if np.ndim(indices) != arr.ndim:
        raise InputError("the indices of np.put_along_axis must have the rank of the array")
    grid = [
        TracedArray(trace, ops.expand_dims(ops.arange(as_index(n)), range(1, arr.ndim - k)))
        for k, n in enumerate(arr.shape)
    ]
    arr[(*grid[:along], indices, *grid[along + 1 :])] = values


WRITERS: dict[str, Callable[..., None]] = {
    "copyto": copy_to,
    "putmask": _put_mask,
    "fill_diagonal": _fill_diagonal,
    "put_along_axis": _put_along_axis,
}
