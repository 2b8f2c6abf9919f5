"""Keep a trace consistent with the objects that it hands to the function as they are.

The trace works on copies of captured lists, dicts, variables and arrays. Code that it does not
follow, such as a function under `lru_cache`, works on the originals. If such code can reach an
original, and either side changes it, then the other side has seen old contents. That is refused.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import logging
import operator
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from treadle import UnsupportedError
from treadle.ir import Array, Value
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._capture._inspectors import Inspectors
from treadle.plugins.numpy._introspection._bytecode import names_in
from treadle.plugins.numpy._introspection._frames import current_place, located_refusal
from treadle.plugins.numpy._introspection._origins import Origin, describe
from treadle.plugins.numpy._tracer._base import Tracer
from treadle.plugins.numpy._tracer._foreign import is_proxy
from treadle.runtime import overlap

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture

_ATOMS = frozenset([bool, bytes, complex, float, int, str, types.NoneType])
# These lead to the whole process, and run no code of the user's on the way.
_NOT_ENTERED = (
    types.CodeType,
    types.FrameType,
    types.TracebackType,
    logging.Filterer,
    logging.LogRecord,
    logging.Manager,
)
Key = int | tuple[int, str]
"""The id of an object, or the id of a module's globals and one name in them."""


@attrs.define(eq=False)
class _Reachable:
    """What some objects lead to. With each thing is a description of the object it came from."""

    _capture: Capture
    objects: dict[int, Any] = attrs.Factory(dict)
    culprits: dict[Key, str] = attrs.Factory(dict)
    arrays: list[tuple[Array, str]] = attrs.Factory(list)
    functions: list[types.FunctionType] = attrs.Factory(list)  # of the user's

    def add(self, root: Any, culprit: str) -> None:
        pending = [root]
        while pending:
            if id(value := pending.pop()) in self.objects:
                continue
            self.objects[id(value)], self.culprits[id(value)] = value, culprit
            if (array := _memory_of(value)) is not None:
                self.arrays.append((array, culprit))
            parts = self._parts(value, culprit)
            if not _ATOMS.issuperset(map(type, parts)):
                pending += [part for part in parts if type(part) not in _ATOMS]

    def _parts(self, value: Any, culprit: str) -> list[Any]:
        kind = type(value)
        if issubclass(kind, (Tracer, types.ModuleType, *_NOT_ENTERED)) or is_proxy(value):
            return []
        if kind is types.FunctionType:
            if value.__code__ is self._capture.code or type(value.__globals__) is not dict:
                return []  # the trace follows this one
            own = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            return own + list(self._globals_of(value, culprit))
        if issubclass(kind, type):
            is_users = self._capture.origin(value) is Origin.USER
            return [*vars(value).values(), *value.__bases__] if is_users else []
        if kind.__module__.startswith("treadle."):
            return [getattr(value, "_traceable", None)]
        if kind is np.ndarray and value.dtype.kind == "O":  # the collector cannot see into it
            return list(value.flat)
        return gc.get_referents(value)

    def _globals_of(self, function: types.FunctionType, culprit: str) -> Iterator[Any]:
        """Those that a function of the user's names, in its own module and in others."""
        if self._capture.origin(function) is not Origin.USER:
            return
        self.functions.append(function)
        names, namespaces = names_in(function.__code__), [function.__globals__]
        for namespace in namespaces:
            for name in names:
                self.culprits.setdefault((id(namespace), name), culprit)
                found = dict.get(namespace, name)
                if type(found) is not types.ModuleType:
                    yield found
                elif self._capture.is_users(found) and id(vars(found)) not in map(id, namespaces):
                    namespaces.append(vars(found))

    def culprit_for(self, array: Any) -> str | None:
        return next((culprit for other, culprit in self.arrays if overlap(array, other)), None)


def _memory_of(value: Any) -> Array | None:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return np.asarray(value)
    if kind is np.flatiter:
        return np.asarray(value.base)
    if kind in (memoryview, bytearray) or hasattr(kind, "__dlpack__"):
        with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):  # on a device
            return np.asarray(value) if kind in (memoryview, bytearray) else np.from_dlpack(value)
    return None


@attrs.define(eq=False)
class Unfollowed:
    """The objects that one trace has handed over, and the originals that it keeps copies of."""

    _capture: Capture
    _reach: _Reachable = attrs.Factory(lambda self: _Reachable(self._capture), takes_self=True)
    _escaped: list[Any] = attrs.Factory(list)
    _snapshots: dict[Value, tuple[Array, bytes]] = attrs.Factory(dict)
    _inspectors: Inspectors = attrs.Factory(
        lambda self: Inspectors(self._misleads_is), takes_self=True
    )

    def hand_over(self, value: Any) -> None:
        reach = self._reach
        if id(value) in reach.objects:
            return
        arrays, functions = len(reach.arrays), len(reach.functions)
        reach.add(value, current_place() + describe(value))
        for function in reach.functions[functions:]:
            self._inspectors.watch(function.__code__)
        if len(reach.arrays) > arrays:
            for known in self._capture.trace._inputs:
                self.note_input(known)

    def _misleads_is(self, tracer: Any) -> bool:
        """An array's tracer serves for `is` unless the real array can turn up another way."""
        if not issubclass(tracer.__class__, np.ndarray):
            return True
        real = self._capture.identities.real(tracer)
        passed = sum(real is leaf for leaf in self._capture.trace._arguments)
        return passed > 1 or id(real) in self._reach.objects

    def close(self) -> None:
        self._inspectors.close()

    def note_escaped(self, value: Any) -> None:
        """It outlives the call, and the function may put tracers in it."""
        self._escaped.append(value)

    def note_input(self, value: Value) -> None:
        """The program reads its inputs after the trace, so nothing else may change them."""
        array = self._capture.trace._inputs[value][1]
        is_new = value not in self._snapshots and isinstance(array, np.ndarray)
        if is_new and self._reach.culprit_for(array):
            self._snapshots[value] = array, array.tobytes()

    def require_unchanged(self, changed: Iterable[tuple[Key, str]]) -> None:
        """`changed` has what differs from its copy or its original, and a name for each."""
        self._inspectors.finish()
        if not self._reach.objects:
            return
        written, culprits = self._capture.trace._written(), self._reach.culprits
        for key, what in changed:
            whole = key[0] if isinstance(key, tuple) else key  # as `globals()` gives it
            if culprit := culprits.get(key) or culprits.get(whole):
                raise _refusal(culprit, what)
        for value, (array, before) in self._snapshots.items():
            if value in written or array.tobytes() != before:
                raise _refusal(self._reach.culprit_for(array) or "", "an array")

    def replace_tracers(self) -> None:
        """Put the real things in place of the tracers that the function has left in them."""
        reach = _Reachable(self._capture)
        for root in self._escaped:
            reach.add(root, "")
        holders = list(reach.objects.values())
        for holder in holders:
            with contextlib.suppress(AttributeError):  # an instance may have no dict until asked
                self._replace_in(object.__getattribute__(holder, "__dict__"))
            self._replace_in(holder)
        trace = self._capture.trace
        if any(isinstance(v, Tracer) and v._trace is trace and not v._is_known() for v in holders):
            raise UnsupportedError(_advice.KEPT)

    def _replace_in(self, holder: Any) -> None:
        places: Iterable[tuple[Any, Any]]
        if issubclass(type(holder), dict):
            places = dict.items(holder)
        elif type(holder) in (list, collections.deque):
            places = enumerate(holder)
        else:
            return
        items = dict.values(holder) if isinstance(holder, dict) else holder
        if _ATOMS.issuperset(map(type, items)):
            return
        for key, item in [(key, item) for key, item in places if self._is_from_trace(item)]:
            operator.setitem(holder, key, self._capture.export(item))

    def _is_from_trace(self, item: Any) -> bool:
        if type(item) is tuple:
            return any(map(self._is_from_trace, item))
        if issubclass(type(item), Tracer):
            return bool(item._trace is self._capture.trace)
        return self._capture.original(item) is not item


def _refusal(culprit: str, what: str) -> UnsupportedError:
    return located_refusal(
        f"{culprit} is not followed while tracing, and it can reach {what} that changes during the"
        " call, so either it or the function would see old contents. Pass that to it as an"
        " argument, or make the change outside the function."
    )
