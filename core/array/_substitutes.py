"""Versions of NumPy's and Python's functions that take stand-ins, for a trace's eyes alone."""

from __future__ import annotations

import builtins
import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.array._creation import CREATORS, convert_scalar
from treadle.array._dispatch import call_bound, call_function, call_on_host, has_converter
from treadle.array._nesting import leaves_of, map_leaves
from treadle.array._origins import Origin, is_record
from treadle.array._trace import RuntimeFloat, StandIn, SymbolicInt, Trace, on_host
from treadle.array._traced import TracedArray, lift

if TYPE_CHECKING:
    from treadle.array._shadow import Shadow

_NOT_FLOAT = frozenset(
    "ceil comb factorial floor frexp gcd isclose isfinite isinf isnan isqrt lcm modf perm prod"
    " sumprod trunc".split()
)


def for_value(shadow: Shadow, value: Any, origin: Origin) -> Any:
    """What a trace gets for something that is not the user's own."""
    trace, name = shadow.trace, getattr(value, "__name__", None)
    if isinstance(value, type):
        is_safe = (
            origin in (Origin.NUMPY, Origin.PURE) or (is_record(value) and issubclass(value, tuple))
        )
        return value if is_safe else shadow.give_up(value)
    if (
        origin is Origin.NUMPY
        and callable(value)
        and not hasattr(getattr(value, "__self__", None), "nin")
    ):
        return _while_tracing(shadow, value, functools.partial(_call_numpy, trace, value))
    if origin is Origin.PURE and isinstance(name, str):
        if value is len:
            return lambda x: x.shape[0] if type(x) is TracedArray and x.ndim else len(x)
        if value in (min, max) or (vars(math).get(name) is value and name not in _NOT_FLOAT):
            return functools.partial(_on_numbers, trace, value)
    if origin in (Origin.NUMPY, Origin.PURE):
        return value
    shadow.give_up()
    if value is globals:
        return lambda: getattr(scope := sys._getframe(1).f_globals, "real", scope)
    if _is_generator(value):
        return shadow.pair(value, _Generator(shadow, value))
    module = getattr(value, "__module__", None) or type(getattr(value, "__self__", 0)).__module__
    if inspect.isroutine(value) and module.partition(".")[0] not in sys.stdlib_module_names:
        return for_library(shadow, value, value)
    return value


def _while_tracing(shadow: Shadow, real: Any, substitute: Callable[..., Any]) -> Any:
    @functools.wraps(real, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return (substitute if shadow.trace._is_open else real)(*args, **kwargs)

    return function


def _call_numpy(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    stand_ins = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, StandIn)]
    if creator := CREATORS.get(function):
        if stand_ins or len(args) + len(kwargs) <= 2:
            return call_bound(function.__name__, creator, (trace, *args), kwargs)
    elif stand_ins and has_converter(trace, function):
        return call_function(trace, function, args, kwargs)
    elif stand_ins and not all(leaf._is_known() for leaf in stand_ins if type(leaf) is TracedArray):
        return function(*args, **kwargs)
    elif any(type(leaf) is RuntimeFloat and not leaf._is_known() for leaf in stand_ins):
        return map_leaves(functools.partial(lift, trace), function(*args, **kwargs))
    return call_on_host(trace, function, args, kwargs)


def for_library(shadow: Shadow, real: Any, followed: Callable[..., Any]) -> Any:
    """Another library's function. It may call compiled code, so it gets real arrays if it can."""

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = leaves_of((args, kwargs))
        if not all(leaf._is_known() for leaf in leaves if isinstance(leaf, StandIn)):
            return followed(*args, **kwargs)
        args, kwargs = map_leaves(
            lambda leaf: leaf if isinstance(leaf, StandIn) else shadow.export(leaf), (args, kwargs)
        )
        result = shadow.give_up(call_on_host(shadow.trace, real, args, kwargs))
        return shadow.fixed(result) if _is_generator(result) else result

    return _while_tracing(shadow, real, call)


def _is_generator(value: object) -> bool:
    random = sys.modules.get("numpy.random")
    return random is not None and isinstance(value, random.Generator | random.RandomState)


class _Generator:
    """A generator of random numbers whose arrays can take traced indices and values."""

    def __init__(self, shadow: Shadow, real: Any) -> None:
        self._shadow, self._real = shadow, real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        return for_library(self._shadow, found, found) if callable(found) else found


def _on_numbers(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`math.sqrt(k)` or `max(k, 0.0)`, put off until a call gives `k`."""
    parts, kinds = [on_host(arg) for arg in args], set(map(type, args))
    # The greater of an int and a float may be either.
    is_float = kinds <= {float, RuntimeFloat} or function not in (min, max)
    if kwargs or None in parts or not is_float or not kinds & {RuntimeFloat, SymbolicInt}:
        return function(*args, **kwargs)
    return RuntimeFloat(trace, lambda known: function(*(part(known) for part in parts if part)))


def for_call(shadow: Shadow, kind: type) -> Any:
    """What to call in place of a class. Anywhere but in a call, the class must stay itself."""
    if issubclass(kind, np.number | np.bool_):
        return functools.partial(convert_scalar, shadow.trace, kind)
    if kind is float:
        return functools.partial(_on_numbers, shadow.trace, float)
    if kind is int:
        return lambda *a, **k: a[0] if a and type(a[0]) is SymbolicInt else int(*a, **k)
    if kind is type:
        return functools.partial(_type, shadow)
    return functools.partial(_super, shadow) if kind is builtins.super else kind


def _type(shadow: Shadow, /, *args: Any) -> Any:
    from treadle.array._proxies import ObjectProxy

    if len(args) == 1 and issubclass(type(args[0]), ObjectProxy):
        return shadow.fixed(args[0].__class__)
    return args[0].__class__ if len(args) == 1 and isinstance(args[0], StandIn) else type(*args)


def _super(shadow: Shadow, /, *args: Any) -> Any:
    from treadle.array._proxies import ObjectProxy, Super, real_class

    if not args:
        frame = sys._getframe(1)
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    start, instance = map(real_class, args)
    if issubclass(type(instance), ObjectProxy):
        return Super(start, instance)
    return shadow.give_up(super(start, instance))
