"""NumPy's reductions and scans."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import ops
from treadle._errors import InputError, UnsupportedError
from treadle.array._trace import Trace
from treadle.array._ufuncs import BOOLEAN
from treadle.ir import DType, Op, Reducer, Value, is_equal

_FOLDS: dict[np.ufunc, Op | None] = {
    **{np.add: Op.ADD, np.multiply: Op.MUL, np.minimum: Op.MIN, np.maximum: Op.MAX},
    **{np.logical_and: Op.AND, np.logical_or: Op.OR, np.logaddexp: None},
}


def one_axis(axis: Any) -> int:
    try:
        return operator.index(axis)
    except TypeError:
        raise InputError(f"an axis must be an integer, not {axis!r}") from None


def chosen_axes(value: Value, axis: Any) -> tuple[int, ...]:
    rank = len(value.shape)
    listed = range(rank) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return ops.normalise_axes([one_axis(entry) for entry in listed], rank)


def _require_elements(value: Value, axes: tuple[int, ...], name: str) -> None:
    if any(is_equal(value.shape[axis], 0) for axis in axes):
        raise InputError(f"{name} of an empty axis has no value")


def _position(op: Op) -> Callable[..., Value]:
    def convert(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
        value = trace.value(a)
        axes = chosen_axes(value, axis if axis is None else one_axis(axis))
        _require_elements(value, axes, f"arg{op.text}")
        ordered = ops.cast(value, DType.UINT8) if value.dtype is DType.BOOL else value
        return ops.reduce(ops.ArgExtreme(op), ordered, axes, keepdims)

    return convert


def _floats(trace: Trace, a: Any, dtype: Any) -> Value:
    if dtype is not None and DType.of(dtype).kind != "f":
        raise UnsupportedError(f"a mean in {np.dtype(dtype)} cannot be compiled")
    value = trace.value(a, dtype)
    return value if value.dtype.kind == "f" else ops.cast(value, DType.FLOAT64)


def _mean(
    trace: Trace, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Value:
    value = _floats(trace, a, dtype)
    return ops.mean(value, chosen_axes(value, axis), keepdims)


def _variance(root: bool) -> Callable[..., Value]:
    def convert(
        trace: Trace,
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: int = 0,
        keepdims: bool = False,
    ) -> Value:
        value = _floats(trace, a, dtype)
        if int(ddof) != ddof:
            raise UnsupportedError(f"ddof must be a whole number, not {ddof}")
        wide = ops.cast(
            value, value.dtype.accumulator
        )  # a deviation may fit where its square cannot
        variance = ops.variance(wide, chosen_axes(value, axis), keepdims, int(ddof))
        return ops.cast(ops.elementwise(Op.SQRT, variance) if root else variance, value.dtype)

    return convert


def _folded(trace: Trace, ufunc: np.ufunc, array: Any, dtype: Any) -> tuple[Reducer, Value]:
    """The reducer for a ufunc, and the operand in the dtype that NumPy would accumulate in."""
    try:
        kind = ufunc.reduce(np.zeros(1, trace.dtype(array)), dtype=dtype).dtype
    except TypeError as error:
        raise InputError(str(error)) from None
    value, op = trace.value(array, kind), _FOLDS[ufunc]
    if op is None:
        return ops.LogSumExp(), value
    return ops.Fold(BOOLEAN.get(op, op) if value.dtype is DType.BOOL else op), value


def _reduce(ufunc: np.ufunc, default_axis: int | None) -> Callable[..., Value]:
    def convert(
        trace: Trace, a: Any, axis: Any = default_axis, dtype: Any = None, *, keepdims: bool = False
    ) -> Value:
        reducer, value = _folded(trace, ufunc, a, dtype)
        axes = chosen_axes(value, axis)
        if ufunc.identity is None:
            _require_elements(value, axes, ufunc.__name__)
        return ops.reduce(reducer, value, axes, keepdims)

    return convert


def _accumulate(ufunc: np.ufunc, default_axis: int | None) -> Callable[..., Value]:
    def convert(trace: Trace, a: Any, axis: Any = default_axis, dtype: Any = None) -> Value:
        reducer, value = _folded(trace, ufunc, a, dtype)
        if axis is None or not value.shape:
            value = ops.reshape(value, [-1])
        return ops.scan(reducer, value, 0 if axis is None else one_axis(axis))

    return convert


CONVERTERS: dict[str, Callable[..., Any]] = {
    **{f"{ufunc.__name__}.reduce": _reduce(ufunc, 0) for ufunc in _FOLDS},
    **{f"{ufunc.__name__}.accumulate": _accumulate(ufunc, 0) for ufunc in _FOLDS},
    "sum": _reduce(np.add, None),
    "prod": _reduce(np.multiply, None),
    "any": _reduce(np.logical_or, None),
    "all": _reduce(np.logical_and, None),
    **dict.fromkeys(("min", "amin"), _reduce(np.minimum, None)),
    **dict.fromkeys(("max", "amax"), _reduce(np.maximum, None)),
    "cumsum": _accumulate(np.add, None),
    "cumprod": _accumulate(np.multiply, None),
    "argmin": _position(Op.MIN),
    "argmax": _position(Op.MAX),
    "mean": _mean,
    "var": _variance(root=False),
    "std": _variance(root=True),
}
