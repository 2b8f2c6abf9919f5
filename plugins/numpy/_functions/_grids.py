"""NumPy's functions that make grids. A trace gets these in their place, as with `_creation`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import Iota, axes_of
from treadle.plugins.numpy._functions._arranging._indices import triangle_indices
from treadle.plugins.numpy._functions._creation import CREATORS as _PLAIN
from treadle.plugins.numpy._functions._operands import array_of, checked, common_dtype, counts
from treadle.plugins.numpy._tracer._base import Trace, tracers_in
from treadle.plugins.numpy._tracer._eager_calls import call_eagerly

_arange, _linspace = _PLAIN[np.arange], _PLAIN[np.linspace]


def _indices(trace: Trace, dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    if sparse:
        vectors = (_arange(trace, length, dtype=dtype) for length in dimensions)
        return np.meshgrid(*vectors, sparse=True, indexing="ij")
    return np.stack(_coordinates(trace, dimensions, dtype))


def _coordinates(trace: Trace, shape: Any, dtype: Any) -> list[Any]:
    axes = axes_of(counts(shape, "an extent"))
    return [array_of(trace, Iota(axes, axis + 0).output()).astype(dtype) for axis in axes]


def _fromfunction(
    trace: Trace, function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any
) -> Any:
    return function(*_coordinates(trace, shape, dtype), **kwargs)


def _tri(trace: Trace, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:  # noqa: N803
    numbers = ops.diagonal_numbers(counts((N, N if M is None else M), "an extent"))
    return (array_of(trace, numbers) <= k).astype(dtype)


def _logspace(
    trace: Trace,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
) -> Any:
    result = np.power(base, _linspace(trace, start, stop, num, endpoint))
    return result if dtype is None else result.astype(dtype)


def _geomspace(
    trace: Trace,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    ends = [array_of(trace, end) for end in (start, stop)]
    if np.dtype(dtype).kind not in "fc":  # the last bit of a power would decide between 7 and 8
        raise UnsupportedError("geomspace cannot give integers. Round its floats.")
    wide = np.result_type(*(end.dtype for end in ends), np.dtype(dtype), np.float64)
    first, last = (end.astype(wide) for end in ends)
    first = checked(first, np.all(first != 0) & np.all(last != 0), "geomspace cannot include zero")
    sign = np.sign(first)
    result = sign * _logspace(trace, np.log10(first / sign), np.log10(last / sign), num, endpoint)
    if endpoint:
        result[-1:] = last
    result[:1] = first
    return np.moveaxis(result, 0, axis).astype(wide if dtype is None else dtype)


def _window(formula: Callable[[Any], Any]) -> Callable[..., Any]:
    """`formula` takes positions from -1 to 1."""

    def window(trace: Trace, M: Any) -> Any:  # noqa: N803
        count = array_of(trace, M, np.float64)
        positions = _arange(trace, 1 - count, count, 2) / np.maximum(count - 1, 1)
        return np.where(count == 1, 1.0, formula(positions))

    return window


def grid(trace: Trace, slices: Sequence[slice], *, sparse: bool) -> Any:
    """`np.mgrid` or `np.ogrid`. A step such as `50j` is a number of points."""
    ends = [end for part in slices for end in (part.start, part.stop) if end is not None]
    vectors = []
    for part in slices:
        start = 0 if part.start is None else part.start
        if isinstance(part.step, complex):
            vectors.append(_linspace(trace, start, part.stop, int(abs(part.step))))
        else:
            vectors.append(_arange(trace, start, part.stop, part.step))
    dtype = common_dtype(trace, *ends, *vectors)
    grids = np.meshgrid(*(v.astype(dtype) for v in vectors), sparse=sparse, indexing="ij")
    return grids if sparse else np.stack(grids)


def _if_traced(function: Any, creator: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy itself serves a call whose operands are all known."""

    @functools.wraps(creator)
    def create(trace: Trace, *args: Any, **kwargs: Any) -> Any:
        if not all(leaf._is_known() for leaf in tracers_in((args, kwargs))):
            return creator(trace, *args, **kwargs)
        return call_eagerly(trace, function, args, kwargs)

    return create


_CREATORS: dict[Any, Callable[..., Any]] = {
    np.indices: _indices,
    np.fromfunction: _fromfunction,
    np.tri: _tri,
    np.tril_indices: functools.partial(triangle_indices, False),
    np.triu_indices: functools.partial(triangle_indices, True),
    np.diag_indices: lambda trace, n, ndim=2: (_arange(trace, n),) * ndim,
    np.logspace: _logspace,
    np.geomspace: _geomspace,
    np.bartlett: _window(lambda x: 1 - abs(x)),
    np.hanning: _window(lambda x: 0.5 + 0.5 * np.cos(np.pi * x)),
    np.hamming: _window(lambda x: 0.54 + 0.46 * np.cos(np.pi * x)),
    np.blackman: _window(lambda x: 0.42 + 0.5 * np.cos(np.pi * x) + 0.08 * np.cos(2 * np.pi * x)),
}
CREATORS = _PLAIN | {function: _if_traced(function, made) for function, made in _CREATORS.items()}
