"""Sort what a traced function reaches by who wrote it, which says how far it can be trusted."""

import builtins
import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import sys
import types
from typing import Any

import numpy as np

from treadle.plugins.numpy._introspection._frames import is_installed, is_treadles, package_of
from treadle.plugins.numpy._introspection._immutable import is_immutable, is_plain
from treadle.plugins.numpy._introspection._pure_numpy import is_pure_numpy

_PURE_MODULES = frozenset(
    "_functools _operator abc cmath copy functools itertools math ml_dtypes numbers operator"
    " typing".split()
)
_PURE_BUILTINS = frozenset(
    "NotImplemented callable chr classmethod complex filter format frozenset getattr hasattr"
    " issubclass iter next object ord property repr set setattr staticmethod super type".split()
)
_PURE_OBJECTS = (
    collections.OrderedDict,
    contextlib.nullcontext,
    contextlib.suppress,
    dataclasses.MISSING,
    vars(dataclasses).get("_HAS_DEFAULT_FACTORY"),  # a generated `__init__` reads it
)


class Origin(enum.Enum):
    USER = enum.auto()  # it is followed
    LIBRARY = enum.auto()  # an installed package, which is followed only with traced arguments
    NUMPY = enum.auto()  # a function of its arguments alone
    PURE = enum.auto()  # likewise, from Python's library
    TREADLE = enum.auto()
    UNKNOWN = enum.auto()  # it may read a clock or draw a random number


def is_record(kind: type) -> bool:
    """Whether it is a named tuple, an enum or a dataclass with no code of its user's."""
    generated = hasattr(kind, "_make") or isinstance(kind, enum.EnumType)
    return (generated or hasattr(kind, "__dataclass_fields__")) and not any(
        _is_written(member) or _is_state(kind, name, member)
        for base in kind.__mro__
        if base.__module__ not in sys.stdlib_module_names
        for name, member in vars(base).items()
    )


def _is_state(kind: type, name: str, member: Any) -> bool:
    """Whether it is a class attribute, which no guard would see change."""
    is_field = name in getattr(kind, "__dataclass_fields__", ()) or hasattr(member, "__get__")
    return not (name.startswith("_") or is_field or isinstance(member, kind))


def has_fixed_defaults(record: type) -> bool:
    """Whether making one reads nothing that can change, such as an array."""
    fields = getattr(record, "__dataclass_fields__", {}).values()
    defaults = [
        *getattr(record, "_field_defaults", {}).values(),
        *(value for field in fields for value in (field.default, field.default_factory)),
    ]
    return all(
        value is dataclasses.MISSING
        or is_plain(value)
        or origin_of(value, "") is Origin.PURE
        or is_immutable(value)
        for value in defaults
    )


def _is_written(member: Any) -> bool:
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    if not isinstance(function, types.FunctionType):
        return isinstance(member, functools.cached_property) or hasattr(member, "_traceable")
    home = function.__globals__.get("__name__", "")
    is_generated = function.__code__.co_qualname.startswith(("__create_fn__", "<lambda>"))
    is_special = function.__name__.startswith("__")
    return not (is_generated and is_special) and home not in sys.stdlib_module_names


def _module_of(value: Any) -> str:
    if isinstance(value, types.FunctionType):  # `functools.wraps` changes its `__module__`
        return str(dict.get(value.__globals__, "__name__", ""))
    if isinstance(value, types.BuiltinFunctionType):
        owner = value.__self__
        if not isinstance(owner, types.ModuleType | None):
            return "numpy" if isinstance(owner, np.ufunc) and is_immutable(owner) else "sys"
    knows_its_module = isinstance(value, type) or _is_built_in(value)
    holder = value if knows_its_module else type(value)
    return str(getattr(holder, "__module__", None) or type(value).__module__)


def _is_built_in(value: Any) -> bool:
    """Whether it can be called, by code that is not written in Python."""
    return callable(value) and not isinstance(type(value).__call__, types.FunctionType)


def _is_closure(value: Any) -> bool:
    return (
        type(value) is types.FunctionType
        and "<locals>" in value.__code__.co_qualname
        and bool(value.__closure__)
    )


def _has_plain_members(kind: Any) -> bool:
    return all(is_plain(member.value) or is_immutable(member.value) for member in kind)


def name_of(value: Any) -> str:
    """Asks no `__getattr__` of the user's, which may raise anything or make the attribute."""
    has_name = isinstance(value, type | types.ModuleType) or inspect.isroutine(value)
    if has_name or _is_built_in(value):
        return str(getattr(value, "__name__", ""))
    return ""


def describe(value: Any) -> str:
    return name_of(value) or f"an object of type {type(value).__name__}"


def origin_of(value: Any, package: str) -> Origin:
    """`package` counts as the user's wherever it is installed."""
    module, kind = _module_of(value), value if isinstance(value, type) else type(value)
    top, name = package_of(module), name_of(value)
    if any(is_treadles(base.__module__) for base in kind.__mro__) or is_treadles(module):
        return Origin.TREADLE
    if type(value) is object or any(value is pure for pure in _PURE_OBJECTS):
        return Origin.PURE
    if isinstance(value, np.ufunc):
        return Origin.PURE if is_immutable(value) else Origin.UNKNOWN
    if (top == "numpy" or top in _PURE_MODULES) and _is_closure(value):
        return Origin.UNKNOWN  # as a decorator's wrapper, it may call any function
    if top == "numpy":
        return Origin.NUMPY if is_pure_numpy(value, module, name) else Origin.UNKNOWN
    if (issubclass(kind, BaseException) and kind is value) or (
        isinstance(kind, enum.EnumType) and is_record(kind) and _has_plain_members(kind)
    ):
        return Origin.PURE
    if top in sys.stdlib_module_names or top in _PURE_MODULES:
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        is_builtin = any(value is vars(builtins)[pure] for pure in _PURE_BUILTINS)
        is_pure = is_code and (top in _PURE_MODULES or module == "collections.abc")
        return Origin.PURE if is_pure or is_builtin or is_immutable(value) else Origin.UNKNOWN
    if not isinstance(value, type | types.FunctionType) and _is_built_in(value):
        return Origin.UNKNOWN
    return Origin.USER if is_users_module(module, package) else Origin.LIBRARY


def is_users_module(module: str, package: str) -> bool:
    top, path = package_of(module), getattr(sys.modules.get(module), "__file__", None) or ""
    return top == package or not (is_installed(path) or top in sys.stdlib_module_names)
