"""Apply a NumPy function to tracers: by its converter, or by NumPy if the operands are known."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from treadle import InputError, UnsupportedError
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._dispatch import _indexing
from treadle.plugins.numpy._dispatch._numpy_errors import trace_operation
from treadle.plugins.numpy._functions._sized_by_data import SIZED_BY_DATA
from treadle.plugins.numpy._nesting import leaves_of, map_leaves
from treadle.plugins.numpy._tracer._array import SMALL, TracedArray
from treadle.plugins.numpy._tracer._base import Trace, Tracer, tracers_in
from treadle.plugins.numpy._tracer._converter_calls import (
    VIEWS,
    Keywords,
    call,
    call_bound,
    signature_of,
)
from treadle.plugins.numpy._tracer._eager_calls import call_eagerly
from treadle.plugins.numpy._tracer._foreign import has_own_rules, is_proxy, unwrapped
from treadle.plugins.numpy._tracer._series import apply_function, apply_ufunc, has_series

_ACCUMULATING = (np.add, np.multiply, np.logaddexp)
# On a scalar, these operators report an overflow of integers, though their ufuncs do not.
_REPORT_OVERFLOW = {"add": "add", "sub": "subtract", "mul": "multiply", "neg": "neg", "abs": "abs"}
_OF_PYTHON_COMPLEX = ("add", "sub", "mul", "truediv", "pow")
# Converters take no `out`, so one that is given by position becomes a keyword.
_PLACE_OF_OUT = {
    **dict.fromkeys("all amax amin any argmax argmin around dot max min outer round".split(), 2),
    **dict.fromkeys("clip cumprod cumsum mean prod std sum take var".split(), 3),
}
_NO_VALUE = vars(np)["_NoValue"]  # the default that NumPy's own wrappers pass on


def _name(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}".removeprefix("numpy.")


def has_converter(trace: Trace, function: Any) -> bool:
    return _name(function) in trace._converters or _name(function) in _indexing.WRITERS


def call_function(trace: Trace, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    args, kwargs = map_leaves(unwrapped, (tuple(args), dict(kwargs)))
    if has_series(args, kwargs):
        return apply_function(function, args, kwargs)
    build = functools.partial(_call_function, trace, function, args, kwargs)
    return trace_operation(trace, _name(function), function, args, kwargs, build)


def _call_function(trace: Trace, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    if (name := _name(function)) in _indexing.WRITERS:
        return call_bound(name, _indexing.WRITERS[name], args, kwargs)
    if name == "where" and len(args) == 1:
        name, function = "nonzero", np.nonzero
    if name in _PLACE_OF_OUT and len(args) > (place := _PLACE_OF_OUT[name]):
        later = (
            ("out", "ddof", "keepdims") if name.endswith(("var", "std")) else ("out", "keepdims")
        )
        if len(args) <= place + len(later):
            args, kwargs = args[:place], {**dict(zip(later, args[place:], strict=False)), **kwargs}
    kwargs = {key: value for key, value in kwargs.items() if value is not _NO_VALUE}
    if name == "astype" and not kwargs.pop("copy", True) and args[1:] == (args[0].dtype,):
        return args[0]
    if name == "linalg.matrix_power":
        power = args[1] if len(args) > 1 else kwargs.get("n")
        if type(power) is int and power == 1:
            return args[0]  # NumPy makes no copy
    out = kwargs.pop("out", None)
    return _call_into(trace, name, function, args, kwargs, out)


def call_operator(trace: Trace, name: str, form: str, array: Any, others: Any) -> Any:
    """An operator of a traced array. `form` is "r" if it is reflected, and "i" if in place."""
    call_its_ufunc = getattr(NDArrayOperatorsMixin, f"__{form}{name}__")
    function = getattr(operator, f"__i{name}__" if form == "i" else f"__{name}__")
    operands = (*others, array) if form == "r" else (array, *others)
    if others and not isinstance(other := others[0], Tracer) and has_own_rules(other):
        # `array * matrix` is the matrix's product, for example, and not `np.multiply`.
        if not is_proxy(other):
            if not array._is_known():
                raise UnsupportedError(_advice.own_rules(type(other)))
            return call_eagerly(trace, function, operands, {})
        kind = other.__class__
        defers = not hasattr(kind, "__array_ufunc__") and getattr(kind, "__array_priority__", 0) > 0
        return NotImplemented if defers else call_its_ufunc(array, other)
    kinds = [] if trace._is_in_operation else [operand.__class__ for operand in operands]
    if name in _OF_PYTHON_COMPLEX and kinds == [complex, np.float64]:
        # `np.float64` is a `float` to Python's complex numbers, so they do the work.
        left, right = operands
        is_traced = isinstance(right, Tracer)
        return function(left, trace._to_python(right, float) if is_traced else float(right))
    if array._scalar and name in _REPORT_OVERFLOW and (others or array.dtype.kind in "iu"):
        build = functools.partial(call_its_ufunc, array, *others)
        return trace_operation(trace, _REPORT_OVERFLOW[name], function, operands, {}, build)
    return call_its_ufunc(array, *others)


def call_ufunc(trace: Trace, ufunc: np.ufunc, method: str, args: Any, kwargs: Any) -> Any:
    args = tuple(map(unwrapped, args))
    if has_series(args, kwargs):
        return apply_ufunc(ufunc, method, args, kwargs)
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if name == "i0":  # SciPy's. NumPy's function of that name has other dtypes.
        name = "special.i0"
    # `scalar += 1` arrives as a write, which NumPy could not make.
    rebinds = any(getattr(out, "_scalar", False) for out in kwargs.get("out", ()))
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    build = functools.partial(_call_ufunc, trace, ufunc, method, name, function, args, dict(kwargs))
    return trace_operation(trace, name, function, args, {} if rebinds else kwargs, build)


def _call_ufunc(
    trace: Trace, ufunc: np.ufunc, method: str, name: str, function: Any, args: Any, kwargs: Any
) -> Any:
    if method == "at":
        return _indexing.apply_at(ufunc, *args)
    outs = kwargs.pop("out", None)
    where = kwargs.pop("where", True) if method == "__call__" and outs else True
    if outs and method in ("reduce", "accumulate") and ufunc in _ACCUMULATING:
        return _call_into(trace, name, function, args, kwargs, outs[0])
    result = _call(trace, name, function, _masked_operands(trace, ufunc, args, where), kwargs)
    if outs is None:
        return result
    casting = kwargs.get("casting", "same_kind")
    if len(outs) > 1:
        return tuple(_write_out(*pair, where, casting) for pair in zip(result, outs, strict=True))
    return _write_out(result, outs[0], where, casting)


def _masked_operands(
    trace: Trace, ufunc: np.ufunc, operands: Sequence[Any], mask: Any
) -> list[Any]:
    """Operands on which the ufunc cannot fail outside the mask. Only a power of integers could."""
    if ufunc is not np.power or mask is True:
        return list(operands)
    base, exponent = operands
    if np.dtype(trace.dtype(base)).kind not in "biu":
        return [base, exponent]
    if (kind := trace.dtype(exponent)) is int and not (type(exponent) is int and exponent >= 0):
        kind = np.result_type(trace.dtype(base), 0)
        exponent = TracedArray(trace, trace.value(exponent, kind))
    if isinstance(kind, type) or kind.kind != "i":
        return [base, exponent]
    return [base, np.where(mask, exponent, kind.type(0))]


def _call_into(
    trace: Trace, name: str, function: Any, args: Sequence[Any], kwargs: Keywords, out: Any
) -> Any:
    """A function that takes a dtype, and is given none, computes in that of a wider `out`."""
    result = _call(trace, name, function, args, kwargs)
    if not isinstance(out, TracedArray) or name not in trace._converters:
        return _write_out(result, out)
    if out.ndim != np.ndim(result):
        raise InputError(f"'out' has rank {out.ndim}, and the result of {name} {np.ndim(result)}")
    narrow, signature = trace.dtype(result), signature_of(trace._converters[name])
    becomes_float = out.dtype.kind == "f" and np.dtype(narrow).kind != "f"
    is_wider = np.can_cast(narrow, out.dtype) or becomes_float
    if is_wider and narrow != out.dtype and "dtype" in signature.parameters:
        bound = signature.bind_partial(trace, *args)
        if "dtype" not in bound.arguments and kwargs.get("dtype") is None:
            wide = np.result_type(narrow, out.dtype)
            result = _call(trace, name, function, args, {**kwargs, "dtype": wide})
    return _write_out(result, out)


def _write_out(result: Any, out: Any, where: Any = True, casting: str = "same_kind") -> Any:
    # `scalar += 1` arrives as a write, and only rebinds the name.
    if out is None or (isinstance(out, TracedArray) and out._scalar):
        return result
    if np.ndim(result) > np.ndim(out):  # an assignment would drop leading axes of extent 1
        raise InputError(f"a result of rank {np.ndim(result)} does not fit rank {np.ndim(out)}")
    _indexing.copy_to(out, result, casting, where)
    return out


def _call(trace: Trace, name: str, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    given = (tuple(args), dict(kwargs))
    tracers = tracers_in(given)
    if name not in VIEWS and tracers and all(map(_is_small_constant, tracers)):
        return call_eagerly(trace, function, *given)
    if name in SIZED_BY_DATA and all(leaf._is_known() for leaf in tracers):
        return call_eagerly(trace, function, *given)  # so that Python knows the result's length
    try:
        return call(trace, name, *args, **kwargs)
    except UnsupportedError:
        known = [leaf._is_known() for leaf in tracers]
        follows_layout = name in ("ravel", "reshape") and any(
            isinstance(leaf, str) and leaf in "KA" for leaf in leaves_of(given)
        )
        if not any(known) or follows_layout:
            raise
        if name not in trace._converters and not all(known):
            raise
    # The converter may need the contents of an operand, such as the widths of a padding.
    first = 1 if name in VIEWS or all(known) else 0
    rest, kwargs = map_leaves(_concrete_if_known, (given[0][first:], given[1]))
    try:
        return call(trace, name, *args[:first], *rest, **kwargs)
    except UnsupportedError:
        if not all(known):
            raise
    return call_eagerly(trace, function, *given)


def _concrete_if_known(leaf: Any) -> Any:
    return leaf._concrete() if isinstance(leaf, Tracer) and leaf._is_known() else leaf


def _is_small_constant(leaf: Tracer) -> bool:
    return (
        isinstance(leaf, TracedArray)
        and leaf._memory.root.constant is not None
        and isinstance(size := leaf._memory._value.type.size, int)
        and size <= SMALL
    )
