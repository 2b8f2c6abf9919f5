"""The globals that a trace's copy of a function runs with."""

from __future__ import annotations

import builtins
import inspect
import sys
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.array import _substitutes
from treadle.array._frames import is_callee
from treadle.array._guard import MISSING, Guard, Source

if TYPE_CHECKING:
    from treadle.array._shadow import Shadow


class Globals(dict[str, Any]):
    """Stands for a module's globals, and shadows each one when it is first read."""

    def __init__(self, shadow: Shadow, real: dict[str, Any]) -> None:
        names = ("__name__", "__package__", "__spec__")
        super().__init__({name: real[name] for name in names if name in real})
        self.shadow: Shadow | None = shadow
        self.real, self.read = real, dict[str, Any]()
        self["__builtins__"] = {**vars(builtins), "__import__": shadow.import_module}

    def __missing__(self, name: str) -> Any:
        value = self.real.get(name, vars(builtins).get(name, MISSING))
        if shadow := self.shadow:
            if name not in self.read:
                self.read[name] = shadow.wrap(value, self._source(shadow.guard, name))
            value = self.read[name]
            if issubclass(type(value), type | np.ufunc) and is_callee(sys._getframe(1)):
                return _substitutes.for_call(shadow, value)
        if value is MISSING:
            raise NameError(f"name {name!r} is not defined", name=name)
        return value

    def _source(self, guard: Guard, name: str) -> Source:
        scope = guard.constant(self.real)
        if name not in self.real:
            guard.require(f"{name!r} not in {scope}")
            scope = guard.constant(vars(builtins))
        return guard.read(f"{scope}.get({name!r}, MISSING)", id(self.real), name)


def class_body_names(code: types.CodeType) -> list[str]:
    names = [] if code.co_flags & inspect.CO_OPTIMIZED else list(code.co_names)
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return names + [name for inner in nested for name in class_body_names(inner)]
