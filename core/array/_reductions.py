"""NumPy's reductions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import ops
from treadle._errors import InputError, UnsupportedError
from treadle.array._trace import Trace, as_index
from treadle.ir import DType, Op, Value, is_equal, maximum, product


def _axes(value: Value, axis: Any) -> tuple[int, ...]:
    rank = len(value.shape)
    listed = range(rank) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return ops.normalise_axes([int(entry) for entry in listed], rank)


def _require_elements(value: Value, axes: tuple[int, ...], name: str) -> None:
    if any(is_equal(value.shape[axis], 0) for axis in axes):
        raise InputError(f"{name} of an empty axis has no value")


def _accumulation(op: Op) -> Callable[..., Value]:
    def convert(
        trace: Trace, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
    ) -> Value:
        value = trace.value(a, dtype or np.zeros(0, trace.dtype(a)).sum().dtype)
        boolean = {Op.ADD: Op.OR, Op.MUL: Op.AND}[op]
        fold = ops.Fold(boolean if value.dtype is DType.BOOL else op)
        return ops.reduce(fold, value, _axes(value, axis), keepdims)

    return convert


def _truth(op: Op) -> Callable[..., Value]:
    def convert(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
        value = trace.value(a, np.bool_)
        return ops.reduce(ops.Fold(op), value, _axes(value, axis), keepdims)

    return convert


def _extreme(reducer: ops.Fold | ops.ArgExtreme) -> Callable[..., Value]:
    def convert(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
        value = trace.value(a)
        axes = _axes(value, axis)
        _require_elements(value, axes, str(reducer))
        ordered = ops.cast(value, DType.UINT8) if value.dtype is DType.BOOL else value
        result = ops.reduce(reducer, ordered, axes, keepdims)
        return ops.cast(result, value.dtype) if isinstance(reducer, ops.Fold) else result

    return convert


def _floats(trace: Trace, a: Any, dtype: Any) -> Value:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise UnsupportedError(f"a mean in {np.dtype(dtype)} cannot be compiled")
    value = trace.value(a, dtype)
    return value if value.dtype.kind == "f" else ops.cast(value, DType.FLOAT64)


def _mean(
    trace: Trace, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Value:
    value = _floats(trace, a, dtype)
    return ops.mean(value, _axes(value, axis), keepdims)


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
        axes = _axes(value, axis)
        centred = ops.elementwise(Op.SUB, value, ops.mean(value, axes, keepdims=True))
        total = ops.reduce(
            ops.Fold(Op.ADD), ops.elementwise(Op.MUL, centred, centred), axes, keepdims
        )
        count = maximum(product(value.shape[k] for k in axes) - as_index(ddof), 0)
        variance = ops.elementwise(Op.DIV, total, ops.cast(ops.size_value(count), value.dtype))
        return ops.elementwise(Op.SQRT, variance) if root else variance

    return convert


CONVERTERS: dict[str, Callable[..., Any]] = {
    "sum": _accumulation(Op.ADD),
    "prod": _accumulation(Op.MUL),
    "any": _truth(Op.OR),
    "all": _truth(Op.AND),
    **dict.fromkeys(("min", "amin"), _extreme(ops.Fold(Op.MIN))),
    **dict.fromkeys(("max", "amax"), _extreme(ops.Fold(Op.MAX))),
    "argmin": _extreme(ops.ArgExtreme(Op.MIN)),
    "argmax": _extreme(ops.ArgExtreme(Op.MAX)),
    "mean": _mean,
    "var": _variance(root=False),
    "std": _variance(root=True),
}
