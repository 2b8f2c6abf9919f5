"""NumPy's differences, integrals and interpolation."""

from typing import Any

import numpy as np

from treadle import InputError, UnsupportedError, ops
from treadle.plugins.numpy._functions._operands import (
    Converters,
    array_of,
    checked,
    chosen_axes,
    common_dtype,
    inexact,
    need_at_most,
    need_equal,
    need_option,
    need_rank,
    need_shape,
    one_axis,
    whole,
)
from treadle.plugins.numpy._tracer._base import Trace


def _part(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(slice(None),) * axis + (slice(start, stop),)]


def _diff(
    trace: Trace, a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    if (order := whole(n, "the order")) < 0:
        raise InputError(f"the order of a difference cannot be {order}")
    if order == 0:
        return a
    x, k = array_of(trace, a), one_axis(trace.value(a), axis)
    edge = (*x.shape[:k], 1, *x.shape[k + 1 :])
    parts = [array_of(trace, part) for part in (prepend, x, append) if part is not None]
    if len(parts) > 1:
        x = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], k)
    difference = np.not_equal if x.dtype == np.bool_ else np.subtract
    for _ in range(order):
        x = difference(_part(x, k, 1, None), _part(x, k, None, -1))
    return x


def _ediff1d(trace: Trace, ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    x = np.ravel(array_of(trace, ary))
    parts = [array_of(trace, p) for p in (to_begin, x[1:] - x[:-1], to_end) if p is not None]
    return np.concatenate(parts, None, dtype=x.dtype)


def _unwrap(
    trace: Trace, p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi
) -> Any:
    x, k = array_of(trace, p), one_axis(trace.value(p), axis)
    if (dtype := common_dtype(trace, x, period)).kind != "f":
        raise UnsupportedError("unwrap compiles only if the angles or the period are floats")
    steps, half = np.diff(x, axis=k), period / 2
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = np.where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    rest = _part(x, k, 1, None) + np.cumsum(jumps, k)
    return np.concatenate([_part(x, k, None, 1), rest], k, dtype=dtype).reshape(x.shape)


def _slopes(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    """The derivative along one axis. `spacing` is a step, or the steps between the samples."""

    def at(start: int | None, stop: int | None) -> Any:
        return _part(f, axis, start, stop)

    def step(start: int | None, stop: int | None) -> Any:
        return _part(spacing, axis, start, stop) if np.ndim(spacing) else spacing

    def one_sided(y0: Any, y1: Any, y2: Any, near: Any, far: Any) -> Any:
        if edge_order == 1:
            return (y1 - y0) / near
        both = near + far
        return (
            -(near + both) / (near * both) * y0
            + both / (near * far) * y1
            - near / (far * both) * y2
        )

    if np.ndim(spacing):
        a, b = step(None, -1), step(1, None)
        inner = -b / (a * (a + b)) * at(None, -2) + (b - a) / (a * b) * at(1, -1)
        inner = inner + a / (b * (a + b)) * at(2, None)
    else:
        inner = (at(2, None) - at(None, -2)) / (2.0 * spacing)
    first = one_sided(at(0, 1), at(1, 2), at(2, 3), step(0, 1), step(1, 2))
    last = one_sided(at(-1, None), at(-2, -1), at(-3, -2), -step(-1, None), -step(-2, -1))
    return np.concatenate([first, inner, last], axis, dtype=f.dtype).reshape(f.shape)


def _gradient(trace: Trace, f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    need_option("edge_order", edge_order, 1, 2)
    values, axes = inexact(trace, f), chosen_axes(trace.value(f), axis)
    if values.dtype.name == "bfloat16":  # NumPy does not count it as inexact
        values = values.astype(np.float64)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise InputError(f"{len(spacings)} spacings do not fit {len(axes)} axes")
    results = []
    for k, spacing in zip(axes, spacings, strict=True):
        length, least = trace.value(values).shape[k], edge_order + 1
        need_at_most(least, length, f"a gradient needs at least {least} elements along an axis")
        if np.ndim(spacing):
            given = trace.value(inexact(trace, spacing))
            places = array_of(trace, need_shape(given, (length,), "the coordinates"))
            spacing = np.expand_dims(np.diff(places), [n for n in range(values.ndim) if n != k])
        results.append(_slopes(values, k, spacing, edge_order))
    return results[0] if len(results) == 1 else tuple(results)


def _trapezoid(trace: Trace, y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights, k = array_of(trace, y), one_axis(trace.value(y), axis)
    if x is not None:
        places = array_of(trace, x)
        if places.ndim == 1:
            places = np.expand_dims(places, [n for n in range(heights.ndim) if n != k])
        dx = np.diff(places, axis=axis)
    return np.sum(dx * (_part(heights, k, 1, None) + _part(heights, k, None, -1)) / 2.0, axis)


def _interp(
    trace: Trace, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    if trace.value(fp).dtype.kind == "c":

        def along_part(part: Any) -> Any:
            given = (y if y is None else part(array_of(trace, y)) for y in (fp, left, right))
            heights, before, after = given
            return _interp(trace, x, xp, heights, before, after, period)

        return ops.complex(along_part(np.real), along_part(np.imag))
    at = array_of(trace, x, np.float64)
    knots, heights = (
        array_of(trace, need_rank(trace.value(given, np.float64), "interp", 1, 1))
        for given in (xp, fp)
    )
    problem = "interp needs as many values as sample points, and at least one"
    need_equal(count := trace.value(knots).shape[0], trace.value(heights).shape[0], problem)
    need_at_most(1, count, problem)
    if period is not None:  # one more sample at each end, from the neighbouring periods
        period = abs(array_of(trace, period, np.float64))
        period = checked(period, period != 0, "the period of interp cannot be zero")
        at, order, left, right = at % period, np.argsort(knots % period), None, None
        knots, heights = knots[order] % period, heights[order]
        knots = np.concatenate([knots[-1:] - period, knots, knots[:1] + period])
        heights = np.concatenate([heights[-1:], heights, heights[:1]])
    above = array_of(trace, ops.search_sorted(trace.value(knots), trace.value(at), right=True))
    low = np.maximum(above - 1, 0)  # the last knot that is not above the point
    high = np.minimum(low + 1, knots.size - 1)
    x0, x1, y0, y1 = (np.take(table, k) for table in (knots, heights) for k in (low, high))
    slope = (y1 - y0) / (x1 - x0)
    result = slope * (at - x0) + y0
    # An infinite value spoils the line from one end, but perhaps not from the other.
    result = np.where(np.isnan(result), slope * (at - x1) + y1, result)
    result = np.where((at == x0) | (np.isnan(result) & (y0 == y1)), y0, result)
    result = np.where(at < knots[0], heights[0] if left is None else left, result)
    result = np.where(at > knots[-1], heights[-1] if right is None else right, result)
    return trace.value(np.where(np.isnan(at) & (knots.size > 1), at, result))


CONVERTERS: Converters = {
    "diff": _diff,
    "ediff1d": _ediff1d,
    "unwrap": _unwrap,
    "gradient": _gradient,
    "trapezoid": _trapezoid,
    "interp": _interp,
}
