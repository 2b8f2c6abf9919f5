"""NumPy's means, variances and other statistics that need no sorting."""

import functools
from typing import Any

import numpy as np

from treadle import InputError, UnsupportedError, ops
from treadle.ir import DType, Index, Op, Value, is_equal, is_run_time, is_surely_equal
from treadle.ops import elementwise
from treadle.plugins.numpy._functions._operands import (
    Converters,
    array_of,
    chosen_axes,
    inexact,
    is_float,
    need_rank,
    need_shape,
    with_rank,
)
from treadle.plugins.numpy._functions._reductions import fusing_selections, mask_for
from treadle.plugins.numpy._tracer._base import Trace


def _floats(trace: Trace, a: Any, dtype: Any) -> Value:
    if dtype is not None and DType.of(dtype).kind not in "fc":
        raise UnsupportedError(f"a mean in {np.dtype(dtype)} cannot be compiled")
    return trace.value(inexact(trace, a) if dtype is None else a, dtype)


def _counted(trace: Trace, value: Value, where: Any, skips_nan: bool) -> Any:
    """The elements that count, as a traced mask. `None` stands for all of them."""
    if where is True and not skips_nan:
        return None
    mask = array_of(trace, mask_for(trace, where, value))
    return mask & ~np.isnan(array_of(trace, value)) if skips_nan else mask


def _masked_mean(x: Any, mask: Any, axes: Any, keepdims: bool, ddof: Any = 0) -> Any:
    count = np.sum(mask, axes, keepdims=keepdims)
    freedom = np.maximum(count - ddof, 0).astype(x.dtype)
    return np.sum(x, axes, keepdims=keepdims, where=mask) / freedom


def _mean(
    skips_nan: bool,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: Any = True,
) -> Value:
    value = _floats(trace, a, dtype)
    axes, mask = chosen_axes(value, axis), _counted(trace, value, where, skips_nan)
    if mask is None:
        return ops.mean(value, axes, keepdims=keepdims)
    wide = array_of(trace, ops.widen(value))
    return trace.value(_masked_mean(wide, mask, axes, keepdims), value.dtype.numpy)


def _squared_size(x: Any) -> Any:
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


def _variance(
    skips_nan: bool,
    root: bool,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Value:
    if correction is not None and ddof != 0:
        raise InputError("give 'ddof' or 'correction', but not both")
    ddof = ddof if correction is None else correction
    value = _floats(trace, a, dtype)
    wide = ops.widen(value)  # a deviation may fit where its square cannot
    skips_nan = skips_nan and is_float(array_of(trace, a))
    axes, mask = chosen_axes(value, axis), _counted(trace, value, where, skips_nan)
    if mask is None and mean is None and type(ddof) is int:
        variance = ops.variance(wide, axes, keepdims=keepdims, ddof=ddof)
    else:
        x = array_of(trace, wide)
        mask = array_of(trace, mask_for(trace, True, value)) if mask is None else mask
        centre = _masked_mean(x, mask, axes, True) if mean is None else mean
        result = _masked_mean(_squared_size(x - centre), mask, axes, keepdims, ddof)
        if skips_nan:
            result = np.where(np.sum(mask, axes, keepdims=keepdims) > ddof, result, np.nan)
        variance = trace.value(result)
        if dtype is None and not skips_nan and variance.dtype is not wide.dtype.real:
            value = variance  # a wider `mean` widens the result
    result_type = value.dtype.real if dtype is None else value.dtype
    return ops.cast(elementwise(Op.SQRT, variance) if root else variance, result_type)


def _average(
    trace: Trace,
    a: Any,
    axis: Any = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    x, axes = array_of(trace, a), chosen_axes(trace.value(a), axis)
    if weights is None:
        result = np.mean(x, axes, keepdims=keepdims)
        total = array_of(trace, np.size(x, axes), result.dtype)
    else:
        w = array_of(trace, weights)
        w = w.astype(np.result_type(x.dtype, w.dtype, *([] if is_float(x) else [np.float64])))
        own, shape = trace.value(w), trace.value(x).shape
        is_whole = w.ndim == x.ndim and (axis is None or all(map(_may_equal, own.shape, shape)))
        if is_whole or axis is None:
            w = array_of(trace, need_shape(own, shape, "the weights"))
        else:
            w = array_of(trace, need_shape(own, tuple(shape[k] for k in axes), "the weights"))
            others = [k for k in range(x.ndim) if k not in axes]
            w = np.expand_dims(np.transpose(w, np.argsort(axes).tolist()), others)
        total = np.sum(w, axes, keepdims=keepdims)
        message, usable = "the weights of an average sum to zero", trace.value(total != 0)
        checked = ops.check(trace.value(total), usable, message, error=ZeroDivisionError)
        total = array_of(trace, checked)
        result = np.sum(x.astype(w.dtype) * w, axes, keepdims=keepdims) / total
    if not returned:
        return result
    return result, ops.broadcast_to(trace.value(total), trace.value(result).shape)


def _may_equal(first: Index, second: Index) -> bool:
    return is_run_time(first - second) or is_equal(first, second)


def _ptp(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = array_of(trace, a)
    return np.max(x, axis, keepdims=keepdims) - np.min(x, axis, keepdims=keepdims)


def _count_nonzero(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(array_of(trace, a, np.bool_), axis, keepdims=keepdims)


def _cov(
    trace: Trace,
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    parts: list[Any] = []
    for given in (m,) if y is None else (m, y):
        wide = np.result_type(trace.dtype(given), np.float64) if dtype is None else dtype
        value = need_rank(trace.value(given, wide), "cov", 0, 2)
        part = array_of(trace, with_rank(value, 2))
        stays = rowvar or (
            is_surely_equal(trace.value(part).shape[0], 1) if parts else len(value.shape) < 2
        )
        parts.append(part if stays else part.T)
    x: Any = np.concatenate(parts)
    x = x - np.mean(x, 1, keepdims=True)
    freedom = x.shape[1] - (int(not bias) if ddof is None else ddof)
    return np.squeeze(x @ x.T.conj() / np.maximum(array_of(trace, freedom), 0).astype(x.real.dtype))


def _corrcoef(
    trace: Trace, x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None
) -> Any:
    covariance = _cov(trace, x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviation = np.sqrt(np.diagonal(covariance).real)
    ratios = trace.value(covariance / deviation[:, None] / deviation)
    return ops.on_parts(lambda part: ops.clip(part, -1, 1), ratios)


CONVERTERS: Converters = {
    "mean": fusing_selections(functools.partial(_mean, False)),
    "var": fusing_selections(functools.partial(_variance, False, False)),
    "std": fusing_selections(functools.partial(_variance, False, True)),
    "nanmean": fusing_selections(functools.partial(_mean, True)),
    "nanvar": fusing_selections(functools.partial(_variance, True, False)),
    "nanstd": fusing_selections(functools.partial(_variance, True, True)),
    "average": _average,
    "ptp": _ptp,
    "count_nonzero": _count_nonzero,
    "cov": _cov,
    "corrcoef": _corrcoef,
}
