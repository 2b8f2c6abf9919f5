"""Tell from its bytecode what a function reads, for code that builds IR and so is not wrapped."""

import builtins
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from treadle.ir import HostCall, HostFunction
from treadle.plugins.numpy._introspection._bytecode import cells_of, instructions, nested_code
from treadle.plugins.numpy._introspection._immutable import is_immutable
from treadle.plugins.numpy._tracer._guard import MISSING

_UNTRACKABLE = frozenset(("IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"))
_COMPUTING = ("compute", "compute_into", "compute_on_threads")
_CONSTRUCTORS = frozenset(("__new__", "__init__", "__attrs_pre_init__", "__attrs_post_init__"))


@attrs.define
class StaticReads:
    """The globals, closure cells and module attributes that a function and its callees read.

    `complete` is false if they read anything that can change in place, such as an array.
    """

    complete: bool = True
    _seen: list[tuple[Callable[[], object], object]] = attrs.Factory(list)
    _visited: set[object] = attrs.Factory(set)

    @property
    def reads_anything(self) -> bool:
        return bool(self._seen)

    def is_current(self) -> bool:
        return all(read() is value for read, value in self._seen)

    def add(self, value: object) -> None:
        if type(value).__module__.startswith("treadle"):
            value = getattr(value, "_traceable", value)
        if is_immutable(value):
            return
        is_host_call = isinstance(value, type) and issubclass(value, HostCall)
        if isinstance(value, HostFunction):
            self.add(value.infer)  # the function itself runs in every call, and not in the trace
        elif not (is_host_call or isinstance(value, types.FunctionType)):
            self.complete = False
        elif value not in self._visited:
            self._visited.add(value)
            if isinstance(value, types.FunctionType):
                self._add_function(value)
            else:
                self._add_host_call(value)

    def _add_host_call(self, cls: Any) -> None:
        """Watch all that can run when a node is built. What `compute` reads shapes no trace."""
        for field in attrs.fields(cls):
            if field.name in attrs.fields_dict(HostCall):
                continue
            self.add(field.converter)
            if field.default is not attrs.NOTHING:
                self.add(field.default)
        names = {
            name for base in cls.__mro__ if base not in HostCall.__mro__ for name in vars(base)
        }
        for name in names:
            if name.startswith("__") and name not in _CONSTRUCTORS:
                continue
            member = self._read(functools.partial(getattr, cls, name, MISSING))
            if name not in _COMPUTING and not _is_made_by_attrs(member):
                self.add(member.fget if isinstance(member, property) else member)

    def _read(self, read: Callable[[], object]) -> Any:
        self._seen.append((read, read()))
        return self._seen[-1][1]

    def _entry(self, namespace: dict[str, Any], name: str) -> Any:
        return self._read(lambda: namespace.get(name, MISSING))

    def _add_function(self, function: types.FunctionType) -> None:
        code = self._read(lambda: function.__code__)
        for default in self._read(lambda: function.__defaults__) or ():
            self.add(default)
        for name in self._read(lambda: function.__kwdefaults__) or ():
            self.add(self._entry(function.__kwdefaults__ or {}, name))
        cells = cells_of(function)
        for operation, name, attributes in _reads(code):
            if operation in _UNTRACKABLE or (operation == "STORE_DEREF" and name in cells):
                self.complete = False
            if not self.complete:
                return
            if operation == "LOAD_GLOBAL":
                if (value := self._entry(function.__globals__, name)) is MISSING:
                    value = self._entry(vars(builtins), name)
            elif operation == "LOAD_DEREF" and name in cells:
                value = self._read(functools.partial(cell_contents, cells[name]))
            else:
                continue
            while attributes and isinstance(value, types.ModuleType):
                value = self._entry(vars(value), attributes.pop(0))
            self.complete &= not attributes or is_immutable(value)
            self.add(value)


def _is_made_by_attrs(member: object) -> bool:
    if isinstance(member, types.FunctionType):
        return member.__code__.co_filename.startswith("<attrs generated")
    return isinstance(member, types.MemberDescriptorType)  # the slot of a field


def cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _reads(code: types.CodeType) -> Iterator[tuple[str, Any, list[str]]]:
    """Each instruction, in nested code too, with its operand and the attributes read from it."""
    for listed in map(instructions, nested_code(code)):
        for position, instruction in enumerate(listed):
            attributes = []
            for later in range(position + 1, len(listed)):
                if listed[later].opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    break
                attributes.append(listed[later].argval)
            yield instruction.opname, instruction.argval, attributes
