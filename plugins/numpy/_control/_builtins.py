"""Python's `min`, `max`, `sum`, `any` and `all`, and the functions of `math`, on traced numbers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import Op, maximum, minimum
from treadle.plugins.numpy._control._branches import negated, truth
from treadle.plugins.numpy._control._lists import GrownList
from treadle.plugins.numpy._control._state._forms import is_number
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace, Tracer, peeked, tracers_in
from treadle.plugins.numpy._tracer._scalars._array_items import (
    PythonNumber,
    checked_number,
    to_python,
)
from treadle.plugins.numpy._tracer._scalars._mixed import MixedNumber, select
from treadle.plugins.numpy._tracer._sizes import SymbolicInt, as_index, from_index

_SAME_NAME = (
    "sqrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh fabs cbrt copysign fmod"
)
_FLOATS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): getattr(np, name) for name in f"{_SAME_NAME} degrees radians".split()},
    **{
        getattr(math, f"a{name}"): getattr(np, f"arc{name}")
        for name in "sin cos tan tan2 sinh cosh tanh".split()
    },
    math.pow: np.power,
    math.log: lambda x, *base: np.log(x) / np.log(*base) if base else np.log(x),
    math.hypot: lambda *sides: functools.reduce(np.hypot, sides, 0.0),
    math.erf: lambda x: TracedArray(x._trace, ops.elementwise(Op.ERF, x._value), scalar=True),
}
_TESTS = {math.isnan: np.isnan, math.isinf: np.isinf, math.isfinite: np.isfinite}
_ROUNDINGS = {math.floor: np.floor, math.ceil: np.ceil, math.trunc: np.trunc, round: np.rint}
ON_NUMBERS = (*_FLOATS, *_TESTS, *_ROUNDINGS, math.gcd, math.isqrt)
"""The functions that `call_math` takes."""
FOLDS = (min, max, sum, any, all)


def is_data(operand: Any) -> bool:
    return isinstance(operand, Tracer) and not operand._is_known()


def call_math(trace: Trace, function: Any, *args: Any) -> Any:
    """Where Python would raise an error, the program has a run-time check."""
    if function in _ROUNDINGS and type(args[0]) is MixedNumber:
        return args[0]._by_kind(functools.partial(call_math, trace, function))
    if trace._is_exact:
        return function(*(peeked(arg, "Python needs the value of a number") for arg in args))
    function(*(2 if arg.__class__ is np.ndarray else arg.__class__(2) for arg in args))
    with trace._operation():
        if function in (math.gcd, math.isqrt):
            return _on_ints(trace, function, args)
        if function in _ROUNDINGS and np.dtype(trace.dtype(args[0])).kind in "biu":
            return to_python(TracedArray(trace, trace.value(args[0]), scalar=True), int)
        floats: list[Any] = [_float(trace, arg) for arg in args]
        if function in _TESTS:
            return checked_number(trace, _TESTS[function](*floats)._value, [])
        result = (_ROUNDINGS.get(function) or _FLOATS[function])(*floats)
        is_inherited = functools.reduce(operator.or_, [np.isnan(x) for x in floats])
        for x in floats:
            is_inherited = is_inherited | (np.isinf(x) & np.isinf(result))
        holds = np.isfinite(result) | is_inherited
    if function in _ROUNDINGS:
        return to_python(result, int)
    problem = f"math.{function.__name__} overflows, or is not defined for its operand"
    return checked_number(trace, result._value, [(holds, problem, ValueError)])


def _float(trace: Trace, number: Any) -> Any:
    number = to_python(number, float) if type(number) is TracedArray else number
    return TracedArray(trace, trace.value(number, float), scalar=True)


def _on_ints(trace: Trace, function: Any, args: Sequence[Any]) -> Any:
    ints: list[Any] = [TracedArray(trace, trace.value(x, np.int64), scalar=True) for x in args]
    if function is math.gcd:
        result: Any = functools.reduce(np.gcd, ints, np.int64(0))
        return checked_number(trace, result._value, [(result >= 0, "gcd overflows", ValueError)])
    (number,) = ints
    root = np.minimum(np.sqrt(np.maximum(number, 0)).astype(np.int64), math.isqrt(2**63 - 1))
    root = root - (root * root > number)  # a float may round a number up to the next square
    return checked_number(trace, root._value, [(number >= 0, "isqrt of a negative", ValueError)])


def extreme(function: Any, items: Sequence[Any], keys: Sequence[Any] | None = None) -> Any:
    """`min` or `max`. As in Python, an item takes the lead only if it is strictly better."""
    tracers = [item for item in items if isinstance(item, Tracer)]
    if keys is None and tracers and {*map(type, items)} <= {int, SymbolicInt}:
        index = functools.reduce(minimum if function is min else maximum, map(as_index, items))
        return from_index(tracers[0]._trace, index)
    is_better = functools.partial(_precedes, operator.lt if function is min else operator.gt)
    best, best_key = items[0], (keys or items)[0]
    for item, key in zip(items[1:], (keys or items)[1:], strict=True):
        if type(test := truth(is_better(key, best_key))) is not PythonNumber:
            best, best_key = (item, key) if test else (best, best_key)
        else:
            best = _either(test, item, best)
            best_key = _either(test, key, best_key) if keys else best
    return best


def _precedes(order: Any, first: Any, second: Any) -> Any:
    """Tuples compare by their first items that differ."""
    if type(first) is not tuple or type(second) is not tuple or not tracers_in((first, second)):
        return order(first, second)
    result = order(len(first), len(second))
    for a, b in reversed(list(zip(first, second, strict=False))):
        is_equal = truth(a == b)
        result = (is_equal & result) | (negated(is_equal) & truth(_precedes(order, a, b)))
    return result


def _either(test: PythonNumber, then: Any, otherwise: Any) -> Any:
    if type(then) is type(otherwise) is tuple and len(then) == len(otherwise):
        return tuple(_either(test, *pair) for pair in zip(then, otherwise, strict=True))
    pair = [then, otherwise]
    for k, array in enumerate(pair):
        if type(array) is TracedArray and not (array.ndim or array._scalar):
            array._memory.root.refusal = "a write would show in the result of min or max"
            pair[k] = array[()]
    if not all(map(is_number, pair)):
        raise UnsupportedError("min and max compile for numbers, and for tuples of them")
    return select(test._trace, test._value, *pair)


def call_fold(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One of `FOLDS`."""
    if not args:
        return function(*args, **kwargs)
    first = args[0]
    is_alone = len(args) == 1 or function is sum
    is_array = is_alone and type(first) is TracedArray and is_data(first) and first.ndim
    if is_array and (function is sum or (first.ndim == 1 and not kwargs)):
        return _fold_array(function, first, *args[1:], **kwargs)
    if function in (any, all) and type(first) in (list, tuple) and any(map(is_data, first)):
        return functools.reduce(
            operator.or_ if function is any else operator.and_, map(truth, first)
        )
    if function not in (min, max) or not kwargs.keys() <= {"key", "default"}:
        return function(*args, **kwargs)
    items, key = list(first if is_alone else args), kwargs.get("key")
    if items and key is not None:
        return extreme(function, items, [key(item) for item in items])
    if any(map(is_data, tracers_in(items))):
        return extreme(function, items)
    return function(items, **kwargs) if is_alone else function(*args, **kwargs)


def _fold_array(function: Any, array: Any, start: Any = 0) -> Any:
    if function in (any, all):
        return truth(getattr(array, function.__name__)())
    if function is sum:
        kind = array._trace.dtype(start)
        dtype = np.result_type(array.dtype, kind() if isinstance(kind, type) else kind)
        return start + np.add.reduce(array, 0, dtype)
    if array.dtype.kind in "biu":
        return getattr(array, function.__name__)()
    # No comparison with a NaN holds, so one counts only if it comes first.
    found = np.where(np.isnan(array), array[:1], array)
    return found[getattr(found, f"arg{function.__name__}")()]


def call_on_list(function: Any, call: Any, items: GrownList, /, *args: Any, **kwargs: Any) -> Any:
    """One of NumPy's functions, which `call` applies to the array of the list's items."""
    dtype = kwargs.get("dtype", args[0] if args and function in (np.array, np.asarray) else None)
    array = items._as_array(has_dtype=dtype is not None)
    if function in (np.stack, np.concatenate, np.vstack, np.hstack, np.column_stack):
        items._require(items._count > 0, "there are no arrays to join")
    if function in (np.vstack, np.hstack, np.column_stack, np.dstack):
        rank = array.ndim - 1
        if args or kwargs or function is np.dstack or (function is np.column_stack and rank != 1):
            items._refuse()
        if function is np.column_stack:
            return array.T.copy()
        if rank < (2 if function is np.vstack else 1):
            return array[:, None] if function is np.vstack and not rank else array
        function, args = np.concatenate, (int(function is np.hstack and rank > 1),)
    if function not in (np.stack, np.concatenate):
        return call(function, array, *args, **kwargs)
    if len(args) + len(kwargs) > 1 or kwargs.keys() - {"axis"}:
        items._refuse()
    axis = next(iter((*args, *kwargs.values())), 0)
    if function is np.stack:
        return np.moveaxis(array, 0, axis).copy()
    axis = ops.normalise_axis(axis, array.ndim - 1)
    shape = list(array.shape[1:])
    shape[axis] *= array.shape[0]
    return np.moveaxis(array, 0, axis).copy().reshape(shape)
