"""All that a body can reach, so that its changes can be found and undone.

A body gets at objects through its closure, or by reading a global or a captured object, which
`notice` hears of. Whatever holds state that a snapshot cannot see, such as an iterator or a file,
keeps the body from becoming a region.
"""

from __future__ import annotations

import collections.abc
import contextlib
import functools
import types
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from treadle import UnsupportedError
from treadle.ir import Value
from treadle.plugins.numpy._dispatch._numpy_errors import add_checks
from treadle.plugins.numpy._introspection._frames import is_treadles
from treadle.plugins.numpy._introspection._immutable import is_plain
from treadle.plugins.numpy._introspection._origins import (
    Origin,
    describe,
    has_fixed_defaults,
    is_record,
)
from treadle.plugins.numpy._nesting import MAPPINGS
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Tracer
from treadle.plugins.numpy._tracer._foreign import is_proxy
from treadle.plugins.numpy._tracer._journal import Journal, open_journals
from treadle.plugins.numpy._tracer._memory import Contents, Memory
from treadle.plugins.numpy._tracer._series import TracedSeries

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture

UNBOUND, DEAD = object(), object()
"""What a variable holds if it has no value, and if nothing will read the one that it has."""


class Tracked:
    """One of Treadle's own objects, whose attributes a region carries as it does variables."""


class StartOver(BaseException):
    """Ends the body of a snapshot, to be traced in another way. It may have appended to a list."""

    def __init__(self, snapshot: Snapshot, *grown: list[Any]) -> None:
        self.snapshot, self.grown = snapshot, list(grown)
        self.grown_id = id(grown[0]) if grown else None


@attrs.frozen(eq=False)
class Slot:
    """A variable, or an item of a dict or a list. An attribute is an item of its object's dict."""

    holder: Any
    key: Any = None

    def __eq__(self, other: Any) -> bool:
        return self.holder is other.holder and self.key == other.key

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def get(self) -> Any:
        if type(self.holder) is list:
            return self.holder[self.key]
        return _items(self.holder).get(self.key, UNBOUND)

    def set(self, value: Any) -> None:
        if type(self.holder) is not types.CellType:
            if value is not UNBOUND:
                self.holder[self.key] = value
            elif self.key in self.holder:
                del self.holder[self.key]
        elif value is UNBOUND:
            del self.holder.cell_contents
        else:
            self.holder.cell_contents = value


def _items(holder: Any) -> dict[Any, Any]:
    if type(holder) is not types.CellType:
        return dict(enumerate(holder) if type(holder) is list else holder.items())
    try:
        return {None: holder.cell_contents}
    except ValueError:
        return {}


def _fingerprint(holder: Any) -> Any:
    """Of something that a body must not change."""
    if type(holder) is TracedArray:
        return holder._memory
    return set(holder) if type(holder) is set else holder.tobytes()


@attrs.frozen
class Changes:
    slots: dict[Slot, Any]
    memories: dict[Memory, Contents]


@attrs.define(eq=False)
class Snapshot(Journal):
    capture: Capture
    _seen: dict[int, Any] = attrs.Factory(dict)
    _holders: list[tuple[Any, dict[Any, Any]]] = attrs.Factory(list)
    _frozen: list[tuple[Any, Any]] = attrs.Factory(list)
    _kept_checks: int = 0
    _unchecked: tuple[list[Any], list[Value]] = ([], [])

    def take(self, *roots: Any) -> None:
        """Start from the functions that make up the body."""
        trace = self.capture.trace
        if not self.is_trial:  # a check must be in the same body as what it checks
            add_checks(trace, sparse=False)
        self._kept_checks = len(trace._checks._results)
        self._unchecked = list(trace._unchecked), list(trace._checks.caught)
        self._hold(trace._checks.token)
        for root in (*roots, *self.capture.scopes.values()):
            self.notice(root)

    def is_old(self, value: Any) -> bool:
        return value.serial < self.start if type(value) is Memory else id(value) in self._seen

    def reaches(self, root: Memory) -> bool:
        """Whether the body is sure to be able to get at this array."""
        held = (memory.root for holder, memory in self._frozen if type(holder) is TracedArray)
        return root.is_input or root in held

    def notice(self, value: Any) -> None:
        pending = [value]
        while pending:
            if id(value := pending.pop()) not in self._seen:
                parts = self._parts(value)
                self._seen[id(value)] = value
                pending += parts

    def _hold(self, holder: Any) -> Iterable[Any]:
        self._holders.append((holder, items := _items(holder)))
        return items.values()

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, Tracked | TracedSeries):
            return self._hold(vars(value))
        if kind in (TracedArray, set, np.ndarray):
            self._frozen.append((value, _fingerprint(value)))
            return list(value) if kind is set else ()
        if kind in (types.CellType, list, *MAPPINGS):
            return self._hold(value)
        if hasattr(kind, "is_chosen"):
            return [held for _, held in value.options.values()]
        if issubclass(kind, Tracer) or is_plain(value):
            return ()
        if issubclass(kind, tuple | frozenset):
            return list(value)
        if is_proxy(value):
            return self.capture.attributes_made(value)
        if kind is types.FunctionType and type(value.__globals__) is not dict:
            own = (value.__defaults__, value.__kwdefaults__, vars(value), value.__globals__)
            return [*(value.__closure__ or ()), *own]
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind is types.BuiltinFunctionType and type(value.__self__) is not types.ModuleType:
            return [value.__self__]
        if kind is functools.partial:
            is_ours = is_treadles(getattr(value.func, "__module__", None) or "")
            return () if is_ours else (value.func, value.args, value.keywords)
        if any(value is scope for scope in self.capture.scopes.values()):
            return [item for key, item in self._held_globals(value) if not key.startswith("__")]
        return self._parts_of_other(value)

    def _held_globals(self, scope: Any) -> Iterable[tuple[str, Any]]:
        self._hold(scope)
        return list(scope.items())

    def _parts_of_other(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is slice:
            return value.start, value.stop, value.step
        if kind is types.SimpleNamespace or (is_record(kind) and hasattr(value, "__dict__")):
            return [vars(value)]
        if isinstance(value, type) and is_record(value) and has_fixed_defaults(value):
            return ()
        is_substitute = kind is types.FunctionType and is_treadles(value.__globals__["__name__"])
        if is_substitute or not (
            isinstance(value, collections.abc.Iterator)
            or self.capture.origin(value) not in (Origin.NUMPY, Origin.PURE, Origin.TREADLE)
        ):
            return ()
        raise UnsupportedError(f"it uses {describe(value)}, whose effects cannot be followed")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """To be held while the body is traced into a region."""
        with self.open():
            yield
            add_checks(self.capture.trace, sparse=False)

    def changes(self, left_behind: Collection[Memory] = ()) -> Changes:
        """What is different now. A change that no region could carry is refused."""
        if any(_fingerprint(holder) != before for holder, before in self._frozen):
            raise UnsupportedError("it changes a set, an array's shape, or another library's array")
        slots = {}
        for holder, before in self._holders:
            now = _items(holder)
            keys = [k for k in before | now if now.get(k, UNBOUND) is not before.get(k, UNBOUND)]
            if keys:
                self._require_local(holder, len(before), keys)
            slots.update({Slot(holder, key): now.get(key, UNBOUND) for key in keys})
        with self.open():
            for memory in list(self.before):
                if memory not in left_behind:
                    memory.settle(self)
        return Changes(slots, {memory: memory.contents for memory in self.before})

    def _require_local(self, holder: Any, length: int, keys: list[Any]) -> None:
        if self.capture.is_paired(holder) or type(holder) not in (types.CellType, list, *MAPPINGS):
            raise UnsupportedError("it changes a global, or a captured list, dict or variable")
        if type(holder) in MAPPINGS and len(holder) != length:
            raise UnsupportedError("it adds or removes a key or an attribute. Set that before it.")
        if type(holder) is list and len(holder) != length:
            if min(keys) < length:
                raise UnsupportedError("it inserts into a list, or takes an item out")
            replace_list(holder, self)

    def slots_holding(self, identity: int | None) -> list[Slot]:
        pairs = ((holder, item) for holder, before in self._holders for item in before.items())
        return [Slot(holder, key) for holder, (key, held) in pairs if id(held) == identity]

    def release(self) -> None:
        """Let go of all objects, since a traceback may keep the snapshot alive."""
        self._seen, self._holders, self._frozen = {}, [], []

    def undo(self) -> None:
        trace = self.capture.trace
        trace._unchecked, trace._checks.caught = map(list, self._unchecked)
        del trace._checks._results[self._kept_checks :]
        for holder, before in self._holders:
            if type(holder) is list:
                holder[:] = before.values()
            elif type(holder) is not types.CellType:
                holder.clear()
                holder.update(before)
            elif before or _items(holder):
                Slot(holder).set(before.get(None, UNBOUND))
        for holder, before in self._frozen:
            if _fingerprint(holder) != before:
                _put_back(holder, before)
        for memory, contents in self.before.items():
            memory.restore(contents)
        self.before.clear()

    def redo(self, changes: Changes) -> None:
        self.undo()
        for slot, value in changes.slots.items():
            slot.set(value)
        with self.open():
            for memory, contents in changes.memories.items():
                memory.change(contents)


def replace_list(plain: list[Any], *closed: Snapshot) -> None:
    """Have the outermost body that found this list start over with one that the program holds."""
    for journal in (*open_journals(), *closed):
        if isinstance(journal, Snapshot) and journal.is_old(plain):
            if journal.capture.is_paired(plain):
                raise UnsupportedError("it changes a captured list")
            raise StartOver(journal, plain)


def _put_back(holder: Any, fingerprint: Any) -> None:
    if type(holder) is TracedArray:
        holder._move_to(fingerprint)
    elif type(holder) is set:
        holder.clear()
        holder.update(fingerprint)
    else:
        holder[...] = np.frombuffer(fingerprint, holder.dtype).reshape(holder.shape)
