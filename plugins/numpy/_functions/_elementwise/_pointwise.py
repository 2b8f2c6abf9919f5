"""NumPy's elementwise functions that are not ufuncs."""

import functools
from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import DType, Op, Value, is_equal, is_run_time, minimum
from treadle.plugins.numpy._functions._operands import (
    Converters,
    array_of,
    cast_to,
    common_dtype,
    inexact,
    is_float,
    is_sequence,
    need_option,
    promoted,
    whole,
)
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._scalars._array_items import PythonNumber
from treadle.plugins.numpy._tracer._sizes import from_index


def _where(trace: Trace, condition: Any, x: Any, y: Any, /) -> Value:
    dtype = common_dtype(trace, x, y)
    choices = cast_to(trace, x, dtype), cast_to(trace, y, dtype)
    return ops.where(trace.value(condition, np.bool_), *choices)


def _select(trace: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Value:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise InputError("select needs one choice for each condition, and at least one")
    dtype = common_dtype(trace, *choicelist, default)
    result = cast_to(trace, default, dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        if (test := trace.value(condition)).dtype is not DType.BOOL:
            raise InputError(f"the conditions of select must be boolean, not {test.dtype}")
        result = ops.where(test, cast_to(trace, choice, dtype), result)
    return result


def _piecewise(trace: Trace, x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    at = array_of(trace, x)
    is_one = not is_sequence(condlist) or (at.ndim and not np.ndim(condlist[0]))
    masks = [array_of(trace, each, np.bool_) for each in ([condlist] if is_one else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~functools.reduce(np.logical_or, masks))
    if len(funclist) != len(masks):
        raise InputError("piecewise takes a function for each condition, and at most one more")
    result = np.zeros_like(at)
    for mask, piece in zip(masks, funclist, strict=True):
        result[mask] = piece(at[mask], *args, **kw) if callable(piece) else piece
    return result


def _choose(trace: Trace, a: Any, choices: Any, *, mode: str = "raise") -> Value:
    options, dtype = list(choices), common_dtype(trace, *choices)
    which = bounded(trace, a, len(options), mode)
    if mode == "raise":
        inside = ops.bitwise_and(ops.less_equal(0, which), ops.less(which, len(options)))
        message = f"an index of choose is out of range: it must be from 0 to {len(options) - 1}"
        which = ops.check(which, inside, message)
    result = cast_to(trace, options[0], dtype)
    for number, option in enumerate(options):
        result = ops.where(ops.equal(which, number), cast_to(trace, option, dtype), result)
    return result


def bounded(trace: Trace, indices: Any, length: Any, mode: str) -> Value:
    """Indices as int64, brought into range unless the mode is `raise`."""
    need_option("mode", mode, "raise", "wrap", "clip")
    if is_float(places := array_of(trace, indices)) and places.size != 0:
        raise InputError(f"an index must be an integer, not {places.dtype}")
    places = array_of(trace, places, np.int64)
    if mode != "raise":
        places = places % length if mode == "wrap" else np.clip(places, 0, length - 1)
    return trace.value(places)


def _clip(
    trace: Trace,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Value:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise InputError("clip takes a_min and a_max, or min and max, but not both")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = array_of(trace, a)
    if a.dtype.kind in "iu":  # a Python int beyond the dtype's range limits nothing
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    limits = {op: limit for op, limit in ((Op.MAX, low), (Op.MIN, high)) if limit is not None}
    dtype = common_dtype(trace, a, *limits.values())
    if len(limits) == 2 and np.dtype(dtype).name == "bfloat16":  # NumPy may have no loop for it
        dtype = np.clip(*np.zeros((3, 1), dtype)).dtype
    result = trace.value(a, dtype)
    for op, limit in limits.items():
        result = ops.ufunc(op, result, trace.value(limit, dtype))
    return result


def _round(trace: Trace, a: Any, decimals: int = 0) -> Any:
    x, places = array_of(trace, a), whole(decimals, "decimals")
    if x.dtype.kind in "iu" and places >= 0:
        return trace.value(x)
    if places == 0:
        return np.rint(x)
    if x.dtype.kind == "b":
        raise InputError("booleans cannot be rounded to decimals")
    real, scale = inexact(trace, x), float(f"1e{abs(places)}")
    rounded = np.rint(real * scale) / scale if places > 0 else np.rint(real / scale) * scale
    return trace.value(rounded, x.dtype)


def _isclose(
    trace: Trace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    x, y = (v if isinstance(trace.dtype(v), type) else array_of(trace, v) for v in (a, b))
    y = y * 1.0
    close = ((abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y)) | np.equal(x, y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


def _allclose(
    trace: Trace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    return _python_bool(trace, np.all(_isclose(trace, a, b, rtol, atol, equal_nan)))


def _array_equal(trace: Trace, a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    x, y = array_of(trace, a1), array_of(trace, a2)
    pairs = list(zip(trace.value(x).shape, trace.value(y).shape, strict=False))
    if x.ndim != y.ndim or not all(is_run_time(m - n) or is_equal(m, n) for m, n in pairs):
        return False
    fits = [np.equal(from_index(trace, m - n), 0) for m, n in pairs if is_run_time(m - n)]
    shared = [minimum(m, n) if is_run_time(m - n) else m for m, n in pairs]
    x, y = (array_of(trace, ops.view(trace.value(v), shared, lambda at: at)) for v in (x, y))
    equal = (x == y) | (np.isnan(x) & np.isnan(y)) if equal_nan else x == y
    return _python_bool(trace, functools.reduce(np.logical_and, fits, np.all(equal)))


def _python_bool(trace: Trace, answer: Any) -> PythonNumber:
    return PythonNumber(trace, trace.value(answer), scalar=True)


def _nan_to_num(
    trace: Trace, x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Value:
    need_option("copy", copy, True)
    result = trace.value(x)
    if result.dtype.kind == "c":
        fills = nan, posinf, neginf
        return ops.on_parts(lambda p: _nan_to_num(trace, array_of(trace, p), copy, *fills), result)
    if is_float(x := array_of(trace, x)):
        largest = ops.finite_range(result.dtype)[1]
        for test, fill in (
            (np.isnan(x), nan),
            (x == np.inf, largest if posinf is None else posinf),
            (x == -np.inf, -largest if neginf is None else neginf),
        ):
            result = ops.where(trace.value(test), trace.value(fill, x.dtype), result)
    return result


def _is_infinity(trace: Trace, x: Any, infinity: float) -> Any:
    if (x := array_of(trace, x)).dtype.kind == "c":
        raise InputError("a complex infinity is neither positive nor negative")
    return x == infinity


def _sinc(trace: Trace, x: Any) -> Any:
    angle = np.pi * array_of(trace, x)
    return np.where(angle == 0, 1, np.sin(angle) / angle)[()]


def _isin(
    trace: Trace,
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,  # a hint, which changes no answer
    invert: bool = False,
) -> Any:
    tests = np.ravel(array_of(trace, test_elements))
    keys = array_of(trace, element)
    dtype = np.result_type(keys.dtype, tests.dtype)
    if dtype.kind == "c":
        found = np.any(keys[..., None] == tests, -1)
    elif dtype.kind == "f" and not (is_float(keys) or is_float(tests)):
        # No type holds both uint64 and a signed one, but all that they share fits in an int64.
        signed = keys.astype(np.int64)
        found = np.isin(signed, tests.astype(np.int64)) & (signed >= 0)
    else:
        found = array_of(trace, ops.is_in(trace.value(keys, dtype), trace.value(tests, dtype)))
    return ~found if invert else found


def _copy(trace: Trace, a: Any, order: str = "K") -> Any:
    return trace.value(a) if order == "K" else array_of(trace, a).copy(order)


def _astype(
    trace: Trace, x: Any, dtype: Any, *, casting: str = "unsafe", copy: bool = True
) -> Value:
    return promoted(trace, [x], dtype, casting)[0]


def _result_type(trace: Trace, *operands: Any) -> np.dtype[Any]:
    """Beside arrays and numbers, it takes dtypes and their names."""
    arrays = (np.empty(0, x) if isinstance(x, np.dtype | type | str) else x for x in operands)
    return common_dtype(trace, *arrays)


CONVERTERS: Converters = {
    "where": _where,
    "select": _select,
    "piecewise": _piecewise,
    "choose": _choose,
    "clip": _clip,
    **dict.fromkeys(("round", "around"), _round),
    "fix": lambda trace, x: np.trunc(array_of(trace, x)),
    "isclose": _isclose,
    "allclose": _allclose,
    "array_equal": _array_equal,
    "isposinf": lambda trace, x: _is_infinity(trace, x, np.inf),
    "isneginf": lambda trace, x: _is_infinity(trace, x, -np.inf),
    "isin": _isin,
    "nan_to_num": _nan_to_num,
    "sinc": _sinc,
    "astype": _astype,
    "copy": _copy,
    "result_type": _result_type,
}
