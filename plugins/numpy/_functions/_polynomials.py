"""NumPy's functions on the coefficients of polynomials, which start with the highest power."""

import functools
from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.plugins.numpy._functions._operands import (
    Converters,
    array_of,
    counts,
    need_rank,
    whole,
)
from treadle.plugins.numpy._tracer._base import Trace


def _vector(trace: Trace, given: Any, name: str) -> Any:
    return array_of(trace, need_rank(trace.value(given), name, 1, 1))


def _order(given: Any) -> int:
    if (order := whole(given, "the order")) < 0:
        raise InputError(f"the order cannot be {order}")
    return order


def _falling(trace: Trace, vector: Any) -> Any:
    """The numbers from the vector's length down to 1."""
    (length,) = trace.value(vector).shape
    return array_of(trace, ops.arange(length, length, -1))


def _polyval(trace: Trace, p: Any, x: Any) -> Any:
    coefficients, at = array_of(trace, p), array_of(trace, x)
    if not coefficients.ndim:
        raise InputError("polyval needs a sequence of coefficients")
    zeros = ops.broadcast_to(trace.value(0, at.dtype), trace.value(at).shape)
    return functools.reduce(lambda y, c: y * at + c, coefficients, array_of(trace, zeros))


def _polyder(trace: Trace, p: Any, m: Any = 1) -> Any:
    result = _vector(trace, p, "polyder")
    for _ in range(_order(m)):
        result = result[:-1] * _falling(trace, result[:-1])
    return result


def _polyint(trace: Trace, p: Any, m: Any = 1) -> Any:
    result = _vector(trace, p, "polyint")
    for _ in range(_order(m)):
        result = np.append(result / _falling(trace, result), 0.0)
    return result


def _vander(trace: Trace, x: Any, N: Any = None, increasing: bool = False) -> Any:  # noqa: N803
    column = _vector(trace, x, "vander")[:, None]
    powers = array_of(trace, ops.arange(*counts(column.size if N is None else N, "N")))
    factors = np.where(powers == 0, 1, column.astype(np.promote_types(column.dtype, int)))
    return np.cumprod(factors, 1) if increasing else np.cumprod(factors, 1)[:, ::-1].copy()


def _powers(bases: Any, exponents: Any, count: int) -> Any:
    """Products of one factor after another, which round as those of `vander` do."""
    factors = (np.where(exponents > k, bases, 1) for k in range(max(count - 1, 1)))
    return functools.reduce(np.multiply, factors)


def _polyfit(trace: Trace, x: Any, y: Any, deg: Any, rcond: Any = None, *, w: Any = None) -> Any:
    """Least squares, on columns that are scaled to one length as in NumPy."""
    points, heights = _vector(trace, x, "polyfit") + 0.0, array_of(trace, y) + 0.0
    count = _order(deg) + 1
    exponents = array_of(trace, ops.arange(count, count - 1, -1))
    wide = points.astype(np.promote_types(points.dtype, int))
    # Each of these is computed where it is read, so that only the scaled matrix is stored.
    powers = _powers(wide[:, None], exponents, count)
    transposed = _powers(wide, exponents[:, None], count)
    if w is not None:
        weights = _vector(trace, w, "polyfit") + 0.0
        powers, heights = powers * weights[:, None], (heights.T * weights).T
        transposed = transposed * weights
    scale = np.sqrt((transposed * transposed).sum(1))
    if rcond is None:
        rcond = array_of(trace, points.size) * np.finfo(points.dtype).eps
    return (np.linalg.lstsq(powers / scale, heights, rcond)[0].T / scale).T


CONVERTERS: Converters = {
    "polyval": _polyval,
    "polyder": _polyder,
    "polyint": _polyint,
    "polyfit": _polyfit,
    "vander": _vander,
}
