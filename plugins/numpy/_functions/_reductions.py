"""The ufuncs' `reduce`, `reduceat` and `accumulate`, and the functions that are made of them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import DType, Index, Op, Reducer, Value, at_most, is_run_time, product, require
from treadle.plugins.numpy._functions._elementwise._formulas import FORMULAS, widened
from treadle.plugins.numpy._functions._operands import (
    Converters,
    along,
    array_of,
    chosen_axes,
    is_float,
    need_at_most,
    need_rank,
    one_axis,
    whole,
    with_rank,
)
from treadle.plugins.numpy._tracer._base import Trace

_FOLDS: dict[np.ufunc, Op | None] = {
    **{np.add: Op.ADD, np.multiply: Op.MUL, np.logaddexp: None},
    **{np.minimum: Op.MIN, np.maximum: Op.MAX, np.fmin: Op.MIN, np.fmax: Op.MAX},
    **{np.logical_and: Op.AND, np.logical_or: Op.OR, np.logical_xor: Op.XOR},
    **{np.bitwise_and: Op.AND, np.bitwise_or: Op.OR, np.bitwise_xor: Op.XOR},
}
_WORST = {Op.MIN: math.inf, Op.MAX: -math.inf}


def mask_for(trace: Trace, where: Any, value: Value) -> Value:
    """A `where` argument in the shape of the array."""
    is_literal = type(where) in (int, list, tuple)  # NumPy converts these, but not an array
    if (mask := trace.value(where, np.bool_ if is_literal else None)).dtype is not DType.BOOL:
        raise InputError(f"'where' must be boolean, not {mask.dtype}")
    return ops.broadcast_to(mask, value.shape)


def _require_elements(value: Value, axes: tuple[int, ...], name: str) -> None:
    for axis in axes:
        need_at_most(1, value.shape[axis], f"{name} of an empty axis has no value")


def _reduced_axes(value: Value, axis: Any) -> tuple[int, ...]:
    lenient = not value.shape and axis in (0, -1)  # NumPy lets these pass for rank 0
    if isinstance(axis, list):
        raise InputError(f"axis must be an integer or a tuple of them, not the list {axis}")
    return () if lenient else chosen_axes(value, axis)


def _accumulated(trace: Trace, ufunc: np.ufunc, array: Any, dtype: Any) -> Value:
    """The operand in the dtype that NumPy would accumulate in."""
    try:
        kind = ufunc.reduce(np.zeros(1, trace.dtype(array)), dtype=dtype).dtype
    except TypeError as error:
        raise InputError(str(error)) from None
    return trace.value(array, kind)


def _fold(ufunc: np.ufunc, value: Value, run: Callable[[Reducer, Value], Value]) -> Value:
    if (op := _FOLDS[ufunc]) is None:
        return run(ops.LogSumExp(), value)
    if ufunc in (np.fmin, np.fmax) and value.dtype.kind == "f":
        best = run(ops.Fold(op), ops.where(ops.isnan(value), _WORST[op], value))
        return ops.where(run(ops.Fold(Op.AND), ops.isnan(value)), math.nan, best)
    return run(ops.Fold(ops.op_for(op, value.dtype)), value)


def _reduce(
    ufunc: np.ufunc,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Value:
    value = _accumulated(trace, ufunc, a, dtype)
    axes = _reduced_axes(value, axis)
    first = None if initial is None else trace.value(initial, value.dtype.numpy)
    if first is not None:
        need_rank(first, "'initial'", 0, 0)
    # The ufuncs with no identity choose an operand, so `initial` may be repeated.
    neutral = first
    if ufunc.identity is not None:
        neutral = ops.constant(np.array(ufunc.identity).astype(value.dtype.numpy))
    if where is not True:
        if neutral is None:
            raise InputError(f"{ufunc.__name__} has no identity, so 'where' needs 'initial'")
        value = ops.where(mask_for(trace, where, value), value, neutral)
    if neutral is None:
        _require_elements(value, axes, ufunc.__name__)
    run = functools.partial(ops.reduce, axes=axes, keepdims=keepdims)
    if first is None:
        return _fold(ufunc, value, run)
    return widened(lambda x, y: FORMULAS[ufunc.__name__](_fold(ufunc, x, run), y))(value, first)


def _extreme(
    ufunc: np.ufunc,
    trace: Trace,
    a: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Value:
    is_plain = ufunc in (np.minimum, np.maximum) and initial is None and where is True
    if is_plain and (value := trace.value(a)).dtype.kind == "c":
        axes = sorted(_reduced_axes(value, axis))
        kept = [k for k in range(len(value.shape)) if k not in axes]
        shape = [*(value.shape[k] for k in kept), product(value.shape[k] for k in axes)]
        rows = array_of(trace, ops.reshape(ops.transpose(value, [*kept, *axes]), shape))
        place = (np.argmin if ufunc is np.minimum else np.argmax)(rows, -1, keepdims=True)
        best = trace.value(np.take_along_axis(rows, place, -1)[..., 0])
        return ops.expand_dims(best, axes) if keepdims else best
    return _reduce(ufunc, trace, a, axis, keepdims=keepdims, initial=initial, where=where)


def _truth(
    ufunc: np.ufunc,
    trace: Trace,
    a: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    where: Any = True,
) -> Value:
    return _reduce(ufunc, trace, a, axis, keepdims=keepdims, where=where)


def _scan(ufunc: np.ufunc, trace: Trace, a: Any, axis: Any = None, dtype: Any = None) -> Value:
    value, number = along(with_rank(_accumulated(trace, ufunc, a, dtype), 1), axis)
    return _fold(ufunc, value, functools.partial(ops.scan, axis=number))


def _cumulative(
    ufunc: np.ufunc,
    trace: Trace,
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    include_initial: bool = False,
) -> Value:
    if axis is None and np.ndim(x) > 1:
        raise InputError("an array of more than one axis needs the argument 'axis'")
    result = _scan(ufunc, trace, x, axis, dtype)
    if not include_initial:
        return result
    widths = [(int(k == one_axis(result, axis or 0)), 0) for k in range(len(result.shape))]
    return ops.pad(result, widths, fill=ops.constant(ufunc.identity, result.dtype))


def _reduce_segments(
    ufunc: np.ufunc, trace: Trace, a: Any, indices: Any, axis: Any = 0, dtype: Any = None
) -> Value:
    """`reduceat`: a loop, in which each trip reduces the elements from one index to the next."""
    value = need_rank(_accumulated(trace, ufunc, a, dtype), "reduceat", 1)
    rows = ops.swap_axes(value, k := one_axis(value, axis), 0)
    if (given := need_rank(trace.value(indices), "reduceat", 1, 1)).dtype.kind not in "iu":
        raise InputError(f"an index must be an integer, not {given.dtype}")
    length, *others = rows.shape
    if given.shape == (0,):
        return ops.slice_axis(value, k, 0, 0)
    starts = ops.cast(given, DType.INT64)
    problem = "an index of reduceat is out of range"
    starts = ops.check(starts, ops.less_equal(0, starts), problem, error=IndexError)
    ends = ops.pad(starts, [(-1, 1)], fill=ops.size_value(length))
    lengths = ops.elementwise(Op.MAX, ops.subtract(ends, starts), 1)

    def segment(trip: Index) -> list[Value]:
        start, count = (ops.run_time_size(ops.take_one(v, 0, trip)) for v in (starts, lengths))
        require(at_most(start + count, length), problem, error=IndexError)
        part = ops.view(rows, (count, *others), lambda at: (start + at[0], *at[1:]))
        return [_fold(ufunc, part, functools.partial(ops.reduce, axes=[0]))]

    return ops.swap_axes(ops.loop(segment, [], trips=given.shape[0])[0], 0, k)


def _position(op: Op, trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    value = trace.value(a)
    axes = _reduced_axes(value, axis if axis is None else whole(axis))
    _require_elements(value, axes, f"arg{op.text}")
    if value.dtype.kind == "c":
        op, value = Op.MAX, trace.value(_is_extreme(op, array_of(trace, value), axes))
    return ops.reduce(ops.ArgExtreme(op), value, axes, keepdims=keepdims)


def _is_extreme(op: Op, z: Any, axes: tuple[int, ...]) -> Any:
    """Complex numbers compare by their real parts first, and any that holds a NaN wins."""
    best = functools.partial(np.min if op is Op.MIN else np.max, axis=axes, keepdims=True)
    leads = z.real == best(np.where(np.isnan(z), np.nan, z.real))
    return np.isnan(z) | (leads & (z.imag == best(np.where(leads, z.imag, _WORST[op]))))


def _nan_position(
    op: Op, trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Value:
    position = _position(op, trace, _without_nan(trace, a, _WORST[op]), axis, keepdims=keepdims)
    found = _truth(np.logical_or, trace, ~np.isnan(array_of(trace, a)), axis, keepdims=keepdims)
    return ops.check(position, found, f"nanarg{op.text} has no answer for a slice that is all NaN")


def _without_nan(trace: Trace, a: Any, fill: float) -> Any:
    x = array_of(trace, a)
    return np.where(np.isnan(x), fill, x) if is_float(x) else x


def _skipping_nan(converter: Callable[..., Value], ufunc: np.ufunc) -> Callable[..., Value]:
    plain = functools.partial(converter, ufunc)

    @functools.wraps(plain)
    def convert(trace: Trace, a: Any, *args: Any, **kwargs: Any) -> Value:
        return plain(trace, _without_nan(trace, a, ufunc.identity), *args, **kwargs)

    return convert


def fusing_selections(
    converter: Callable[..., Value], extreme: np.ufunc | None = None
) -> Callable[..., Value]:
    """A reduction that treats `x[mask]` as `x` with `where=mask`, so that nothing is packed.

    `extreme` is its ufunc, if that has no identity.
    """

    @functools.wraps(converter)
    def convert(trace: Trace, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Value:
        value, is_plain = trace.value(a), {"where", "mean", "initial"}.isdisjoint(kwargs)
        axes = chosen_axes(value, axis) if is_plain and any(map(is_run_time, value.shape)) else ()
        for k in axes:
            if (found := ops.uncompressed(value, k)) is None:
                continue
            added = len(found.whole.shape) - len(value.shape)
            over = (*(n + added * (n > k) for n in axes), *range(k + 1, k + 1 + added))
            if added < 0 or (extreme and value.dtype.kind == "c"):
                break
            keeps = kwargs.pop("keepdims", False)
            kwargs["where"] = array_of(trace, found.mask)
            if extreme:
                _require_elements(value, tuple(n for n in axes if n != k), extreme.__name__)
                kwargs["initial"] = _loser(extreme, value.dtype)
            result = converter(trace, array_of(trace, found.whole), over, *args, **kwargs)
            if extreme:
                problem = f"{extreme.__name__} of an empty axis has no value"
                result = ops.check(result, trace.value(np.any(kwargs["where"])), problem)
            return ops.expand_dims(result, axes) if keeps else result
        return converter(trace, a, axis, *args, **kwargs)

    return convert


def _loser(ufunc: np.ufunc, dtype: DType) -> Any:
    """What a minimum or a maximum never prefers to another element."""
    is_least = _FOLDS[ufunc] is Op.MIN
    if dtype.kind == "f":
        return math.nan if ufunc in (np.fmin, np.fmax) else math.inf if is_least else -math.inf
    return is_least if dtype is DType.BOOL else ops.finite_range(dtype)[is_least]


def _method(converter: Callable[..., Value], ufunc: np.ufunc) -> Callable[..., Value]:
    """NumPy passes a method all but its array by keyword, and its default axis is 0."""
    return functools.partial(converter, ufunc, axis=0)


CONVERTERS: Converters = {
    **{f"{ufunc.__name__}.reduce": _method(_reduce, ufunc) for ufunc in _FOLDS},
    **{f"{ufunc.__name__}.reduceat": _method(_reduce_segments, ufunc) for ufunc in _FOLDS},
    **{f"{ufunc.__name__}.accumulate": _method(_scan, ufunc) for ufunc in _FOLDS},
    **{
        name: fusing_selections(
            functools.partial(converter, ufunc), ufunc if converter is _extreme else None
        )
        for names, converter, ufunc in (
            ("sum", _reduce, np.add),
            ("prod", _reduce, np.multiply),
            ("any", _truth, np.logical_or),
            ("all", _truth, np.logical_and),
            ("min amin", _extreme, np.minimum),
            ("max amax", _extreme, np.maximum),
            ("nanmin", _extreme, np.fmin),
            ("nanmax", _extreme, np.fmax),
        )
        for name in names.split()
    },
    "cumsum": functools.partial(_scan, np.add),
    "cumprod": functools.partial(_scan, np.multiply),
    "cumulative_sum": functools.partial(_cumulative, np.add),
    "cumulative_prod": functools.partial(_cumulative, np.multiply),
    **{f"arg{op.text}": functools.partial(_position, op) for op in _WORST},
    **{f"nanarg{op.text}": functools.partial(_nan_position, op) for op in _WORST},
    "nansum": _skipping_nan(_reduce, np.add),
    "nanprod": _skipping_nan(_reduce, np.multiply),
    "nancumsum": _skipping_nan(_scan, np.add),
    "nancumprod": _skipping_nan(_scan, np.multiply),
}
