"""NumPy's sorting, searching and order statistics."""

import functools
from typing import Any, ClassVar

import attrs
import numpy as np

from treadle import InputError, ops
from treadle.ir import Array, HostCall, TensorType, Value, is_run_time, is_surely_equal, product
from treadle.plugins.numpy._functions._operands import (
    Converters,
    along,
    array_of,
    checked,
    chosen_axes,
    inexact,
    is_float,
    is_known,
    need_at_most,
    need_option,
    need_rank,
    need_shape,
    promoted,
    with_rank,
)
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._sizes import from_index

_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}  # methods of a quantile


def _sort(
    output: int, trace: Trace, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None
) -> Any:
    """The sort is stable, which is an order that every `kind` allows."""
    need_option("kind", kind, None, "quicksort", "mergesort", "heapsort", "stable")
    value, k = along(with_rank(trace.value(a), output), axis)
    if value.dtype.kind != "c":
        return ops.sort(value, k)[output]
    z = array_of(trace, value)  # by real parts first, with all that hold a NaN at the end
    order = _lexsort(trace, (z.imag, z.real, 2 * np.isnan(z.real) + np.isnan(z.imag)), k)
    return trace.value(order if output else np.take_along_axis(z, order, k))


def _sort_complex(trace: Trace, a: Any) -> Any:
    x = array_of(trace, a)
    return np.sort(x).astype(np.sort_complex(np.zeros(0, x.dtype)).dtype)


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
    return np.where(np.any(np.isnan(rows[..., -1:]), -1), 0, array_of(trace, rows.shape[-1]))


def _pick(rows: Any, places: Any) -> Any:
    """An element of each row. A row with none that count gives its last, which is NaN."""
    return np.take_along_axis(rows, places[..., None], -1)[..., 0]


def _median(
    skips_nan: bool, trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    rows = _sorted_rows(trace, a, axis, keepdims)
    if is_surely_equal(trace.value(rows).shape[-1], 0):
        return np.mean(rows, -1)
    count = _valid(trace, rows, skips_nan)
    if is_run_time(trace.value(rows).shape[-1]):  # a row may be empty, and must then give NaN
        rows = np.pad(inexact(trace, rows), {-1: (0, 1)}, constant_values=np.nan)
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
    need_option("method", method, "linear", "midpoint", *_ROUNDINGS)
    rows, problem = _sorted_rows(trace, a, axis, keepdims), f"q must lie between 0 and {scale}"
    shares = (np.asarray(q) if is_known(q) else array_of(trace, q)) / scale
    if not is_known(q):
        shares = checked(shares, (shares >= 0) & (shares <= 1), problem)
    elif not np.all((shares >= 0) & (shares <= 1)):
        raise InputError(problem)
    if skips_nan and is_surely_equal(trace.value(rows).type.size, 0):  # `q` then gives no axis
        return np.mean(rows, -1)
    need_at_most(1, trace.value(rows).shape[-1], "a quantile needs numbers, and at least one")
    if rows.dtype == np.bool_:
        raise InputError("a quantile needs numbers, and not booleans")
    weak = isinstance(trace.dtype(q), type) and is_float(rows)
    dtype = rows.dtype if weak else np.result_type(rows.dtype, shares.dtype)
    count = _valid(trace, rows, skips_nan)
    place = (count - 1) * shares.astype(np.float64).reshape(shares.shape + (1,) * count.ndim)
    if method in _ROUNDINGS:
        chosen = np.where(count == 0, -1, _ROUNDINGS[method](place).astype(np.int64))
        return trace.value(_pick(np.expand_dims(rows, tuple(range(shares.ndim))), chosen))
    if method == "midpoint":
        place = (np.floor(place) + np.ceil(place)) / 2
    below = np.where(count == 0, -1, np.floor(place).astype(np.int64))
    table = np.expand_dims(rows, tuple(range(shares.ndim))).astype(dtype)
    low, high = _pick(table, below), _pick(table, np.minimum(below + 1, count - 1))
    share, gap = place - below, high - low
    result = np.where(
        share >= 0.5, high - gap * (1 - share).astype(dtype), low + gap * share.astype(dtype)
    )
    return trace.value(result)


def _searchsorted(trace: Trace, a: Any, v: Any, side: str = "left", sorter: Any = None) -> Value:
    if side not in ("left", "right"):
        raise InputError(f"side must be 'left' or 'right', not {side!r}")
    table, keys = promoted(trace, (a if sorter is None else array_of(trace, a)[sorter], v))
    return ops.search_sorted(table, keys, right=side == "right")


def _digitize(trace: Trace, x: Any, bins: Any, right: bool = False) -> Any:
    edges = array_of(trace, need_rank(trace.value(bins), "the bins of digitize", 1, 1))
    falls, rises = np.any(edges[1:] < edges[:-1]), np.any(edges[1:] > edges[:-1])
    falls = checked(falls, ~(falls & rises), "the bins of digitize must only rise or only fall")
    table = np.where(falls, edges[::-1], edges)
    places = array_of(trace, _searchsorted(trace, table, x, "left" if right else "right"))
    return trace.value(np.where(falls, edges.size - places, places))


def _lexsort(trace: Trace, keys: Any, axis: Any = -1) -> Any:
    columns = [array_of(trace, key) for key in keys]
    if not columns:
        raise InputError("lexsort needs at least one key")
    order = np.argsort(columns[0], axis)
    for column in columns[1:]:
        shaped = array_of(
            trace, need_shape(trace.value(column), trace.value(order).shape, "the keys")
        )
        moves = np.argsort(np.take_along_axis(shaped, order, axis), axis)
        order = np.take_along_axis(order, moves, axis)
    return order


@attrs.frozen
class Partition(HostCall):
    """`np.partition`, or `np.argpartition`. Only NumPy itself leaves the rest in NumPy's order."""

    name: ClassVar[str] = "partition"

    source: Value
    pivots: Value
    axis: int
    positions: bool

    def infer(self) -> tuple[TensorType, ...]:
        return ops.Sort(self.source, self.axis, self.positions).types

    def compute(self, *operands: Array) -> Any:
        source, pivots = operands
        return (np.argpartition if self.positions else np.partition)(source, pivots, self.axis)


def _partition(
    positions: bool, trace: Trace, a: Any, kth: Any, axis: Any = -1, kind: str = "introselect"
) -> Value:
    need_option("kind", kind, "introselect")
    (value, k), pivots = along(trace.value(a), axis), array_of(trace, kth)
    if pivots.dtype.kind not in "iu" or pivots.ndim > 1:
        raise InputError("kth must be an integer, or a vector of them")
    length, pivots = from_index(trace, value.shape[k]), pivots.astype(np.int64)
    is_inside = ((pivots >= -length) & (pivots < length)) | (array_of(trace, value).size == 0)
    pivots = checked(pivots, is_inside, "kth is out of range")
    return Partition(value, trace.value(pivots), k, positions).output()


CONVERTERS: Converters = {
    "searchsorted": _searchsorted,
    "digitize": _digitize,
    "lexsort": _lexsort,
    "partition": functools.partial(_partition, False),
    "argpartition": functools.partial(_partition, True),
    "sort": functools.partial(_sort, 0),
    "argsort": functools.partial(_sort, 1),
    "sort_complex": _sort_complex,
    "median": functools.partial(_median, False),
    "nanmedian": functools.partial(_median, True),
    "quantile": functools.partial(_quantile, False, 1),
    "nanquantile": functools.partial(_quantile, True, 1),
    "percentile": functools.partial(_quantile, False, 100),
    "nanpercentile": functools.partial(_quantile, True, 100),
}
