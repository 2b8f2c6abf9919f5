"""NumPy's functions that change the shape of an array."""

from collections.abc import Callable
from typing import Any

from treadle import ops
from treadle.ir import Value
from treadle.plugins.numpy._functions._operands import (
    extents,
    fill_value_of,
    fitted,
    need_option,
    whole_numbers,
)
from treadle.plugins.numpy._tracer._base import Trace


def _reshape(trace: Trace, a: Any, /, shape: Any, order: str = "C") -> Value:
    need_option("order", order, "C", "F")
    if shape is None:
        return trace.value(a)
    # NumPy works out any negative extent, and not only -1.
    value, target = trace.value(a), [-1 if type(n) is int and n < 0 else n for n in extents(shape)]
    if order == "C":
        return ops.reshape(value, target)
    reversed_ = ops.reshape(ops.transpose(value, range(len(value.shape))[::-1]), target[::-1])
    return ops.transpose(reversed_, range(len(target))[::-1])


def _transpose(trace: Trace, a: Any, axes: Any = None) -> Value:
    return ops.transpose(
        trace.value(a), range(a.ndim)[::-1] if axes is None else whole_numbers(axes)
    )


def _squeeze(trace: Trace, a: Any, axis: Any = None) -> Value:
    value = trace.value(a)
    if axis is None or (not value.shape and axis in (0, -1)):  # NumPy lets these pass for rank 0
        return ops.squeeze(value, None)
    return ops.squeeze(value, whole_numbers(axis))


def _full_like(trace: Trace, a: Any, fill_value: Any, dtype: Any = None) -> Value:
    like = trace.value(a)
    return fitted(fill_value_of(trace, fill_value, dtype or like.dtype.numpy), like.shape)


CONVERTERS: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "ravel": lambda trace, a, order="C": _reshape(trace, a, -1, order),
    "expand_dims": lambda trace, a, axis: ops.expand_dims(trace.value(a), whole_numbers(axis)),
    "squeeze": _squeeze,
    "broadcast_to": lambda trace, array, shape: ops.broadcast_to(
        trace.value(array), extents(shape)
    ),
    "transpose": _transpose,
    "swapaxes": lambda trace, a, axis1, axis2: ops.swap_axes(trace.value(a), axis1, axis2),
    "full_like": _full_like,
    "zeros_like": lambda trace, a, dtype=None: _full_like(trace, a, 0, dtype),
    "ones_like": lambda trace, a, dtype=None: _full_like(trace, a, 1, dtype),
    "shape": lambda trace, a: getattr(a, "shape", ()),
    "ndim": lambda trace, a: getattr(a, "ndim", 0),
}
