"""The Python variables that a hand-written kernel can reach: names, items and attributes.

A walk starts at the running frames, and enters containers, the user's objects and functions, and
the globals that their code names. The same program gives the same paths in every run.
"""

import collections
import ctypes
import functools
import gc
import itertools
import operator
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.ir import Symbolic
from treadle.plugins.numpy._introspection._bytecode import cells_of, names_in
from treadle.plugins.numpy._introspection._frames import (
    is_installed,
    is_stdlib,
    is_treadles,
    package_of,
)

ABSENT: Any = object()
"""The value of a name, a key or an attribute that is not there."""
_PLAIN = (int, float, complex, str, bytes, range)
_RECORDS = ("types", "collections", "argparse")  # their objects hold a user's attributes
_IMMUTABLE_TYPE = 1 << 8
_LONG_TABLE = 1024  # items

Path = tuple[object, ...]


class Holder(NamedTuple):
    """A frame, a container or an object. `label` and `spell` give the name of a variable in it."""

    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], None]
    label: str
    spell: str

    @property
    def holds_names(self) -> bool:
        """Whether its variables are locals, of which a program cannot ask if they exist."""
        return self.spell == "{1}"

    def name(self, key: object) -> str:
        return self.spell.format(self.label, key)


def is_library(module: object) -> bool:
    """Whether a module is Python's, NumPy's or Treadle's. No variable of a kernel lies in those."""
    return is_treadles(str(module)) or package_of(module) == "numpy" or is_stdlib(module)


def _is_users(kind: type) -> bool:
    if kind.__module__ == "builtins":  # as is that of a class from `exec`
        return not kind.__flags__ & _IMMUTABLE_TYPE
    return not is_library(kind.__module__)


def _is_foreign_code(value: object, running: set[str]) -> bool:
    """Whether it is a class or a function of an installed package that is not writing the kernel.

    Through its globals, a walk would go on into all of that package and those that it imports.
    """
    if not issubclass(type(value), type | types.FunctionType):
        return False
    package = package_of(value.__module__)
    path = getattr(sys.modules.get(package), "__file__", None)
    return package not in running and is_installed(str(path))


def _is_table(value: Any) -> bool:
    """Whether it is a long list of numbers or strings, which counts as one variable."""
    is_long = type(value) in (list, tuple) and len(value) > _LONG_TABLE
    return is_long and set(map(type, value)).issubset(_PLAIN)


def reachable(
    frames: Sequence[types.FrameType], unwrap: Callable[[Any], Any]
) -> dict[Path, Holder]:
    """Every holder by its path, which starts with a frame's number. `unwrap` sees each value."""
    running = {package_of(frame.f_globals.get("__name__")) for frame in frames}
    found: dict[Path, Holder] = {}
    seen: dict[int, object] = {}
    pending = collections.deque[tuple[Path, str, Any]](
        ((number,), "", frame) for number, frame in enumerate(frames)
    )
    while pending:
        path, label, value = pending.popleft()
        if id(value) in seen or _is_foreign_code(value, running) or _is_table(value):
            continue
        seen[id(value)] = value
        for number, holder in enumerate(_holders(value, label)):
            found[(*path, number)] = holder
            for position, (key, item) in enumerate(holder.read().items()):
                if type(item := unwrap(item)) not in _PLAIN:
                    step = key if type(key) is str else position
                    pending.append(((*path, number, step), holder.name(key), item))
    return found


def _holders(value: Any, label: str) -> Iterator[Holder]:
    kind = type(value)
    if kind is types.FrameType:
        yield Holder(lambda: dict(value.f_locals), functools.partial(_set_local, value), "", "{1}")
        yield from _globals(value.f_globals, value.f_code)
    elif kind is types.FunctionType and not is_library(value.__module__):
        yield _closure(value)
        yield from _globals(value.__globals__, value.__code__)
        yield _fixed(label, value.__defaults__, value.__kwdefaults__)
        yield _attributes(value, label)
    elif kind is types.FunctionType:  # such as the wrapper that `contextmanager` makes
        yield _fixed(label, vars(value).get("__wrapped__"))
    elif kind is types.MethodType:
        yield _fixed(label, value.__self__, value.__func__)
    elif kind is types.BuiltinMethodType:  # such as `items.append`
        yield _fixed(label, value.__self__)
    elif kind is functools.partial:
        yield _fixed(label, value.func, value.args, value.keywords)
    elif issubclass(kind, type):
        if _is_users(value):
            yield _attributes(value, value.__name__)
            yield _fixed(label, *value.__bases__)
    else:
        if issubclass(kind, list | tuple | collections.deque):
            yield _items(value, label, lambda: dict(enumerate(value)))
        elif issubclass(kind, dict):
            yield _items(value, label, lambda: dict(value))
        if _is_users(kind) or kind.__module__ in _RECORDS:
            yield _attributes(value, label)
            yield _fixed(label, kind)


def _fixed(label: str, *parts: object) -> Holder:
    """Parts that never change themselves, but that may lead to variables."""
    return _items(parts, label, lambda: dict(enumerate(parts)))._replace(spell="{0}")


def _items(container: Any, label: str, read: Callable[[], dict[Any, Any]]) -> Holder:
    def write(key: Any, value: Any) -> None:
        if isinstance(container, dict) and value is ABSENT:
            container.pop(key, None)
        elif isinstance(container, dict) or (
            not isinstance(container, tuple) and key < len(container)
        ):
            container[key] = value

    return Holder(read, write, label, "{0}[{1!r}]")


def _attributes(owner: Any, label: str) -> Holder:
    is_class = issubclass(type(owner), type)
    slots = {
        name: member
        for base in (() if is_class else type(owner).__mro__)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and _is_users(base)
    }

    def read() -> dict[str, Any]:
        found = dict(_or_absent(object.__getattribute__, owner, "__dict__", otherwise={}))
        found.update({name: _or_absent(slot.__get__, owner) for name, slot in slots.items()})
        return {name: item for name, item in found.items() if not _is_special(name)}

    def write(name: str, value: Any) -> None:
        base: Any = type if is_class else object  # past a frozen class's own `__setattr__`
        if value is ABSENT:
            _or_absent(base.__delattr__, owner, name)
        else:
            base.__setattr__(owner, name, value)

    return Holder(read, write, label, "{0}.{1}")


def _is_special(name: object) -> bool:
    return str(name).startswith("__") and str(name).endswith("__")


def _or_absent(function: Callable[..., Any], *arguments: Any, otherwise: Any = ABSENT) -> Any:
    try:
        return function(*arguments)
    except (AttributeError, ValueError):  # no such attribute, or an empty cell
        return otherwise


def _closure(function: types.FunctionType) -> Holder:
    cells = cells_of(function)

    def read() -> dict[str, Any]:
        found = {name: _or_absent(getattr, cell, "cell_contents") for name, cell in cells.items()}
        return {name: value for name, value in found.items() if value is not ABSENT}

    return Holder(read, lambda name, x: setattr(cells[name], "cell_contents", x), "", "{1}")


def _globals(namespace: dict[str, Any], code: types.CodeType) -> Iterator[Holder]:
    """The globals that the code names, and what it names in the user's modules among them."""
    names = names_in(code)

    def named(space: dict[str, Any], prefix: str) -> Holder:
        holder = _items(space, prefix, lambda: {n: space[n] for n in names if n in space})
        return holder._replace(spell="{0}{1}")

    yield named(namespace, "")
    for name in names:
        module = namespace.get(name)
        if type(module) is types.ModuleType and not is_library(module.__name__):
            yield named(vars(module), f"{name}.")


def _set_local(frame: types.FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # there `f_locals` is a copy, which debuggers write back so
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def fingerprint(value: Any) -> object:
    """What is equal for two values, or for one at two times, unless a program can tell them apart.

    The items of a list and the attributes of an object are variables of their own, and left out.
    """
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, np.generic):
        return kind, repr(value)
    if issubclass(kind, Symbolic):
        return kind, value
    if _is_table(value):
        return kind, tuple(value)
    if issubclass(kind, tuple):
        return kind, *map(fingerprint, value)
    return id(value), _progress(value)


def _progress(value: Any) -> object:
    """How far an object has changed in ways that its items and attributes do not show."""
    kind = type(value)
    if issubclass(kind, list | collections.deque):
        return len(value)
    if issubclass(kind, set):
        return frozenset(map(id, value))
    if issubclass(kind, np.ndarray):
        in_place = value.flags.c_contiguous and value.dtype.kind in "biufc"
        return zlib.crc32(value.data if in_place else value.tobytes())
    if kind is bytearray:
        return bytes(value)
    if kind is types.GeneratorType:
        frame = value.gi_frame
        return frame and (frame.f_lasti, *map(fingerprint, frame.f_locals.values()))
    if kind is itertools.count:
        return repr(value)
    if kind is types.BuiltinMethodType:
        return _progress(value.__self__)
    if kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__"):
        # One iterator often draws on others, as `zip` and `enumerate` do.
        parts = gc.get_referents(value)
        parts += [item for part in parts if type(part) is tuple for item in part]
        inner = (part for part in parts if hasattr(type(part), "__next__"))
        return operator.length_hint(value), *map(_progress, inner)
    return None
