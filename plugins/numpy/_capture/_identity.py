"""Answer `is`, `id`, `type`, `isinstance` and `match` as Python would for the real objects."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from treadle import UnsupportedError
from treadle.plugins.numpy._capture._proxies import ObjectProxy, real_class
from treadle.plugins.numpy._functions._subscripts import Flat
from treadle.plugins.numpy._introspection._immutable import is_plain
from treadle.plugins.numpy._nesting import MAPPINGS, is_sequence, leaves_of
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Tracer
from treadle.plugins.numpy._tracer._floats import RuntimeFloat
from treadle.plugins.numpy._tracer._writes import READ_ONLY

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture

_UNKNOWN = (
    "whether these are one object is not known while tracing, so 'is' cannot tell. Compare their"
    " values, or say with another argument that they are the same."
)


@attrs.define(eq=False)
class Identities:
    """Knows the real object behind each tracer that has one, and where the guard finds it."""

    _capture: Capture
    _found: dict[int, tuple[Any, Any, list[str]]] = attrs.Factory(dict)
    _rebuilt: dict[int, Any] = attrs.Factory(dict)

    def note(self, given: Any, real: Any, source: object) -> Any:
        """The function is given a tracer for a real object, or a plain value as it is."""
        self._found.setdefault(id(given), (given, real, []))[2].append(str(source))
        return given

    def note_containers(self, tree: Any) -> None:
        """The function gets new tuples, lists and dicts in place of those in its arguments."""
        if type(tree) in MAPPINGS or is_sequence(tree):
            self._rebuilt[id(tree)] = tree
            for item in tree.values() if type(tree) in MAPPINGS else tree:
                self.note_containers(item)

    def same(self, a: Any, b: Any) -> bool:
        if a is None or b is None or (a is b and not is_plain(a)):
            return a is b
        if self._is_computed(a) or self._is_computed(b):
            return self._same_as_computed(a, b)
        if id(a) in self._rebuilt or id(b) in self._rebuilt:
            return self._same_container(a, b)
        left, right = self.real(a), self.real(b)
        if type(left) is not type(right) or type(left) is bool:
            return left is right
        if isinstance(a, Tracer) or isinstance(b, Tracer):
            self._capture.guard.require(
                f"({self._place(a)} is {self._place(b)}) is {left is right}"
            )
        elif is_plain(a) and repr(a) == repr(b):  # the guard would take an equal one for either
            self._place(a)
            self._place(b)
        return left is right

    def id_of(self, value: Any) -> int:
        if self._is_computed(value) and not issubclass(value.__class__, np.ndarray):
            raise UnsupportedError("a traced number has no id; compare its value instead")
        return id(self.real(value))

    def _is_computed(self, value: Any) -> bool:
        return isinstance(value, Tracer) and id(value) not in self._found

    def real(self, value: Any) -> Any:
        found = self._found.get(id(value))
        return found[1] if found else self._capture.original(value)

    def _place(self, value: Any) -> str:
        """An expression of the guard for the real object. A plain value must stay that object."""
        guard = self._capture.guard
        sources = self._found[id(value)][2] if id(value) in self._found else []
        if isinstance(value, Tracer):
            return sources[0]
        while sources:
            guard.require_same(sources.pop(), value)
        return guard.constant(self.real(value))

    def _same_as_computed(self, a: Any, b: Any) -> bool:
        kind = a.__class__
        if kind is not b.__class__:
            return False
        if kind in (bool, np.bool_):
            return bool(a) == bool(b)
        if kind is int:
            return int(a) is int(b)
        # `max(k, 0.0)` is one of its operands, and `np.ascontiguousarray(x)` may be `x`.
        may_be_operand = any(type(v) is RuntimeFloat and self._is_computed(v) for v in (a, b))
        if may_be_operand or (kind is np.ndarray and _may_be_one_array(a, b)):
            raise UnsupportedError(_UNKNOWN)
        return False

    def _same_container(self, a: Any, b: Any) -> bool:
        if type(a) is type(b) and len(left := leaves_of(a)) == len(right := leaves_of(b)):
            pairs = zip(left, right, strict=True)
            if all(x == y if is_plain((x, y)) else self.same(x, y) for x, y in pairs):
                raise UnsupportedError(_UNKNOWN)
        return False


def _may_be_one_array(a: Any, b: Any) -> bool:
    memories = [x._memory for x in (a, b) if type(x) is TracedArray]
    if any(memory.root.refusal not in (None, READ_ONLY) for memory in memories):
        return True  # it is a copy of an array that other code holds
    if len(memories) < 2:
        return False
    first, second = (next(m for m in x.lineage() if m.steps or not m.parent) for x in memories)
    return first is second or second.root in first.root.aliases


def type_of(capture: Capture, value: Any) -> Any:
    if issubclass(type(value), ObjectProxy):
        return capture.fixed(value.__class__)
    if type(value) is Flat:
        return value.__class__
    if not isinstance(value, Tracer):
        return type(capture.original(value))
    value._ask_subclasses("its type", lambda _: True)
    return value.__class__


def is_instance(value: Any, kinds: Any, /) -> bool:
    """An abstract class would look at the tracer's own methods too."""
    if not issubclass(type(value), Tracer):
        return isinstance(value, kinds)
    answer = isinstance(value._example(), kinds)
    value._ask_subclasses("its type", lambda array: isinstance(array, kinds) != answer)
    return answer


def has_attribute(owner: Any, name: str, /) -> bool:
    """One class stands for arrays and scalars alike, but only an array has `__len__`."""
    if not issubclass(type(owner), Tracer):
        return hasattr(owner, name)
    if not hasattr(owner._example(), name):
        owner._ask_for_attribute(name)
        return False
    return True


def get_attribute(owner: Any, name: str, /, *default: Any) -> Any:
    if not issubclass(type(owner), Tracer):
        return getattr(owner, name, *default)
    if not has_attribute(owner, name):
        return default[0] if default else getattr(owner, name)
    if name == "__array_priority__":
        return owner._example().__array_priority__
    if name.startswith("_") and not hasattr(owner, name):
        raise UnsupportedError(
            f"the attribute {name!r} of a traced value cannot be compiled. Use NumPy's functions on"
            " it, or do this outside the function."
        )
    return getattr(owner, name)


class _NoMatch:
    """A class of which no subject is an instance."""


def class_to_match(subject: Any, kind: Any) -> Any:
    """The class that a `case` should test a subject against."""
    kind = type if type(kind) is TypeFunction else real_class(kind)
    return kind if is_instance(subject, kind) else _NoMatch


@attrs.frozen(eq=False, repr=False)
class TypeFunction:
    """Stands for `type` itself, which may be called under another name, as in `map(type, xs)`."""

    _capture: Capture

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return type_of(self._capture, args[0]) if len(args) == 1 else type(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, type)

    def __subclasscheck__(self, other: type) -> bool:
        return issubclass(other, type)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type,)

    def __getattr__(self, name: str) -> Any:
        return getattr(type, name)

    def __getitem__(self, parameter: Any) -> Any:
        return builtins.type[parameter]

    def __or__(self, other: Any) -> Any:
        return type | other

    __ror__ = __or__

    def __eq__(self, other: object) -> bool:
        return other is type or other is self

    def __hash__(self) -> int:
        return hash(type)

    def __repr__(self) -> str:
        return repr(type)
