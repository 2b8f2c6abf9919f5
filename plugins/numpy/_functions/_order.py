"""NumPy's sorting, searching and order statistics."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from treadle import InputError, ops
from treadle.ir import (
    Array,
    DType,
    HostCall,
    Index,
    TensorType,
    Value,
    is_run_time,
    is_surely_equal,
    product,
)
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
    """The positions are those of a stable sort, which is an order that every `kind` allows."""
    need_option("kind", kind, None, "quicksort", "mergesort", "heapsort", "stable")
    value, k = along(with_rank(trace.value(a), output), axis)
    if value.dtype.kind != "c":
        values, places = ops.sort(value, k)
        if value.dtype.kind == "f" and (stable or kind in ("mergesort", "stable")):
            values = ops.take_along_axis(value, places, k)  # which keeps the order of signed zeros
        return places if output else values
    z = array_of(trace, value)  # by real parts first, with all that hold a NaN at the end
    order = _lexsort(trace, (z.imag, z.real, 2 * np.isnan(z.real) + np.isnan(z.imag)), k)
    return trace.value(order if output else np.take_along_axis(z, order, k))


def _sort_complex(trace: Trace, a: Any) -> Any:
    x = array_of(trace, a)
    return np.sort(x).astype(np.sort_complex(np.zeros(0, x.dtype)).dtype)


def _rows(trace: Trace, a: Any, axis: Any, keepdims: bool) -> Any:
    """The elements of each result, along a last axis."""
    value = trace.value(a)
    axes, shape = chosen_axes(value, axis), value.shape
    kept = [k for k in range(len(shape)) if k not in axes]
    rows = [1 if k in axes else n for k, n in enumerate(shape) if keepdims or k not in axes]
    length = product(shape[k] for k in axes)
    return array_of(trace, ops.reshape(ops.transpose(value, [*kept, *axes]), [*rows, length]))


def _count(trace: Trace, rows: Any, skips_nan: bool) -> Any:
    """How many elements of each row count, on a last axis of length 1. NaN sorts after those."""
    if skips_nan and is_float(rows):
        return np.sum(~np.isnan(rows), -1, keepdims=True)
    length = ops.size_value(trace.value(rows).shape[-1])
    return array_of(trace, ops.broadcast_to(length, [1] * rows.ndim))


def _ranked(trace: Trace, rows: Any, skips_nan: bool, *ranks: Any) -> list[Any]:
    """The elements at each array of ranks. If a row's last is a NaN that counts, they are that."""
    count, is_spoiled = trace.value(ranks[0]).shape[-1], is_float(rows) and not skips_nan
    last = [np.full_like(ranks[0], -1, shape=(*ranks[0].shape[:-1], 1))] if is_spoiled else []
    wanted = trace.value(np.concatenate([*ranks, *last], -1))
    found = ops.order_statistics(trace.value(rows), wanted)

    def part(start: Index, length: Index) -> Any:
        shape = (*found.shape[:-1], length)
        return array_of(trace, ops.view(found, shape, lambda at: (*at[:-1], start + at[-1])))

    parts = [part(k * count, count) for k in range(len(ranks))]
    if not is_spoiled:
        return parts
    greatest = part(len(ranks) * count, 1)
    return [np.where(np.isnan(greatest), greatest, each) for each in parts]


def _median(
    skips_nan: bool, trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    rows = _rows(trace, a, axis, keepdims)
    if is_surely_equal(trace.value(rows).shape[-1], 0):
        return np.mean(rows, -1)
    count = _count(trace, rows, skips_nan)
    if is_run_time(trace.value(rows).shape[-1]):  # a row may be empty, and must then give NaN
        rows = inexact(trace, rows)
        count = np.where(np.any(np.isnan(rows), -1, keepdims=True) & (not skips_nan), 0, count)
        rows, skips_nan = np.pad(rows, {-1: (0, 1)}, constant_values=np.nan), True
    middle = _ranked(trace, rows, skips_nan, (count - 1) // 2, count // 2)
    low, high = (inexact(trace, each) for each in middle)
    wide = DType.of(low.dtype).accumulator.numpy
    mean = ((low.astype(wide) + high.astype(wide)) / 2).astype(low.dtype)
    return trace.value(np.where(count % 2 == 1, low, mean)[..., 0])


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
    rows, problem = _rows(trace, a, axis, keepdims), f"q must lie between 0 and {scale}"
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
    last = np.maximum(_count(trace, rows, skips_nan) - 1, 0)
    place = last * np.ravel(shares).astype(np.float64)
    if method in _ROUNDINGS:
        (result,) = _ranked(trace, rows, skips_nan, _ROUNDINGS[method](place).astype(np.int64))
    else:
        if method == "midpoint":
            place = (np.floor(place) + np.ceil(place)) / 2
        below = np.floor(place).astype(np.int64)
        neighbours = _ranked(trace, rows, skips_nan, below, np.minimum(below + 1, last))
        low, high = (each.astype(dtype) for each in neighbours)
        share, gap = place - below, high - low
        result = np.where(
            share >= 0.5, high - gap * (1 - share).astype(dtype), low + gap * share.astype(dtype)
        )
    shape = (*trace.value(shares).shape, *trace.value(rows).shape[:-1])
    return ops.reshape(trace.value(np.moveaxis(result, -1, 0)), shape)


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

    def compute_into(self, results: Sequence[Array], operands: Sequence[Array]) -> None:
        (result,), (source, pivots) = results, operands
        result[...] = np.argpartition(source, pivots, self.axis) if self.positions else source
        if not self.positions:
            result.partition(pivots, self.axis)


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
