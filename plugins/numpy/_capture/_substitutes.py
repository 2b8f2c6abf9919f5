"""Versions of NumPy's and Python's functions that take tracers, and that only a trace sees."""

from __future__ import annotations

import builtins
import contextlib
import copy
import functools
import inspect
import math
import operator
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from treadle import TreadleError, UnsupportedError
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._capture._blame import library_failure
from treadle.plugins.numpy._capture._hooks import hooked
from treadle.plugins.numpy._capture._identity import (
    TypeFunction,
    get_attribute,
    has_attribute,
    is_instance,
)
from treadle.plugins.numpy._capture._proxies import call_super
from treadle.plugins.numpy._control._along_axis import apply_along_axis
from treadle.plugins.numpy._control._branches import truth
from treadle.plugins.numpy._control._builtins import (
    FOLDS,
    ON_NUMBERS,
    call_fold,
    call_math,
    call_on_list,
    is_data,
)
from treadle.plugins.numpy._control._lists import GrownList
from treadle.plugins.numpy._control._statements import fold_list
from treadle.plugins.numpy._dispatch._calls import call_function, has_converter
from treadle.plugins.numpy._functions._creation import convert_scalar
from treadle.plugins.numpy._functions._elementwise._scipy import (
    formula_for,
    numpy_transform_for,
    without_hints,
)
from treadle.plugins.numpy._functions._grids import CREATORS
from treadle.plugins.numpy._functions._subscripts import BUILDERS, Builder
from treadle.plugins.numpy._introspection._frames import is_stdlib
from treadle.plugins.numpy._introspection._origins import (
    Origin,
    has_fixed_defaults,
    is_record,
    name_of,
)
from treadle.plugins.numpy._nesting import leaves_of, map_leaves
from treadle.plugins.numpy._tracer._array import TracedArray, lift
from treadle.plugins.numpy._tracer._base import Trace, Tracer, holds_tracer, tracers_in
from treadle.plugins.numpy._tracer._converter_calls import call_bound
from treadle.plugins.numpy._tracer._deferred import Deferred
from treadle.plugins.numpy._tracer._eager_calls import call_eagerly
from treadle.plugins.numpy._tracer._floats import RuntimeFloat, fallible, on_host
from treadle.plugins.numpy._tracer._foreign import unwrapped
from treadle.plugins.numpy._tracer._scalars._array_items import to_python
from treadle.plugins.numpy._tracer._scalars._complex_numbers import CMATH, call_cmath, make_complex
from treadle.plugins.numpy._tracer._scalars._mixed import MixedNumber
from treadle.plugins.numpy._tracer._series import values_of
from treadle.plugins.numpy._tracer._sizes import SymbolicInt

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture

_ASK_FOR_DTYPES = (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.common_type)
_NOT_FLOAT = frozenset(
    "ceil comb factorial floor frexp gcd isclose isfinite isinf isnan isqrt lcm modf perm prod"
    " round sumprod trunc".split()
)


def for_value(capture: Capture, value: Any, origin: Origin) -> Any:
    """What a trace gets for something that is not the user's own."""
    trace, name = capture.trace, name_of(value)
    if value is type:
        return TypeFunction(capture)
    if value is warnings.catch_warnings:
        trace._records_warnings = True
    if isinstance(value, type):
        is_safe = origin in (Origin.NUMPY, Origin.PURE) or (
            is_record(value) and issubclass(value, tuple) and has_fixed_defaults(value)
        )
        return value if is_safe else capture.pass_through(value)
    if origin is Origin.NUMPY and callable(value):
        if hasattr(getattr(value, "__self__", None), "nin"):  # a ufunc's method dispatches itself
            return value
        return _while_tracing(capture, value, functools.partial(_call_numpy, trace, value))
    if origin is Origin.PURE:
        for real, substitute in _BUILTINS:
            if value is real:
                return _Substitute(real, substitute)
        if any(value is function for function in CMATH):
            return _while_tracing(capture, value, functools.partial(call_cmath, trace, value))
        if value is operator.is_:
            return _Substitute(value, capture.identities.same)
        if value is operator.is_not:
            return _Substitute(value, lambda a, b: not capture.identities.same(a, b))
        if any(value is fold for fold in FOLDS):
            on_numbers = functools.partial(_on_numbers, trace, value)
            return _while_tracing(capture, value, functools.partial(_fold, value, on_numbers))
        if value is round or (callable(value) and vars(math).get(name) is value):
            return _while_tracing(capture, value, functools.partial(_on_numbers, trace, value))
    if any(value is builder for builder in BUILDERS):
        return Builder(trace, value)
    if origin in (Origin.NUMPY, Origin.PURE):
        return value
    if numpy_transform_for(value):
        return for_library(capture, value, value)
    capture.pass_through(value)
    if value is globals:
        return functools.partial(_globals, capture)
    if value is id:
        return _Substitute(id, capture.identities.id_of)
    if value is eval or value is exec:
        return functools.partial(_run_text, capture, value)
    if _is_generator(value):
        return capture.pair(value, _Generator(capture, value))
    module = getattr(value, "__module__", None) or type(getattr(value, "__self__", 0)).__module__
    if inspect.isroutine(value) and not is_stdlib(module):
        return for_library(capture, value, _no_draw if "numpy.random" in module else value)
    return value


class _Substitute:
    """A substitute for a function that is not written in Python. Inspection sees the real one."""

    def __init__(self, real: Any, substitute: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real, updated=())
        self._real, self._substitute = real, substitute

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._substitute(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __deepcopy__(self, memo: object) -> _Substitute:
        return self

    def __copy__(self) -> _Substitute:
        return self

    def __repr__(self) -> str:
        return repr(self._real)


def _length(sized: Any, /) -> Any:
    if type(sized) is GrownList:
        return sized._length()
    return sized.shape[0] if type(sized) is TracedArray and sized.ndim else len(sized)


_BUILTINS = (
    (len, _length),
    (hasattr, has_attribute),
    (getattr, get_attribute),
    (isinstance, is_instance),
)


def _globals(capture: Capture) -> Any:
    scope = sys._getframe(1).f_globals
    return capture.pass_through(getattr(scope, "real", scope))


def _run_text(capture: Capture, run: Any, source: Any, /, *scopes: Any, **options: Any) -> Any:
    """`eval` or `exec`. Their code looks past `__missing__`, so it gets its globals in advance."""
    frame = sys._getframe(1)
    given_globals, given_locals = (*scopes, None, None)[:2]
    given_globals = options.pop("globals", given_globals)
    given_locals = options.pop("locals", given_locals)
    if not isinstance(source, types.CodeType):
        source = compile(source.lstrip() if run is eval else source, "<string>", run.__name__)
    scope: Any = frame.f_globals
    if given_globals is None:
        given_locals = dict(frame.f_locals) if given_locals is None else given_locals
    elif run is not eval or (scope := capture.scopes.get(id(given_globals))) is None:
        with _inspecting_builtins(capture, given_globals):
            return run(hooked(source), given_globals, given_locals, **options)
    with scope.preloading(source.co_names):
        return run(hooked(source), scope, given_locals, **options)


@contextlib.contextmanager
def _inspecting_builtins(capture: Capture, namespace: Any) -> Iterator[None]:
    """Code that runs with these globals gets the trace's `type`, `isinstance` and the like."""
    before = namespace.setdefault("__builtins__", vars(builtins))
    given = vars(before) if isinstance(before, types.ModuleType) else before
    inspectors = (type, id, hasattr, getattr, isinstance)
    found = {real.__name__: real for real in inspectors if given.get(real.__name__) is real}
    namespace["__builtins__"] = {**given, **{n: capture.fixed(real) for n, real in found.items()}}
    try:
        yield
    finally:
        namespace["__builtins__"] = before


def _while_tracing(capture: Capture, real: Any, substitute: Callable[..., Any]) -> Any:
    def function(*args: Any, **kwargs: Any) -> Any:
        return (substitute if capture.trace._is_open else real)(*args, **kwargs)

    if inspect.isfunction(real):  # it must bind as a method
        return functools.update_wrapper(function, real, updated=())
    return _Substitute(real, function)


def _call_numpy(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_leaves(unwrapped, (args, kwargs))
    if args and type(args[0]) is GrownList:
        return call_on_list(function, functools.partial(_call_numpy, trace), *args, **kwargs)
    if function in CREATORS and function is not np.full:
        args = map_leaves(values_of, args)
        if type(kwargs.get("copy")).__name__ == "_CopyMode":  # older spellings, as SciPy passes
            kwargs["copy"] = {"ALWAYS": True, "NEVER": False}.get(kwargs["copy"].name)
    tracers = tracers_in((args, kwargs))
    if any(type(leaf) is str and leaf in ("now", "today") for leaf in leaves_of(args)):
        trace._forbid_reuse("it may read the clock")  # as `np.array("now", "M8[s]")` does
    if function in _ASK_FOR_DTYPES:
        return function(*(_example(trace, arg) for arg in args), **kwargs)
    if function is np.apply_along_axis and not all(leaf._is_known() for leaf in tracers):
        return apply_along_axis(trace, *args, **kwargs)
    if creator := CREATORS.get(function):
        if tracers or len(args) + len(kwargs) <= 2:
            return call_bound(function.__name__, creator, (trace, *args), kwargs)
    elif tracers and has_converter(trace, function):
        return call_function(trace, function, args, kwargs)
    elif tracers and not all(
        leaf._is_known() for leaf in tracers if isinstance(values_of(leaf), TracedArray)
    ):
        return function(*args, **kwargs)
    elif any(isinstance(leaf, RuntimeFloat) and not leaf._is_known() for leaf in tracers):
        return map_leaves(functools.partial(lift, trace), function(*args, **kwargs))
    return call_eagerly(trace, function, args, kwargs)


def _example(trace: Trace, operand: Any) -> Any:
    if not isinstance(operand, Tracer):
        return operand
    return kind() if isinstance(kind := trace.dtype(operand), type) else np.zeros((), kind)


def for_library(capture: Capture, real: Any, followed: Callable[..., Any]) -> Any:
    """Another library's function. It may call compiled code, so it gets real arrays if it can."""

    def hand_over(leaf: Any) -> Any:
        return leaf if isinstance(leaf, Tracer) else capture.pass_through(capture.export(leaf))

    def call(*args: Any, **kwargs: Any) -> Any:
        if transform := numpy_transform_for(real):
            args, kwargs = without_hints(*args, **kwargs)
            return _call_numpy(capture.trace, transform, *args, **kwargs)
        if not all(leaf._is_known() for leaf in tracers_in((args, kwargs))):
            if (formula := formula_for(real)) and _accepts(formula, args, kwargs):
                return formula(*args, **kwargs)
            try:
                return followed(*args, **kwargs)
            except UnsupportedError as error:
                if inspect.isfunction(real) and "host_call" not in str(error):
                    error.args = (f"{error} {_advice.WRAP_LIBRARY}",)
                raise
            except (TypeError, RuntimeError, ValueError) as error:
                if inspect.isfunction(real) or isinstance(error, TreadleError):
                    raise  # its traceback tells whether a tracer is to blame
                raise library_failure(name_of(real), error) from error
        capture.pass_through(real)
        args, kwargs = map_leaves(hand_over, (args, kwargs))
        result = call_eagerly(capture.trace, real, args, kwargs)
        return capture.fixed(result) if _is_generator(result) else result

    return _while_tracing(capture, real, call)


def _accepts(formula: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(formula).bind(*args, **kwargs)
    except TypeError:
        return False
    return bool(args) and type(args[0]) is TracedArray


def _no_draw(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "random numbers are drawn while tracing, so they cannot depend on an array argument. Write"
        " x + scale * rng.normal(size=x.shape), or x[rng.permutation(len(x))]."
    )


def _is_generator(value: object) -> bool:
    random = sys.modules.get("numpy.random")
    return random is not None and isinstance(value, random.Generator | random.RandomState)


class _Generator:
    """A generator of random numbers whose arrays can take traced indices and values."""

    def __init__(self, capture: Capture, real: Any) -> None:
        self._capture, self._real = capture, real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __copy__(self) -> _Generator:
        return self._of(copy.copy(self._real))

    def __deepcopy__(self, memo: Any) -> _Generator:
        return self._of(copy.deepcopy(self._real, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real.__reduce_ex__(protocol)

    def _of(self, real: Any) -> _Generator:
        made: _Generator = self._capture.pair(real, _Generator(self._capture, real))
        return made

    def __repr__(self) -> str:
        return repr(self._real)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        return for_library(self._capture, found, _no_draw) if callable(found) else found


def _fold(function: Any, on_numbers: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if function in (min, max) and len(args) > 1 and {*map(type, args)} <= {float, RuntimeFloat}:
        return on_numbers(*args, **kwargs)
    if len(args) == 1 and type(args[0]) is GrownList and kwargs.keys() <= {"default"}:
        return fold_list(function, args[0], **kwargs)
    return call_fold(function, *args, **kwargs)


def _on_numbers(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`math.sqrt(k)` or `max(k, 0.0)`, put off until a call gives `k`."""
    parts, kinds = [on_host(arg) for arg in args], set(map(type, args))
    is_float = function.__name__ not in _NOT_FLOAT
    if kwargs or None in parts or not is_float or not kinds & {RuntimeFloat, SymbolicInt}:
        is_plain_call = not kwargs and (function is not round or len(args) == 1)
        if is_plain_call and function in ON_NUMBERS and any(map(is_data, args)):
            return call_math(trace, function, *args)
        return function(*args, **kwargs)
    result = RuntimeFloat(trace, Deferred(function, [part for part in parts if part]))
    return result if function in (min, max, float) else fallible(result)


def for_call(capture: Capture, kind: Any) -> Any:
    """What to call in place of a class or a ufunc, which must stay itself anywhere else."""
    if isinstance(kind, np.ufunc):
        return functools.partial(_call_ufunc, capture.trace, kind)
    if issubclass(kind, np.number | np.bool_):
        return functools.partial(convert_scalar, capture.trace, kind)
    if kind is np.ndarray:
        return functools.partial(_call_numpy, capture.trace, kind)
    if kind is complex:
        return functools.partial(make_complex, capture.trace)
    if kind is bool:
        return lambda *args: truth(*args) if len(args) == 1 else bool(*args)
    if kind in (int, float):
        return functools.partial(_convert, capture.trace, kind)
    return functools.partial(call_super, capture) if kind is builtins.super else kind


def _call_ufunc(trace: Trace, ufunc: np.ufunc, /, *args: Any, **kwargs: Any) -> Any:
    """NumPy looks for no override inside a list."""
    arrays = (TracedArray(trace, trace.value(a)) if holds_tracer(a) else a for a in args)
    return ufunc(*arrays, **kwargs)


def _convert(trace: Trace, kind: type[int | float], /, *args: Any, **kwargs: Any) -> Any:
    number = args[0] if len(args) == 1 and not kwargs else None
    if type(number) is MixedNumber:
        return number._by_kind(to_python, kind)
    if isinstance(number, TracedArray):
        return to_python(number, kind)
    if kind is float and type(number) is RuntimeFloat:
        return number
    if is_data(number) and isinstance(number, int | float):
        return to_python(trace._to_data(number), kind) if number.__class__ is not kind else number
    if kind is float:
        return _on_numbers(trace, float, *args, **kwargs)
    return number if type(number) is SymbolicInt else int(*args, **kwargs)
