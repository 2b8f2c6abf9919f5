"""NumPy's functions that change the shape of an array."""

from collections.abc import Callable
from typing import Any

from treadle import ops
from treadle.array._operands import extents, need_option, whole_numbers
from treadle.array._trace import Trace
from treadle.ir import Value


def _reshape(trace: Trace, a: Any, /, shape: Any, order: str = "C") -> Value:
    need_option("order", order, "C", "F")
    value, target = trace.value(a), extents(shape)
    if order == "C":
        return ops.reshape(value, target)
    reversed_ = ops.reshape(ops.transpose(value, range(len(value.shape))[::-1]), target[::-1])
    return ops.transpose(reversed_, range(len(target))[::-1])


def _transpose(trace: Trace, a: Any, axes: Any = None) -> Value:
    return ops.transpose(
        trace.value(a), range(a.ndim)[::-1] if axes is None else whole_numbers(axes)
    )


def _swapaxes(trace: Trace, a: Any, axis1: int, axis2: int) -> Value:
    first, second = (ops.normalise_axis(axis, a.ndim) for axis in (axis1, axis2))
    return ops.transpose(
        trace.value(a), [{first: second, second: first}.get(k, k) for k in range(a.ndim)]
    )


def _full_like(trace: Trace, a: Any, fill_value: Any, dtype: Any = None) -> Value:
    like = trace.value(a)
    return ops.broadcast_to(trace.value(fill_value, dtype or like.dtype.numpy), like.shape)


CONVERTERS: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "ravel": lambda trace, a, order="C": _reshape(trace, a, -1, order),
    "expand_dims": lambda trace, a, axis: ops.expand_dims(trace.value(a), whole_numbers(axis)),
    "squeeze": lambda trace, a, axis=None: ops.squeeze(
        trace.value(a), None if axis is None else whole_numbers(axis)
    ),
    "broadcast_to": lambda trace, array, shape: ops.broadcast_to(
        trace.value(array), extents(shape)
    ),
    "transpose": _transpose,
    "swapaxes": _swapaxes,
    "full_like": _full_like,
    "zeros_like": lambda trace, a, dtype=None: _full_like(trace, a, 0, dtype),
    "ones_like": lambda trace, a, dtype=None: _full_like(trace, a, 1, dtype),
    "shape": lambda trace, a: getattr(a, "shape", ()),
    "ndim": lambda trace, a: getattr(a, "ndim", 0),
}
