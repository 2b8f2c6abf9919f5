"""NumPy's sorting and order statistics."""

import functools
from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import product
from treadle.plugins.numpy._functions._operands import (
    Converters,
    along,
    array_of,
    chosen_axes,
    inexact,
    is_float,
    known,
    need_option,
    with_rank,
)
from treadle.plugins.numpy._tracer._base import Trace


def _sort(
    output: int, trace: Trace, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None
) -> Any:
    """The sort is stable, which is an order that every `kind` allows."""
    need_option("kind", kind, None, "quicksort", "mergesort", "heapsort", "stable")
    return ops.sort(*along(with_rank(trace.value(a), output), axis))[output]


def _sorted_rows(trace: Trace, a: Any, axis: Any, keepdims: bool) -> Any:
    """The elements of each result, in order along a last axis."""
    value = trace.value(a)
    axes, shape = chosen_axes(value, axis), value.shape
    kept = [k for k in range(len(shape)) if k not in axes]
    rows = [1 if k in axes else n for k, n in enumerate(shape) if keepdims or k not in axes]
    length = product(shape[k] for k in axes)
    merged = ops.reshape(ops.transpose(value, [*kept, *axes]), [*rows, length])
    return array_of(trace, ops.sort(merged, -1)[0])


def _valid(trace: Trace, rows: Any, skips_nan: bool) -> Any:
    """How many elements of each row count. NaN sorts last, and spoils a row unless skipped."""
    if skips_nan:
        return np.sum(~np.isnan(rows), -1)
    return np.where(np.isnan(rows[..., -1]), 0, array_of(trace, rows.shape[-1]))


def _pick(rows: Any, places: Any) -> Any:
    """An element of each row. A row with none that count gives its last, which is NaN."""
    return np.take_along_axis(rows, places[..., None], -1)[..., 0]


def _median(
    skips_nan: bool, trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    rows = _sorted_rows(trace, a, axis, keepdims)
    if rows.shape[-1] == 0:
        return np.mean(rows, -1)
    count = _valid(trace, rows, skips_nan)
    low, high = (inexact(trace, _pick(rows, k)) for k in ((count - 1) // 2, count // 2))
    return trace.value(np.where(count % 2 == 1, low, np.mean(np.stack([low, high]), 0)))


def _quantile(
    skips_nan: bool,
    scale: int,
    trace: Trace,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    need_option("method", method, "linear")
    rows, shares = _sorted_rows(trace, a, axis, keepdims), known(q, "q") / scale
    if not np.all((shares >= 0) & (shares <= 1)):
        raise InputError(f"q must lie between 0 and {scale}")
    if skips_nan and rows.size == 0:  # NumPy then gives no axis for `q`
        return np.mean(rows, -1)
    if rows.shape[-1] == 0 or rows.dtype == np.bool_:
        raise InputError("a quantile needs numbers, and at least one")
    weak = isinstance(trace.dtype(q), type) and is_float(rows)
    dtype = rows.dtype if weak else np.result_type(rows.dtype, shares.dtype)
    count = _valid(trace, rows, skips_nan)
    place = (count - 1) * shares.astype(np.float64).reshape(shares.shape + (1,) * count.ndim)
    below = np.where(count == 0, -1, np.floor(place).astype(np.int64))
    table = np.expand_dims(rows, tuple(range(shares.ndim))).astype(dtype)
    low, high = _pick(table, below), _pick(table, np.minimum(below + 1, count - 1))
    share, gap = place - below, high - low
    result = np.where(
        share >= 0.5, high - gap * (1 - share).astype(dtype), low + gap * share.astype(dtype)
    )
    return trace.value(result)


CONVERTERS: Converters = {
    "sort": functools.partial(_sort, 0),
    "argsort": functools.partial(_sort, 1),
    "median": functools.partial(_median, False),
    "nanmedian": functools.partial(_median, True),
    "quantile": functools.partial(_quantile, False, 1),
    "nanquantile": functools.partial(_quantile, True, 1),
    "percentile": functools.partial(_quantile, False, 100),
    "nanpercentile": functools.partial(_quantile, True, 100),
}
