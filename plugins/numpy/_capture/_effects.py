"""Pass on what a traced function does to the state outside it, with no tracer left behind."""

from __future__ import annotations

import operator
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from treadle import UnsupportedError
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._capture._static_reads import cell_contents
from treadle.plugins.numpy._capture._unfollowed import Key
from treadle.plugins.numpy._nesting import MAPPINGS, is_sequence
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Tracer
from treadle.plugins.numpy._tracer._guard import Source

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture


@attrs.frozen
class _Copy:
    """A captured list, dict, set or cell, and what the function works on in its place."""

    original: Any
    copy: Any
    first: list[Any] | None
    """The contents of the copy at first. None if the function made it, and stored it."""
    first_original: list[Any]

    @property
    def is_changed(self) -> bool:
        return self.first is None or not _holds(self.copy, self.first)


@attrs.define(eq=False)
class Effects:
    """The function changes copies of captured containers, and they are stored when it ends."""

    _capture: Capture
    _copies: list[_Copy] = attrs.Factory(list)
    _sets: list[tuple[set[Any], set[Any]]] = attrs.Factory(list)

    def track(self, original: Any, copy: Any) -> None:
        self._copies.append(_Copy(original, copy, _contents(copy), _contents(original)))

    def track_set(self, original: set[Any]) -> None:
        """A set of plain values needs no copy, so a change to it takes effect at once."""
        self._sets.append((original, set(original)))
        self._capture.trace._can_restart = False

    def export(self, value: Any) -> Any:
        """The real thing for a value that leaves the trace, as when it is stored in an object."""
        kind = type(value)
        if self._capture.is_paired(value):
            original = self._capture.original(value)
            if self._capture.is_new(original) and hasattr(original, "__dict__"):
                fill(vars(original), {k: self.export(v) for k, v in vars(original).items()})
            return original
        if isinstance(value, Tracer):
            return self._export_tracer(value)
        if kind in (list, *MAPPINGS):
            original = kind()
            self._capture.pair(original, value)
            self._store(original, value)
            self._copies.append(_Copy(original, value, None, _contents(original)))
            return original
        if is_sequence(value):
            return getattr(kind, "_make", kind)(map(self.export, value))
        self._capture.unfollowed.note_escaped(value)
        return value

    def _export_tracer(self, value: Tracer) -> Any:
        self._capture.forbid_reuse("it keeps a value beyond the call")
        # The interpreter could work out an array from captured ones, but that compiles nothing.
        is_array = isinstance(value, TracedArray) and not value._scalar
        if not value._is_known() or (
            is_array and self._capture.trace._reads_arrays(self._capture.trace.value(value))
        ):
            raise UnsupportedError(_advice.KEPT)
        if not isinstance(now := value._concrete(), np.ndarray):
            return now
        assert isinstance(value, TracedArray)
        memory, array = value._memory, now.copy()
        if memory.parent is None and not memory.is_input:  # later writes must reach the array
            source = Source(self._capture.guard.constant(array), ())
            self._capture.trace._adopt(memory, self._capture.hidden_input(array, source))
            self._capture.pair(array, value, source)
        return array

    def _store(self, original: Any, copy: Any) -> None:
        if isinstance(copy, types.CellType):
            original.cell_contents = self.export(copy.cell_contents)
        elif isinstance(copy, dict):
            fill(original, {self.export(key): self.export(item) for key, item in copy.items()})
        else:
            fill(original, [self.export(item) for item in copy])

    def changes(self) -> Iterator[tuple[Key, str]]:
        """What the function has changed in a copy, or other code in the original."""
        for scope in self._capture.scopes.values():
            for name in (*scope.assigned(), *scope.outdated()):
                yield (id(scope.real), name), f"the global {name!r}"
        for each in self._copies:
            if each.is_changed or not _holds(each.original, each.first_original):
                yield id(each.original), "a captured list, dict or variable"

    def finish(self) -> None:
        """Pass on what the function did to globals, cells, lists and dicts."""
        self._capture.unfollowed.require_unchanged(self.changes())
        for scope in self._capture.scopes.values():
            for name, value in scope.assigned().items():
                self._capture.forbid_reuse(f"it assigns to the global {name!r}")
                scope.real[name] = self.export(value)
        for each in self._copies:
            if each.is_changed:
                self._capture.forbid_reuse("it changes a captured list, dict or variable")
                self._store(each.original, each.copy)
        self._capture.unfollowed.replace_tracers()
        if any(now != before for now, before in self._sets):
            self._capture.forbid_reuse("it changes a captured set")


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, types.CellType):
        return [cell_contents(holder)]
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def _holds(holder: Any, contents: list[Any]) -> bool:
    now = _contents(holder)
    return len(now) == len(contents) and all(map(operator.is_, now, contents))


def fill(holder: Any, contents: Any) -> None:
    holder.clear()
    (holder.extend if isinstance(holder, list) else holder.update)(contents)
