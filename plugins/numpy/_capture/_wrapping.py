"""What a function sees of the world while it is traced, and the guard on all that it looked at.

The function runs as a copy with other globals and closure cells, so nothing changes for other
threads. Whatever it reaches from there gets a *wrapper* in turn: an array a hidden input, a
function such a copy, an object a proxy, and `np.zeros` a version that takes symbolic sizes. What
has no wrapper is handed over as it is, and then the next call traces again.
"""

import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from treadle import UnsupportedError
from treadle.ir import DType, TensorType
from treadle.plugins.numpy._capture import _substitutes
from treadle.plugins.numpy._capture._blame import refusal_behind
from treadle.plugins.numpy._capture._effects import Effects, fill
from treadle.plugins.numpy._capture._hooks import hooked
from treadle.plugins.numpy._capture._identity import Identities
from treadle.plugins.numpy._capture._modules import Globals, ModuleProxy, class_body_names
from treadle.plugins.numpy._capture._proxies import ClassProxy, can_proxy, proxy_for, state_of
from treadle.plugins.numpy._capture._static_reads import StaticReads, cell_contents
from treadle.plugins.numpy._capture._unfollowed import Unfollowed
from treadle.plugins.numpy._control import _statements
from treadle.plugins.numpy._introspection._bytecode import cells_of
from treadle.plugins.numpy._introspection._immutable import is_plain, key_spellings
from treadle.plugins.numpy._introspection._origins import (
    Origin,
    describe,
    is_record,
    is_users_module,
    origin_of,
)
from treadle.plugins.numpy._nesting import MAPPINGS
from treadle.plugins.numpy._tracer._array import TracedArray, is_supported
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._floats import RuntimeComplex, RuntimeFloat
from treadle.plugins.numpy._tracer._guard import MISSING, Guard, Source
from treadle.plugins.numpy._tracer._journal import noticed
from treadle.plugins.numpy._tracer._memory import Memory

_LONGEST = 1024  # items of a list or a dict. The guard has a line for each.
_COMPARED = 1 << 20  # bytes of an array whose contents the trace used. The guard keeps a copy.
_INEXACT = (float, np.float32, np.float64, complex, np.complex64, np.complex128)
_HAS_VARIED = object()
_UNDER_ERRSTATE = np.errstate()(lambda: None)  # what the decorator makes of a function
_WAS_NOT_REUSABLE = ("was not reusable",)
History = dict[tuple[object, ...], object]
"""The float that each path held when it was last traced, or that it has held several."""


@attrs.define(eq=False)
class Capture:
    """Wraps the state that one trace reads."""

    trace: Trace
    history: History
    package: str
    """The top-level package of the traced function. It is the user's, even if it is installed."""
    code: types.CodeType | None
    """That of the traced function, if it has any."""
    identities: Identities = attrs.Factory(Identities, takes_self=True)
    unfollowed: Unfollowed = attrs.Factory(Unfollowed, takes_self=True)
    _effects: Effects = attrs.Factory(Effects, takes_self=True)
    _wrappers: dict[int, tuple[Any, Any, Source | None]] = attrs.Factory(dict)
    _originals: dict[int, tuple[Any, Any]] = attrs.Factory(dict)
    scopes: dict[int, Globals] = attrs.Factory(dict)
    """By the id of each module's globals, what stands for them."""
    _static_reads: StaticReads = attrs.Factory(StaticReads)
    _numbers: int = 0

    @property
    def guard(self) -> Guard:
        return self.trace._guard

    def wrap(self, value: Any, source: Source) -> Any:
        """What the function gets in place of a value, which the guard finds at `source`."""
        guard, kind = self.guard, type(value)
        if kind in _INEXACT and self._has_varied(value, source.path):
            return self.identities.note(self._number(value, source), value, source)
        if value is MISSING or value is None:
            guard.require_same(source, value)
        elif is_plain(value):
            guard.require_equal(source, value)
            self.identities.note(value, value, source)
        elif id(value) in self._wrappers:
            _, wrapper, first = self._wrappers[id(value)]
            guard.require(f"{source} is {first or guard.constant(value)}")
            return wrapper
        else:
            with self.trace._wrapping():
                wrapper = self._new_wrapper(value, source)
            if wrapper is value and guard.retrace_reason:
                self.unfollowed.note_escaped(value)
            return self.pair(value, wrapper, source)
        return value

    def fixed(self, value: Any) -> Any:
        """The wrapper of something that the guard need not look up."""
        if id(value) in self._wrappers:
            return noticed(self._wrappers[id(value)][1])
        return noticed(self.wrap(value, Source(self.guard.constant(value), (id(value),))))

    def pair(self, original: Any, wrapper: Any, source: Source | None = None) -> Any:
        self._wrappers[id(original)] = original, wrapper, source
        self._originals[id(wrapper)] = wrapper, original
        return wrapper

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), (None, value))[1]

    def is_paired(self, wrapper: Any) -> bool:
        return id(wrapper) in self._originals

    def attributes_made(self, proxy: Any) -> list[dict[str, Any]]:
        """Those of an object that the trace made. The reads of any other are noticed one by one."""
        state = state_of(proxy)
        return [] if state.source else [vars(state.real)]

    def refusal_behind(self, error: Exception) -> Exception | None:
        """If a tracer has caused the error, and Python would not have raised it."""
        cause = refusal_behind(error, self.package)
        return cause if isinstance(cause, UnsupportedError) else None

    def is_new(self, original: Any) -> bool:
        """Whether the trace made it, so that the guard finds it nowhere."""
        return self._wrappers[id(original)][2] is None

    def pass_temporarily(self, value: Any) -> Any:
        """As `pass_through`, for code that is done with the value before the function goes on."""
        if self.trace._written() or any(self._effects.changes()):
            return self.pass_through(value)
        self.forbid_reuse(f"it uses an object of type {type(value).__name__}")
        return value

    def forbid_reuse(self, why: str) -> None:
        self.trace._forbid_reuse(why)

    def pass_through(self, value: Any, why: str | None = None) -> Any:
        """Have the next call trace again. The function gets `value` as it is."""
        self.forbid_reuse(why or f"it uses {describe(value)}")
        if value is not None:
            self.unfollowed.hand_over(value)
        return value

    def varies(self, number: Any) -> bool:
        """A function that is traced in every call may well use another number each time."""
        if self.guard.retrace_reason is None and not self.history.get(_WAS_NOT_REUSABLE):
            return False
        self._numbers += 1
        return self._has_varied(number.tobytes(), ("number", self._numbers))

    def origin(self, value: Any) -> Origin:
        return origin_of(value, self.package)

    def is_users(self, module: types.ModuleType) -> bool:
        return is_users_module(module.__name__, self.package)

    def import_module(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        module = __import__(name, *args, **kwargs)
        if not self.scopes:
            return module
        modules = f"{self.guard.constant(sys)}.modules"
        for key in {name, getattr(module, "__name__", name)} & sys.modules.keys():
            self.guard.require_same(f"{modules}[{self.guard.constant(key)}]", sys.modules[key])
        return self.fixed(module)

    def _new_wrapper(self, value: Any, source: Source) -> Any:
        guard, kind = self.guard, type(value)
        if kind is np.ndarray and is_supported(value.dtype):
            return self._array(value, source)
        if kind in (list, tuple, *MAPPINGS) or (isinstance(value, tuple) and is_record(kind)):
            if len(value) > _LONGEST:
                return self.pass_through(value)
            return self._container(value, source)
        if kind is set and all(map(is_plain, value)):
            self._effects.track_set(value)
            guard.require_same(f"type({source})", set)
            guard.require_keys(source, value, key_spellings)
            return value
        if kind in (set, frozenset) and len(value) <= _LONGEST:
            return self._set(value, source)
        if inspect.isbuiltin(value) and type(value.__self__) in (list, np.ndarray, *MAPPINGS):
            guard.require(f"{source} == {guard.constant(value)}")
            return getattr(self.attribute(value, source, "__self__"), value.__name__)
        if kind in (types.MethodType, functools.partial):
            guard.require_same(f"type({source})", kind)
            if kind is types.MethodType:
                return kind(*(self.attribute(value, source, n) for n in ("__func__", "__self__")))
            parts = [self.attribute(value, source, name) for name in ("func", "args", "keywords")]
            return kind(parts[0], *parts[1], **parts[2])
        if kind is types.FunctionType and value.__code__ is _UNDER_ERRSTATE.__code__:
            guard.require_same(source, value)
            settings = inspect.getclosurevars(value).nonlocals["self"]
            return settings(self.attribute(value, source, "__wrapped__"))
        origin = self.origin(value)
        if kind is types.FunctionType and origin in (Origin.USER, Origin.LIBRARY):
            guard.require_distinct(source)
            copy = self._function(value, source)
            return copy if origin is Origin.USER else _substitutes.for_library(self, value, copy)
        if can_proxy(kind, self):
            guard.require_same(f"type({source})", kind)
            guard.require_distinct(source)
            return proxy_for(self, value, source)
        # A method of a built-in class is a new object on each read.
        comparison = "==" if inspect.isbuiltin(value) else "is"
        guard.require(f"{source} {comparison} {guard.constant(value)}")
        if is_record(record := value if isinstance(value, type) else kind):
            guard.require_members(record)
        if isinstance(value, types.ModuleType):
            return ModuleProxy(self, value, source)
        if isinstance(value, type) and origin is Origin.USER and can_proxy(value, self):
            return ClassProxy(self, value, source)
        if origin is Origin.TREADLE:
            if getattr(value, "_is_inlined", False):
                return self.attribute(value, source, "_traceable")
            self._static_reads.add(value)  # it works on IR, so the code that it calls runs as it is
            return value
        return _substitutes.for_value(self, value, origin)

    def attribute(self, owner: Any, source: Source, name: str) -> Any:
        expression = f"{source}.{name}" if name.isidentifier() else f"getattr({source}, {name!r})"
        return self.wrap(getattr(owner, name), self.guard.read(expression, source.path, name))

    def _has_varied(self, value: Any, path: tuple[object, ...]) -> bool:
        """A float that has changed once is likely to change again, like a time or a rate."""
        before = self.history.setdefault(path, value)
        if before is _HAS_VARIED or repr(before) != repr(value):
            self.history[path] = _HAS_VARIED
        return self.history[path] is _HAS_VARIED

    def _capture(self, value: Any, source: Source, guard_contents: Callable[[], None]) -> int:
        key = len(self.trace._arguments) + self.guard.capture(source, value)
        self.trace._captured[key] = value, functools.cache(guard_contents)
        return key

    def _number(self, value: Any, source: Source) -> Any:
        self.guard.require_same(f"type({source})", type(value))
        key = self._capture(value, source, lambda: self.guard.require_equal(source, value))
        if type(value) in (float, complex):
            number = RuntimeFloat if type(value) is float else RuntimeComplex
            return number(self.trace, operator.itemgetter(key))
        type_ = TensorType(DType.of(value.dtype), ())
        hidden = self.trace._add_hidden_input(type_, lambda known: np.asarray(known[key]))
        return TracedArray(self.trace, hidden, scalar=True)

    def _array(self, array: Any, source: Source) -> TracedArray:
        guard = self.guard
        guard.require(
            f"type({source}) is {guard.constant(np.ndarray)} and {source}.shape == {array.shape}"
            f" and {source}.dtype == {guard.constant(array.dtype)}"
        )
        guard.require_distinct(source)
        tracer = TracedArray(self.trace, self.hidden_input(array, source))
        self.identities.note(tracer, array, source)
        return tracer

    def hidden_input(self, array: Any, source: Source) -> Memory:
        def guard_contents() -> None:
            if array.nbytes > _COMPARED:
                self.forbid_reuse("Python needs the contents of a captured array of over 1 MiB")
            else:
                self.guard.require(f"{source}.tobytes() == {self.guard.constant(array.tobytes())}")

        fetch = operator.itemgetter(self._capture(array, source, guard_contents))
        value = self.trace._add_hidden_input(TensorType(DType.of(array.dtype), array.shape), fetch)
        memory = self.trace._input(value, array)
        self.unfollowed.note_input(value)
        return memory

    def _container(self, original: Any, source: Source) -> Any:
        guard, kind = self.guard, type(original)
        keys = list(original) if kind in MAPPINGS else range(len(original))
        guard.require_same(f"type({source})", kind)
        if is_record(kind):
            guard.require_members(kind)
        copy: Any = kind() if kind in MAPPINGS else []
        if not isinstance(original, tuple):
            guard.require_distinct(source)
            self.pair(original, copy, source)  # it may hold itself
        if all(map(is_plain, keys)):
            if kind in MAPPINGS:
                guard.require_keys(source, keys, key_spellings)
            else:
                guard.require(f"len({source}) == {len(original)}")
            found = [Source(guard.constant(key), (key,)) for key in keys]
            wrappers = list(keys)
        else:
            found, wrappers = self._members(original, source)
        reads = [guard.read(f"{source}[{key}]", source.path, *key.path) for key in found]
        items = [self.wrap(original[key], read) for key, read in zip(keys, reads, strict=True)]
        if isinstance(original, tuple):
            return getattr(kind, "_make", kind)(items)
        fill(copy, dict(zip(wrappers, items, strict=True)) if kind in MAPPINGS else items)
        self._effects.track(original, copy)
        return copy

    def _set(self, original: Any, source: Source) -> Any:
        self.guard.require_same(f"type({source})", type(original))
        if type(original) is frozenset:
            return frozenset(self._members(original, source)[1])
        self.guard.require_distinct(source)
        copy = self.pair(original, set(), source)  # a member may lead back to it
        copy.update(self._members(original, source)[1])
        self._effects.track(original, copy)
        return copy

    def _members(self, holder: Any, source: Source) -> tuple[list[Source], list[Any]]:
        """The wrappers of a dict's keys or a set's members, which the function will look up."""
        listed = self.guard.read(f"list({source})", source.path, "members")
        self.guard.require(f"len({listed}) == {len(holder)}")
        found = [self.guard.read(f"{listed}[{k}]", listed.path, k) for k in range(len(holder))]
        return found, [self.wrap(*pair) for pair in zip(list(holder), found, strict=True)]

    def working_copy(self, namespace: Any) -> Any:
        """Where the trace keeps what it assigns in a module's or an object's dict, or None."""
        if id(namespace) in self.scopes:
            return self.scopes[id(namespace)]
        return self._wrappers.get(id(namespace), (None, None))[1]

    def _function(self, function: types.FunctionType, source: Source) -> types.FunctionType:
        guard, code, real = self.guard, function.__code__, function.__globals__
        guard.require(
            f"type({source}) is {guard.constant(types.FunctionType)} and {source}.__code__ is"
            f" {guard.constant(code)} and {source}.__globals__ is {guard.constant(real)}"
        )
        real = real.real if isinstance(real, Globals) else real
        if id(real) not in self.scopes:
            self.scopes[id(real)] = Globals(self, real)
            noticed(self.scopes[id(real)])
        scope, cells, fresh = self.scopes[id(real)], [], []
        for k, (name, cell) in enumerate(cells_of(function).items()):
            read = guard.read(f"{source}.__closure__[{k}]", source.path, k)
            if name == "__class__":
                cells.append(cell)
            elif id(cell) in self._wrappers:
                cells.append(self.wrap(cell, read))
            else:
                cells.append(self.pair(cell, types.CellType(), read))
                fresh.append((cell, cells[-1], read))
        runtime = _statements if self.origin(function) is Origin.USER else None
        copy = types.FunctionType(
            hooked(code, runtime), scope, function.__name__, None, tuple(cells)
        )
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(copy, name, getattr(function, name))
        self.pair(function, copy, source)  # it may call itself
        for cell, new, read in fresh:
            if cell_contents(cell) is MISSING:
                self.forbid_reuse("a variable of an enclosing function has no value yet")
            else:
                new.cell_contents = self.attribute(cell, read, "cell_contents")
            self._effects.track(cell, new)
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            if getattr(function, name):
                setattr(copy, name, self.attribute(function, source, name))
            elif name == "__dict__":
                guard.require(f"not {source}.__dict__")
                self._effects.track(vars(function), vars(copy))
        for name in class_body_names(code):  # a class body looks past `__missing__`
            if name in real and name not in scope:
                scope[name] = scope.__missing__(name)
        return copy

    def export(self, value: Any) -> Any:
        """The real thing for a value that leaves the trace."""
        return self._effects.export(value)

    def finish(self) -> None:
        self._effects.finish()
        if not self._static_reads.complete:
            self.forbid_reuse("an op or a kernel of yours reads something that can change in place")
        elif self._static_reads.reads_anything:
            self.guard.require(f"{self.guard.constant(self._static_reads)}.is_current()")
        self.history[_WAS_NOT_REUSABLE] = self.guard.retrace_reason is not None

    def close(self) -> None:
        """A function that was made in the trace and outlives it sees the real globals."""
        for scope in self.scopes.values():
            scope.capture = None
            for name in [name for name in scope if not name.startswith("__")]:
                del scope[name]
        self.scopes.clear()
        self.unfollowed.close()
        self.identities, self.unfollowed = Identities(self), Unfollowed(self)
