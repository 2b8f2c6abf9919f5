"""NumPy's functions that change the shape of an array."""

from collections.abc import Callable
from typing import Any

from treadle import ops
from treadle.ir import Value
from treadle.plugins.numpy._functions._operands import (
    array_of,
    counts,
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


def _full_like(
    trace: Trace,
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,  # every traced array is a plain one
    shape: Any = None,
) -> Any:
    like = trace.value(a)
    target = like.shape if shape is None else counts(shape, "an extent")
    filled = fitted(fill_value_of(trace, fill_value, dtype or like.dtype.numpy), target)
    return filled if order == "K" else array_of(trace, filled).copy(order)


def _like(number: int) -> Callable[..., Any]:
    def convert(
        trace: Trace,
        a: Any,
        dtype: Any = None,
        order: str = "K",
        subok: bool = True,
        shape: Any = None,
    ) -> Any:
        return _full_like(trace, a, number, dtype, order, subok, shape)

    return convert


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
    "zeros_like": _like(0),
    "ones_like": _like(1),
    "shape": lambda trace, a: getattr(a, "shape", ()),
    "ndim": lambda trace, a: getattr(a, "ndim", 0),
}
