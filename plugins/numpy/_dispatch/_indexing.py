"""Read and write parts of a traced array, with NumPy's rules for indices."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import InputError, UnsupportedError, ops
from treadle.ir import DType, Gather, Op, Shape, Value, is_equal, is_surely_equal, minimum
from treadle.plugins.numpy._dispatch._index_keys import Place, locate
from treadle.plugins.numpy._functions._elementwise._pointwise import bounded
from treadle.plugins.numpy._functions._operands import (
    array_of,
    at_most_rank,
    cast_to,
    fitted,
    flat,
    need_equal,
    repeated,
    without_imaginary,
)
from treadle.plugins.numpy._tracer._array import TracedArray, lift
from treadle.plugins.numpy._tracer._base import tracers_in
from treadle.plugins.numpy._tracer._sizes import as_index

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


def _move(value: Value, start: int, count: int, target: int) -> Value:
    """Move `count` axes, so that they begin at `target` and no longer at `start`."""
    rest = [axis for axis in range(len(value.shape)) if not start <= axis < start + count]
    return ops.transpose(value, [*rest[:target], *range(start, start + count), *rest[target:]])


def get_item(array: TracedArray, key: Any) -> Any:
    trace, place = array._trace, locate(array, key, keep_masks=False)
    value, is_constant = place.memory.value, array._memory.root.constant is not None
    if place.mask:
        value = ops.compress(value, place.mask, place.position)
    elif len(place.arrays) == 1:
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
    if is_constant and place.is_element and not tracers_in(key):
        return trace._evaluate(value)[()]
    return TracedArray(trace, value, place.is_element)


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
    return fitted(array._trace.value(without_imaginary(update, array.dtype), array.dtype), shape)


def set_item(array: TracedArray, key: Any, update: Any) -> None:
    is_list = isinstance(update, list | tuple)
    assembled = array_of(array._trace, update, array.dtype) if is_list else update
    place = locate(_writable(array), key, keep_masks=np.ndim(assembled) == 0)
    memory, root = place.memory, array._memory.root
    was_constant, must_fuse = root.constant is not None, array._trace._is_scheduled
    if mask := place.mask:
        rank = len(memory.shape) - len(mask.shape) + 1
        new = at_most_rank(array._trace.value(update, array.dtype), rank)
        contents = ops.put_compressed(memory.value, mask, new, place.position)
        memory.write(contents, must_fuse=must_fuse)
    elif place.arrays:
        _scatter(array, place, update, None)
    elif not (isinstance(update, TracedArray) and memory.is_same_view(update._memory)):
        # `x[1:] += y` has written already
        memory.write(_fitted(array, update, memory.shape), must_fuse=must_fuse)
    if was_constant and root.constant is None and array._trace._is_constant(root.value):
        folded = lift(array._trace, array._trace._evaluate(root.value))._memory
        root._value, root.constant = folded.value, folded.constant


def _scatter(array: TracedArray, place: Place, update: Any, op: Op | None) -> None:
    target, points = place.leading(), place.points()
    rest, at = target.shape[len(place.arrays) :], place.position
    shape, indices = (*rest[:at], *points, *rest[at:]), list(place.arrays.values())
    new = _move(_fitted(array, update, shape), at, len(points), 0)
    target.put_points(indices, new, op, must_fuse=array._trace._is_scheduled)


def apply_at(ufunc: np.ufunc, array: Any, key: Any, *operands: Any) -> None:
    """`ufunc.at`, for which an element that is picked twice changes twice."""
    place = locate(_writable(array), key, keep_masks=False)
    if not place.arrays:
        array[key] = ufunc(array[key], *operands)
        return
    op, dtype = _AT.get(ufunc), DType.of(array.dtype)
    if dtype is DType.BOOL:
        op = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND, None: None}.get(op, op)
    elif ufunc in (np.logical_or, np.logical_and):
        op = None
    if op is None or (dtype.real if op in (Op.ADD, Op.SUB) else dtype).kind not in op.kinds:
        raise UnsupportedError(
            f"np.{ufunc.__name__}.at on {dtype} cannot be compiled. If no index repeats, write"
            f" x[i] = np.{ufunc.__name__}(x[i], ...)."
        )
    trace, operand = array._trace, operands[0]
    given = trace.dtype(operand)
    wide = np.result_type(array.dtype, given() if isinstance(given, type) else given)
    wraps = dtype.kind in "iu" and wide.kind in "iu"
    if not (wraps or np.can_cast(wide, array.dtype, "same_kind")):
        raise UnsupportedError(
            f"np.{ufunc.__name__}.at would convert from {wide} to {dtype} after each step, which"
            " cannot be compiled. Convert one of the arrays with astype first."
        )
    if op in (Op.MIN, Op.MAX) and wide != array.dtype and wide.kind in "iu":
        # A narrower copy of the operand would wrap around before it is compared.
        apply_at(ufunc, widened := array.astype(wide), key, *operands)
        array[...] = widened
    elif wraps and given is int and op not in (Op.MIN, Op.MAX):
        _scatter(array, place, array_of(trace, cast_to(trace, operand, array.dtype)), op)
    else:
        _scatter(array, place, operand, op)


def _check_cast(array: TracedArray, source: Any, casting: Any) -> None:
    dtype = array._trace.dtype(source)
    if isinstance(dtype, type):  # a Python number adapts to the array
        dtype = np.result_type(array.dtype, dtype())
    if not np.can_cast(dtype, array.dtype, casting):
        raise InputError(
            f"cannot write a result of dtype {dtype} to {array.dtype}; convert it with astype"
        )


def copy_to(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    _check_cast(_writable(dst), src, casting)
    dst[...] = src if where is True else np.where(where, array_of(dst._trace, src, dst.dtype), dst)


def _put_mask(a: Any, mask: Any, values: Any) -> None:
    trace, shape = _writable(a)._trace, a._memory.shape
    where, new = trace.value(mask, np.bool_), trace.value(values, a.dtype)
    problem = "the mask of np.putmask must have as many elements as the array"
    need_equal(where.type.size, a._value.type.size, problem)
    if not is_surely_equal(new.type.size, 0):
        new = repeated(new, shape) if new.shape else new
        a[...] = array_of(trace, ops.where(ops.reshape(where, shape), new, a._value))


def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    trace = _writable(a)._trace
    places = flat(bounded(trace, ind, a.size, mode))
    a.flat[array_of(trace, places)] = array_of(trace, v, a.dtype)


def _place(arr: Any, mask: Any, vals: Any) -> None:
    trace, shape = _writable(arr)._trace, arr._memory.shape
    where = array_of(trace, ops.reshape(trace.value(mask, np.bool_), shape))
    values = repeated(trace.value(vals, arr.dtype), trace.value(arr[where]).shape)
    arr[where] = array_of(trace, values)


def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    trace, shape = _writable(a)._trace, a._memory.shape
    if a.ndim < 2 or (a.ndim > 2 and not all(is_equal(n, shape[0]) for n in shape)):
        raise InputError("np.fill_diagonal takes a matrix, or more axes that have one length")
    values = trace.value(val, a.dtype)
    is_own = isinstance(val, TracedArray) and val._memory.root is a._memory.root
    if wrap and a.ndim == 2:
        a.flat[:: a.shape[1] + 1] = val
    elif is_own:  # the order of the writes may matter, which `flat` checks
        step = sum(a.shape[-1] ** k for k in range(a.ndim))
        a.flat[array_of(trace, ops.arange(functools.reduce(minimum, shape))) * step] = val
    elif a.ndim == 2 and not values.shape:
        rows, columns = (array_of(trace, ops.arange(n)) for n in shape)
        a[rows[:, None] == columns] = val
    elif not is_surely_equal(values.type.size, 0):
        length = functools.reduce(minimum, shape)
        positions = array_of(trace, ops.arange(length))
        a[(positions,) * a.ndim] = array_of(trace, repeated(values, [length]))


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
    "put": _put,
    "place": _place,
    "putmask": _put_mask,
    "fill_diagonal": _fill_diagonal,
    "put_along_axis": _put_along_axis,
}
