"""A module as a traced function sees it: as its own globals, or as an object with attributes."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.plugins.numpy._capture import _substitutes
from treadle.plugins.numpy._capture._proxies import CapturedProxy, state_of
from treadle.plugins.numpy._introspection._bytecode import nested_code
from treadle.plugins.numpy._introspection._frames import is_callee
from treadle.plugins.numpy._tracer._guard import MISSING, Guard, Source
from treadle.plugins.numpy._tracer._journal import noticed

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture


class Globals(dict[str, Any]):
    """Stands for a module's globals, and wraps each one when it is first read."""

    def __init__(self, capture: Capture, real: dict[str, Any]) -> None:
        names = ("__name__", "__package__", "__spec__")
        super().__init__({name: real[name] for name in names if name in real})
        self.capture: Capture | None = capture
        self.real, self.read = real, dict[str, Any]()
        self._originals: dict[str, Any] = {}  # what each name held when it was first read
        self["__builtins__"] = {**vars(builtins), "__import__": capture.import_module}

    def __missing__(self, name: str) -> Any:
        value = self.real.get(name, vars(builtins).get(name, MISSING))
        if capture := self.capture:
            if name not in self.read:
                self._originals[name] = self.real.get(name, MISSING)
                self.read[name] = capture.wrap(value, self._source(capture.guard, name))
            value = noticed(self.read[name])
            if issubclass(type(value), type | np.ufunc) and is_callee(sys._getframe(1)):
                return _substitutes.for_call(capture, value)
        if value is MISSING:
            raise NameError(f"name {name!r} is not defined", name=name)
        return value

    def assigned(self) -> dict[str, Any]:
        """The globals to which the function has given another value."""
        return {
            name: value
            for name, value in self.items()
            if not name.startswith("__") and value is not self.read.get(name, MISSING)
        }

    def outdated(self) -> list[str]:
        """The globals that other code has assigned to since the function read them."""
        originals = self._originals.items()
        return [name for name, old in originals if self.real.get(name, MISSING) is not old]

    @contextlib.contextmanager
    def preloading(self, names: Iterable[str]) -> Iterator[None]:
        """Hold these globals as plain entries, for code that does not ask `__missing__`."""
        known = [name for name in names if name in self.real or name in vars(builtins)]
        loaded = {name: self[name] for name in known if name not in self}
        self.update(loaded)
        try:
            yield
        finally:
            for name, value in loaded.items():
                if self.get(name) is value:
                    del self[name]

    def _source(self, guard: Guard, name: str) -> Source:
        scope = guard.constant(self.real)
        if name not in self.real:
            guard.require(f"{name!r} not in {scope}")
            scope = guard.constant(vars(builtins))
        return guard.read(f"{scope}.get({name!r}, MISSING)", id(self.real), name)


def class_body_names(code: types.CodeType) -> list[str]:
    bodies = (part for part in nested_code(code) if not part.co_flags & inspect.CO_OPTIMIZED)
    return [name for body in bodies for name in body.co_names]


class ModuleProxy(CapturedProxy):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        state = state_of(self)
        if name.startswith("__"):
            value = getattr(state.real, name)
            return value if name in ("__class__", "__name__") else state.capture.pass_through(value)
        value = state.get(name)
        if type(value) in (type, np.ufunc) and is_callee(sys._getframe(1)):
            return _substitutes.for_call(state.capture, value)
        return value
