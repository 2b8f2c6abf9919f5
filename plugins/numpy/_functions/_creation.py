"""NumPy's functions that make an array from sizes, numbers or lists.

NumPy offers no way to override them, so a traced function gets these in their place.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Value, ceil_div, is_less, maximum, minimum, product, specialise
from treadle.plugins.numpy._functions._operands import (
    checked,
    fill_value_of,
    fitted,
    is_known,
    need_at_most,
    need_option,
)
from treadle.plugins.numpy._nesting import leaves_of
from treadle.plugins.numpy._tracer._array import SMALL, TracedArray, is_supported
from treadle.plugins.numpy._tracer._base import Trace, Tracer, tracers_in
from treadle.plugins.numpy._tracer._converter_calls import call
from treadle.plugins.numpy._tracer._eager_calls import call_eagerly
from treadle.plugins.numpy._tracer._floats import RuntimeFloat
from treadle.plugins.numpy._tracer._memory import Memory
from treadle.plugins.numpy._tracer._scalars._complex_numbers import make_complex
from treadle.plugins.numpy._tracer._sizes import SymbolicInt, as_index

_LARGEST_SYMBOLIC_STEP = 2**32  # with a larger step, the length of a range could overflow an index


def _new(trace: Trace, value: Value, order: str | None = "C") -> TracedArray:
    return TracedArray(trace, Memory(value, None if order in ("F", "f") else frozenset()))


def _has_tracer(*trees: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in leaves_of(trees))


def _extents(shape: Any) -> list[Index]:
    listed = shape if isinstance(shape, tuple | list) or np.ndim(shape) else [shape]
    extents = [as_index(extent) for extent in listed]
    for extent in extents:
        need_at_most(0, extent, "an array cannot have a negative extent")
    return extents


def _full(trace: Trace, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    extents = _extents(shape)
    dtype = np.dtype(trace.dtype(fill_value) if dtype is None else dtype)
    is_small = isinstance(size := product(extents), int) and size <= SMALL
    if not is_supported(dtype):
        return call_eagerly(trace, np.full, (shape, fill_value, dtype, order), {})
    result = _new(trace, fitted(fill_value_of(trace, fill_value, dtype), extents), order)
    if is_small and not _has_tracer(fill_value):
        result._memory.constant = trace._evaluate(result._value)
    return result


def _filled(function: Callable[..., Any], number: int) -> Callable[..., Any]:
    def create(
        trace: Trace, shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None
    ) -> Any:
        need_option("device", device, None, "cpu")
        if not is_supported(dtype := np.dtype(dtype)):
            return call_eagerly(trace, function, (shape, dtype, order), {})
        return _full(trace, shape, number, dtype, order)

    return create


def _arange(
    trace: Trace, start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None
) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else step
    numbers = start, stop, step
    if not all(number._is_known() for number in tracers_in(numbers)):
        if type(step) is not int or not step or not all(map(_is_integer, numbers)):
            return _range_of_data(trace, numbers, dtype)
        whole = True
    else:
        whole = all(type(number) in (int, SymbolicInt) for number in numbers) and step != 0
    if not whole or (not _has_tracer(start, stop) and len(range(start, stop, step)) <= SMALL):
        return call_eagerly(trace, np.arange, (start, stop, step, dtype), {})
    first, step = as_index(start), int(step)
    span = maximum((as_index(stop) - first) * (1 if step > 0 else -1), 0)
    if abs(step) <= _LARGEST_SYMBOLIC_STEP:
        count = ceil_div(span, abs(step))
    elif is_less(span, abs(step)):
        count = minimum(span, 1)
    else:  # NumPy divides in floating point, which shows in numbers this large
        count = math.ceil(specialise(span) / abs(step))
    return _new(trace, ops.cast(ops.arange(count, first, step), DType.of(dtype or np.int64)))


def _is_integer(number: Any) -> bool:
    return isinstance(number, int | np.signedinteger)


def _range_of_data(trace: Trace, numbers: tuple[Any, Any, Any], dtype: Any) -> Any:
    """`np.arange` of numbers that only the call knows. As in NumPy, floats find its length."""
    kind = np.result_type(np.intp, *map(trace.dtype, numbers))
    if kind.kind == "c":
        raise UnsupportedError("a range of complex numbers cannot be compiled; scale a real one")
    start, stop, step = (_new(trace, trace.value(number, kind)) for number in numbers)
    step = checked(step, step != 0, "the step of arange is zero", ZeroDivisionError)
    length = np.ceil((stop - start) / step)
    length = checked(length, length < 2**62, "arange cannot compute its length")
    count = ops.run_time_size(trace.value(np.maximum(length, 0), np.int64))
    first, second = (end.astype(dtype or kind) for end in (start, start + step))
    return _new(trace, ops.arange(count)).astype(first.dtype) * (second - first) + first


def _linspace(
    trace: Trace,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if not _has_tracer(start, stop, num):
        options = endpoint, retstep, dtype, axis
        return call_eagerly(trace, np.linspace, (start, stop, num, *options), {})
    kinds = (trace.dtype(end) for end in (start, stop))
    wide = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds), 1.0)
    first, last = (_new(trace, trace.value(end, wide)) for end in (start, stop))
    steps = _new(trace, ops.arange(*_extents(num)))[(..., *[None] * max(first.ndim, last.ndim))]
    gaps = _new(trace, trace.value(num, np.int64)) - int(endpoint)
    spacing = (last - first) / np.maximum(gaps, 1).astype(wide)
    step, result = np.where(gaps > 0, spacing, np.nan)[()], steps.astype(wide) * spacing + first
    if endpoint:
        result = np.where((steps == gaps) & (gaps > 0), last, result)
    if dtype is not None:
        result = (np.floor(result) if np.dtype(dtype).kind in "iu" else result).astype(dtype)
    if axis:
        result = np.moveaxis(result, 0, axis)
    return (result, step) if retstep else result


def _eye(trace: Trace, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:  # noqa: N803
    rows, columns = _extents((N, N if M is None else M))
    if isinstance(size := rows * columns, int) and size <= SMALL and is_known(k):
        return call_eagerly(trace, np.eye, (N, M, k, dtype), {})
    wanted = ops.expand_dims(ops.arange(rows, as_index(k)), [1])
    return _new(trace, ops.cast(ops.equal(wanted, ops.arange(columns)), DType.of(dtype)))


def _array(
    trace: Trace,
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Any:
    if not _has_tracer(object) or not is_supported(np.dtype(dtype)):
        options = {"copy": copy, "order": order, "subok": subok, "ndmin": ndmin}
        return call_eagerly(trace, np.array, (object, dtype), options)
    order = order and order.upper()
    if not isinstance(object, TracedArray) or object._scalar:
        result = _new(trace, trace.value(object, dtype), order)
    elif dtype is not None and dtype != object.dtype:
        result = object.astype(dtype).copy(order or "K")
    elif copy:
        result = object.copy(order or "K")
    elif order == "C":
        memory = object._memory.view(object._value, may_copy="ravel")
        assert memory is not None
        result = TracedArray(trace, memory)
    elif order == "F":
        raise UnsupportedError("order='F' cannot be compiled; leave it out")
    else:
        result = object
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


def _asarray(
    trace: Trace, a: Any, dtype: Any = None, order: str | None = None, *, copy: bool | None = None
) -> Any:
    return _array(trace, a, dtype, copy=copy, order=order)


def _asanyarray(trace: Trace, a: Any, dtype: Any = None, order: str | None = None) -> Any:
    return _array(trace, a, dtype, copy=None, order=order, subok=True)


def convert_scalar(trace: Trace, kind: type[np.generic], /, *args: Any) -> Any:
    """`np.float32(x)` and the like."""
    if len(args) == 2 and _has_tracer(args) and np.dtype(kind).kind == "c":
        args = (make_complex(trace, *args),)
    if len(args) != 1 or not _has_tracer(args) or not is_supported(np.dtype(kind)):
        return kind(*args)
    if isinstance(args[0], RuntimeFloat) and np.dtype(kind).kind in "iu":
        return kind(args[0]._concrete())
    if isinstance(args[0], TracedArray) and args[0].ndim and args[0].dtype == kind:
        return args[0]  # NumPy makes no copy
    order = args[0]._memory.order if isinstance(args[0], TracedArray) else None
    return TracedArray(trace, Memory(trace.value(args[0], kind), order), scalar=True)


CREATORS: dict[Any, Callable[..., Any]] = {
    np.zeros: _filled(np.zeros, 0),
    np.empty: _filled(np.empty, 0),
    np.ndarray: lambda trace, shape, dtype=None, *, order="C": _filled(np.empty, 0)(
        trace, shape, dtype, order
    ),
    np.empty_like: lambda trace, prototype, *args, **kwargs: call(
        trace, "zeros_like", _asarray(trace, prototype), *args, **kwargs
    ),
    np.ones: _filled(np.ones, 1),
    np.full: _full,
    np.arange: _arange,
    np.linspace: _linspace,
    np.eye: _eye,
    np.identity: lambda trace, n, dtype=float: _eye(trace, n, dtype=dtype),
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asanyarray,
    np.ascontiguousarray: lambda trace, a, dtype=None: _array(
        trace, a, dtype, copy=None, order="C", ndmin=1
    ),
}
