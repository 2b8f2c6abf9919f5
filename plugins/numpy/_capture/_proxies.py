"""Proxies for classes and objects, which capture each attribute that is read."""

from __future__ import annotations

import abc
import argparse
import contextlib
import copy
import functools
import inspect
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from treadle import UnsupportedError
from treadle.plugins.numpy._introspection._frames import is_reading_attribute
from treadle.plugins.numpy._introspection._origins import Origin, has_fixed_defaults, is_record
from treadle.plugins.numpy._tracer._foreign import Proxy
from treadle.plugins.numpy._tracer._guard import MISSING, Source
from treadle.plugins.numpy._tracer._journal import noticed

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture

_PLAIN_BASES = (
    abc.ABC,
    typing.Generic,
    typing.Protocol,
    types.SimpleNamespace,
    *argparse.Namespace.__mro__,
)
_NOT_FORWARDED = frozenset(
    "__class__ __class_getitem__ __del__ __delattr__ __getattr__ __getattribute__ __init__"
    " __init_subclass__ __new__ __setattr__ __subclasshook__".split()
)
_METADATA = ("__dataclass_fields__", "__attrs_attrs__", "__match_args__")
_FOR_NUMPY = ("__array_ufunc__", "__array_priority__")  # if they are no methods


def can_proxy(kind: type, capture: Capture) -> bool:
    """Whether all that its instances do is Python code of the user's."""
    if is_record(kind) and issubclass(kind, tuple):
        return False
    return (
        kind is not object
        and not issubclass(kind, Sequence | Mapping)  # a `match` would look at the proxy's class
        and type(kind) in (type, abc.ABCMeta, type(typing.Protocol))
        and all(
            base in _PLAIN_BASES
            or (capture.origin(base) is Origin.USER and "__getattribute__" not in vars(base))
            for base in kind.__mro__
        )
    )


def _defined(classes: Sequence[type], name: str) -> tuple[Any, Any]:
    """The first class that defines a name, and its definition."""
    return next(((c, vars(c)[name]) for c in classes if name in vars(c)), (None, MISSING))


@attrs.define
class ProxyState:
    capture: Capture
    real: Any
    source: Source | None  # None for an object that the trace made, which holds tracers itself
    read: dict[str, tuple[Any, Any]] = attrs.Factory(dict)

    def get(self, name: str) -> Any:
        """An attribute that is stored, and not computed."""
        if self.source is None:
            return getattr(self.real, name)
        if name in (working := self._working_copy()):
            return noticed(working[name])
        if (value := getattr(self.real, name, MISSING)) is MISSING:
            self.capture.guard.require(f"not hasattr({self.source}, {name!r})")
            return getattr(self.real, name)
        if name not in self.read or not (
            self.read[name][0] is value or isinstance(value, types.MethodType)
        ):
            self.read[name] = value, self.capture.attribute(self.real, self.source, name)
        return noticed(self.read[name][1])

    def set(self, name: str, value: Any) -> None:
        if self.source is None:
            setattr(self.real, name, value)
            return
        working = self._working_copy()
        seen = working[name] if name in working else self.read.get(name, (None, MISSING))[1]
        if seen is not value:  # `self.x += 1` stores self.x
            self.capture.forbid_reuse(f"it assigns to the attribute {name!r}")
            setattr(self.real, name, stored := self.capture.export(value))
            self.read[name], working[name] = (stored, value), value

    def _working_copy(self) -> Any:
        """A module's functions assign to one, and so does code that has read `__dict__`."""
        namespace = getattr(self.real, "__dict__", None)
        working = self.capture.working_copy(namespace)
        return {} if working is None or working is namespace else working


def state_of(proxy: Any) -> ProxyState:
    state: ProxyState = object.__getattribute__(proxy, "_state")
    return state


class CapturedProxy(Proxy):
    """All its attributes are the real object's, so `state_of` gives what it keeps itself."""

    __slots__ = ("__weakref__", "_state")

    def __init__(self, capture: Capture, real: Any, source: Source | None) -> None:
        object.__setattr__(self, "_state", ProxyState(capture, real, source))

    def __setattr__(self, name: str, value: Any) -> None:
        state_of(self).set(name, value)

    def __delattr__(self, name: str) -> None:
        delattr(state_of(self).capture.pass_temporarily(state_of(self).real), name)

    def __repr__(self) -> str:
        return repr(state_of(self).capture.pass_temporarily(state_of(self).real))


class ClassProxy(CapturedProxy):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        state = state_of(self)
        if name in (
            "__class__",
            "__name__",
            "__qualname__",
            "__bases__",
            "__mro__",
            *_METADATA,
        ):
            return getattr(state.real, name)
        return state.get(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        capture, kind = state_of(self).capture, state_of(self).real
        if kind.__new__ is not object.__new__ or not kind.__dictoffset__:
            capture.guard.require_members(kind)
            made = kind(*args, **kwargs)
            is_safe = is_record(kind) and has_fixed_defaults(kind)
            return made if is_safe else capture.pass_through(made)
        real = object.__new__(kind)
        proxy = capture.pair(real, proxy_for(capture, real, None))
        proxy.__init__(*args, **kwargs)
        return proxy

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, state_of(self).real)

    def __subclasscheck__(self, other: Any) -> bool:
        return issubclass(real_class(other), state_of(self).real)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (state_of(self).capture.pass_through(state_of(self).real),)

    def __eq__(self, other: object) -> bool:
        return state_of(self).real is real_class(other)

    def __hash__(self) -> int:
        return hash(state_of(self).real)

    def __or__(self, other: Any) -> Any:
        return state_of(self).real | real_class(other)

    __ror__ = __or__


def escape(proxy: Any) -> Any:
    """The real object, for code whose reads the guard cannot follow."""
    capture = state_of(proxy).capture
    return capture.pass_through(capture.export(proxy))


def real_class(kind: Any) -> Any:
    return state_of(kind).real if type(kind) is ClassProxy else kind


class ObjectProxy(CapturedProxy):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        state = state_of(self)
        kind, stored = type(state.real), getattr(state.real, "__dict__", None)
        if name == "__class__":  # `isinstance` asks too, and needs the real one
            is_direct = is_reading_attribute(sys._getframe(1), name)
            return state.capture.fixed(kind) if is_direct else kind
        owner, found = _defined(kind.__mro__, name)
        if name == "__array__" and owner and not is_reading_attribute(sys._getframe(1), name):
            return functools.partial(_real_array, self)
        if name == "__deepcopy__" and not owner:  # `copy` looks for it on the object
            return object.__getattribute__(self, name)
        is_slot = isinstance(found, types.MemberDescriptorType | types.GetSetDescriptorType)
        if is_slot or (name in (stored or ()) and not inspect.isdatadescriptor(found)):
            with contextlib.suppress(AttributeError):
                return state.get(name)
        elif state.source and stored is not None:
            state.capture.guard.require(f"{name!r} not in {state.source}.__dict__")
        if owner and not is_slot:
            return _bind(self, owner, name)
        state.capture.guard.require(f"not hasattr({state.capture.guard.constant(kind)}, {name!r})")
        if owner := _defined(kind.__mro__, "__getattr__")[0]:
            return _bind(self, owner, "__getattr__")(name)
        return getattr(state.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        state = state_of(self)
        found = _defined(type(state.real).__mro__, name)[1]
        if isinstance(found, property) and found.fset:
            state.capture.fixed(found.fset)(self, value)
            return
        setter = _defined(type(state.real).__mro__, "__setattr__")[0]
        is_computed = setter not in _PLAIN_BASES or hasattr(found, "__set__")
        if is_computed and not isinstance(found, types.MemberDescriptorType):
            state.capture.forbid_reuse(f"it assigns to the attribute {name!r}")
        state.set(name, value)

    def __eq__(self, other: object) -> Any:
        """A container that is not wrapped holds the real object."""
        return True if other is self or other is state_of(self).real else NotImplemented

    def __hash__(self) -> int:
        return hash(state_of(self).real)

    def __copy__(self) -> Any:
        return copy.copy(state_of(self).capture.pass_through(state_of(self).real))

    def __deepcopy__(self, memo: Any) -> Any:
        trace = state_of(self).capture.trace
        if any(value in trace._hidden for value in trace._written()):
            raise UnsupportedError(
                "a deep copy of an object would miss this call's writes to captured arrays. Copy it"
                " before them, or copy the arrays."
            )
        return copy.deepcopy(state_of(self).capture.pass_temporarily(state_of(self).real), memo)


def _real_array(proxy: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    """NumPy's compiled code takes no tracer from `__array__`."""
    return np.asarray(type(proxy).__array__(proxy), dtype, copy=copy)


def _bind(proxy: Any, owner: type, name: str) -> Any:
    """What a class's definition of a name gives for the object."""
    state, found = state_of(proxy), vars(owner)[name]
    capture, kind = state.capture, type(state.real)
    if owner in _PLAIN_BASES:
        method = found.__get__(state.real, kind) if hasattr(found, "__get__") else found
        return method if name == "__init__" else capture.pass_temporarily(method)
    if _defined(kind.__mro__, name)[0] is owner and not isinstance(found, classmethod):
        owner = kind  # so that the guard sees an override that is added later
    member = state_of(capture.fixed(owner))
    if isinstance(found, property):
        capture.guard.require_same(f"{member.source}.{name}", found)
        return capture.fixed(found.fget)(proxy)
    if isinstance(found, classmethod):
        return types.MethodType(member.get(name).__func__, capture.fixed(kind))
    if isinstance(found, types.FunctionType) or hasattr(found, "_is_inlined"):
        return types.MethodType(member.get(name), proxy)
    if hasattr(found, "__get__") and not isinstance(found, staticmethod):
        return capture.pass_through(
            capture.pass_temporarily(found).__get__(capture.pass_temporarily(state.real), kind)
        )
    return member.get(name)


@attrs.frozen
class _Super:
    """What `super()` gives for a proxy."""

    _start: type
    _proxy: Any

    def __getattribute__(self, name: str) -> Any:
        start, proxy = (object.__getattribute__(self, field) for field in ("_start", "_proxy"))
        order = type(state_of(proxy).real).__mro__
        owner, _ = _defined(order[order.index(start) + 1 :], name)
        if owner is None:
            raise AttributeError(f"'super' object has no attribute {name!r}")
        return _bind(proxy, owner, name)


def call_super(capture: Capture, /, *args: Any) -> Any:
    if not args:
        frame = sys._getframe(1)
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    start, instance = map(real_class, args)
    if issubclass(type(instance), ObjectProxy):
        return _Super(start, instance)
    return capture.pass_through(super(start, instance))


def _forward(name: str) -> Any:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner, _ = _defined(type(state_of(self).real).__mro__, name)
        if owner in _PLAIN_BASES:
            args = tuple(map(state_of(self).capture.export, args))
        return _bind(self, owner, name)(*args, **kwargs)

    return method


@functools.lru_cache(maxsize=256)
def _proxy_class(name: str, special: tuple[str, ...], has_dict: bool) -> type:
    """Python looks for special methods on the class, so each set of them needs one."""
    members: dict[str, Any] = {method: _forward(method) for method in special}
    return type(name, (ObjectProxy,), members if has_dict else {**members, "__slots__": ()})


def proxy_for(capture: Capture, real: Any, source: Source | None) -> Any:
    capture.guard.require_members(kind := type(real))
    special = {
        name: None
        for base in kind.__mro__[:-1]
        for name, member in vars(base).items()
        if name.startswith("__") and name.endswith("__") and name not in _NOT_FORWARDED
        if isinstance(member, types.FunctionType | types.WrapperDescriptorType)
        or hasattr(member, "_is_inlined")
    }
    proxy_class = _proxy_class(kind.__name__, tuple(special), source is None)
    names = [name for name in (*_METADATA, *_FOR_NUMPY) if name not in special]
    if metadata := {name: getattr(kind, name) for name in names if hasattr(kind, name)}:
        proxy_class = type(kind.__name__, (proxy_class,), {**metadata, "__slots__": ()})
    proxy = proxy_class(capture, real, source)
    if source is None:  # a frozen dataclass sets its fields by way of `object`
        object.__setattr__(proxy, "__dict__", vars(real))
    return proxy
