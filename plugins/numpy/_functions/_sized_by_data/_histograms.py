"""NumPy's histograms. An element on the edge of a bin goes to the bin that NumPy chooses."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from treadle import InputError, UnsupportedError, ops
from treadle.ir import DType, Index, Value, holds, product
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._functions._operands import (
    Converters,
    array_of,
    checked,
    common_dtype,
    extent,
    flat,
    is_float,
    is_sequence,
    need_at_most,
    need_rank,
    need_shape,
    with_rank,
)
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._sizes import from_index

_BINS_IN_FLOAT32 = 2**20  # with more, its rounding could miss the nearest edge


def _bincount(trace: Trace, x: Any, /, weights: Any = None, minlength: Any = 0) -> Value:
    given = need_rank(trace.value(x), "bincount", 1, 1)
    if not np.can_cast(given.dtype.numpy, np.intp, "same_kind"):
        raise InputError(f"bincount counts integers, not {given.dtype}")
    bins, least = array_of(trace, x, np.int64), extent(minlength, "minlength")
    need_at_most(0, least, "minlength cannot be negative")
    needed = np.maximum(np.max(bins, initial=-1) + 1, from_index(trace, least))
    problem = "bincount cannot count a negative number"
    length = ops.run_time_size(trace.value(checked(needed, np.min(bins, initial=0) >= 0, problem)))
    if weights is not None:
        weights = need_shape(trace.value(weights, np.float64), given.shape, "the weights")
    return ops.bin_totals(trace.value(bins), length, weights)


@attrs.frozen
class _Bins:
    """The bins along one axis of a histogram."""

    edges: Any
    count: Index
    chosen: Any
    """For each sample its bin, or `count` if it lies outside them all."""


def _outer_edges(trace: Trace, x: Any, given: Any) -> tuple[Any, Any, Any]:
    """The first and the last edge, in the dtype that NumPy computes edges in, and that of bins."""
    if given is None and trace.value(x).type.size == 0:
        given = 0, 1
    if given is None:
        low, high = ops.finite_range(DType.of(x.dtype))
        low, high = (-np.inf, np.inf) if is_float(x) else (low, high)
        ends: tuple[Any, ...] = np.min(x, initial=high), np.max(x, initial=low)
        if not isinstance(size := trace.value(x).type.size, int) and not holds(size - 1):
            ends = tuple(np.where(x.size == 0, k, end) for k, end in enumerate(ends))
    elif len(ends := tuple(given)) != 2:
        raise InputError("the range of a histogram is a pair of numbers")
    wide, dtype = common_dtype(trace, *ends, 1.0), common_dtype(trace, *ends, x, 1.0)
    first, last = (array_of(trace, end, wide) for end in ends)
    first = checked(first, ~(first > last), "the range of a histogram ends before it starts")
    is_finite = np.isfinite(first) & np.isfinite(last)
    first = checked(first, is_finite, "the range of a histogram is not finite")
    margin = (first == last).astype(wide) * 0.5
    return first - margin, last + margin, dtype


def _even_bins(trace: Trace, x: Any, count: Index, span: Any, *, rounds_edges: bool) -> _Bins:
    """A division finds the nearest edge, and a comparison with that edge settles the bin."""
    need_at_most(1, count, "the number of bins must be positive")
    first, last, dtype = _outer_edges(trace, x, span)
    step = (last - first) / array_of(trace, from_index(trace, count), first.dtype)

    def edge(number: Any) -> Any:
        exact = number.astype(first.dtype) * step + first  # rounded twice, as in `np.linspace`
        return exact.astype(dtype) if rounds_edges else exact

    numbers = array_of(trace, ops.arange(count + 1))
    lowest, highest = (end.astype(dtype) if rounds_edges else end for end in (first, last))
    edges = np.where(numbers == from_index(trace, count), highest, edge(numbers))
    problem = "the range of a histogram is too narrow for so many bins"
    is_wide_enough = np.all(edges[:-1] < edges[1:])
    is_single = first.dtype.itemsize <= 4 and isinstance(count, int) and count < _BINS_IN_FLOAT32
    spacing = checked(step.astype("f4" if is_single else "f8"), is_wide_enough, problem)
    place, top = (x.astype(spacing.dtype) - first) / spacing, from_index(trace, count - 1)
    nearest, number = _rounded(np.where(place < top, place, top))
    chosen, outside = np.where(x < edge(nearest), number - 1, number), from_index(trace, count)
    chosen = np.where(x >= lowest, np.where(x <= highest, chosen, outside), outside)
    return _Bins(checked(edges, is_wide_enough, problem), count, chosen)


def _rounded(place: Any) -> tuple[Any, Any]:
    """The nearest whole numbers, as floats and as unsigned integers, in three vector operations.

    Beside the power of two at which floats are 1 apart, a small number stays in the low bits.
    """
    bias = place.dtype.type(2 ** np.finfo(place.dtype).nmant)
    biased, unsigned = place + bias, f"u{place.itemsize}"
    return biased - bias, biased.view(unsigned) - bias.view(unsigned)


def _given_bins(trace: Trace, x: Any, given: Any) -> _Bins:
    edges = array_of(trace, need_rank(trace.value(given), "the edges of a histogram", 1, 1))
    count = trace.value(edges).shape[0] - 1
    need_at_most(0, count, "a histogram needs at least one edge")
    edges = checked(edges, ~np.any(edges[:-1] > edges[1:]), "the edges of a histogram must rise")
    above, size = np.searchsorted(edges, x, "right") - (x == edges[-1]), from_index(trace, count)
    return _Bins(edges, count, np.where(above > 0, above - 1, size))


def _bins(trace: Trace, x: Any, bins: Any, span: Any, *, rounds_edges: bool = True) -> _Bins:
    if isinstance(bins, str):
        raise UnsupportedError(f"bins={bins!r} cannot be compiled; give a number, or the edges")
    if x.dtype.kind == "c":
        raise UnsupportedError(_advice.NOT_REAL)
    x = x.astype(np.uint8) if x.dtype == np.bool_ else x
    if is_sequence(bins):
        return _given_bins(trace, x, bins)
    return _even_bins(trace, x, extent(bins, "the number of bins"), span, rounds_edges=rounds_edges)


def _totals(trace: Trace, axes: Sequence[_Bins], weights: Value | None) -> Any:
    """Each axis has a spare bin for the samples outside, which is then dropped."""
    shape, chosen = [axis.count + 1 for axis in axes], axes[0].chosen
    for axis in axes[1:]:
        chosen = chosen.astype(np.int64) * from_index(trace, axis.count + 1) + axis.chosen.astype(
            np.int64
        )
    totals = ops.reshape(ops.bin_totals(trace.value(chosen), product(shape), weights), shape)
    return array_of(trace, ops.view(totals, [axis.count for axis in axes], lambda at: at))


def _histogram(
    trace: Trace,
    a: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> tuple[Any, Any]:
    samples = trace.value(a)
    found = _bins(trace, array_of(trace, flat(samples)), bins, range)
    if weights is None:
        counts = _totals(trace, [found], None)
    else:
        dtype = np.dtype(trace.dtype(weights))
        wide = trace.value(
            weights, np.int64 if dtype.kind in "biu" else np.result_type(dtype, "f8")
        )
        counts = _totals(trace, [found], flat(need_shape(wide, samples.shape, "the weights")))
        counts = counts.astype(dtype)
    if density:
        counts = counts / np.diff(found.edges).astype(float) / counts.sum()
    return counts, found.edges


def _bin_edges(trace: Trace, a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    return _bins(trace, array_of(trace, flat(trace.value(a))), bins, range).edges


def _histogramdd(
    trace: Trace,
    sample: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> tuple[Any, list[Any]]:
    if isinstance(sample, list | tuple) or np.ndim(sample) < 2:
        columns = array_of(trace, with_rank(trace.value(sample), 2))
    else:
        columns = array_of(trace, sample).T
    (_, length), rank = need_rank(trace.value(columns), "histogramdd", 2, 2).shape, len(columns)
    each = list(bins) if is_sequence(bins) else [bins] * rank
    spans = [None] * rank if range is None else list(range)
    if not len(each) == len(spans) == rank:
        raise InputError(f"the bins and the range must each have {rank} items, one for each axis")
    triples = zip(columns, each, spans, strict=True)
    axes = [_bins(trace, *triple, rounds_edges=False) for triple in triples]
    if weights is not None:
        weights = need_shape(trace.value(weights, np.float64), (length,), "the weights")
    counts = _totals(trace, axes, weights).astype(float)
    if density:
        widths = np.meshgrid(*(np.diff(axis.edges) for axis in axes), indexing="ij", sparse=True)
        counts = functools.reduce(operator.truediv, widths, counts) / counts.sum()
    return counts, [axis.edges for axis in axes]


def _histogram2d(
    trace: Trace,
    x: Any,
    y: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> tuple[Any, ...]:
    if is_sequence(bins) and len(bins) > 2:
        bins = bins, bins
    counts, edges = _histogramdd(trace, [x, y], bins, range, density, weights)
    return counts, *edges


CONVERTERS: Converters = {
    "bincount": _bincount,
    "histogram": _histogram,
    "histogram_bin_edges": _bin_edges,
    "histogram2d": _histogram2d,
    "histogramdd": _histogramdd,
}
