"""The variables of a rewritten function: its flags for jumps, and what it may find in one."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from treadle import UnsupportedError, ops
from treadle.ir import TensorType, Value
from treadle.plugins.numpy._control._state._forms import Choice, Form, Group, OneOf, Part, Same
from treadle.plugins.numpy._control._state._snapshot import DEAD, UNBOUND, Slot, Tracked
from treadle.plugins.numpy._introspection._bytecode import cells_of
from treadle.plugins.numpy._tracer._base import Trace

Names = frozenset[str]


class AmbiguousError(UnsupportedError):
    """A variable is read whose type the path decides."""


class Jumps(Tracked):
    """How one call of a function has left its statements. A region makes the flags traced."""

    def __init__(self, variables: Names) -> None:
        self.variables = variables
        self.result: Any = DEAD
        self.resume()

    def resume(self) -> None:
        self.skips: Any = False  # the rest of the trip or of the function
        self.stops: Any = False  # the loop
        self.has_returned: Any = False

    def dead_among(self, dead: tuple[Names, ...]) -> Names:
        """Given the dead variables for going on, and for a `continue`, a `break` and a `return`."""
        possible = (
            self.skips is not True,
            self.skips is not False and self.stops is not True,
            self.stops is not False and self.has_returned is not True,
            self.has_returned is not False,
        )
        ends = (names for names, may_be in zip(dead, possible, strict=True) if may_be)
        return self.variables.intersection(*ends)


@attrs.frozen
class Variables:
    """The names of the slots that some blocks use. Only these can hold a `Choice`."""

    names: dict[Slot, str]

    @classmethod
    def of(cls, jumps: Jumps, blocks: Iterable[Callable[..., Any]]) -> Variables:
        functions = [block for block in blocks if type(block) is types.FunctionType]
        cells = {name: cell for block in functions for name, cell in cells_of(block).items()}
        names = {Slot(cell): name for name, cell in cells.items() if name in jumps.variables}
        return cls({**names, Slot(vars(jumps), "result"): "<result>"})

    def require_carried(self, forms: dict[Slot, Form], held: Iterable[Any]) -> None:
        """`held` is what the slots hold on one path."""
        for slot, form in forms.items():
            if type(form) is OneOf and slot not in self.names:
                raise AmbiguousError(
                    f"depending on the data, the item or attribute {slot.key!r} is"
                    f" {form.describe()}. Give it one type on every path."
                )
        containers = [id(c) for item in held for c in _containers(item)]
        is_rebuilt = any(type(form) is not Same and _has_group(form) for form in forms.values())
        if is_rebuilt and len(set(containers)) < len(containers):
            raise UnsupportedError("it leaves one list or dict under two names")


def _has_group(form: Form) -> bool:
    return any(type(option) is Group for option in getattr(form, "options", [form]))


def _containers(held: Any) -> Iterable[Any]:
    if type(held) in (list, dict):
        yield held
    if type(held) in (list, tuple, dict):
        for item in held.values() if type(held) is dict else held:
            if item is not held:
                yield from _containers(item)


def value_of(trace: Trace, part: Part) -> Value:
    """A part that is not in use is zeros. An extent that is not known out here is 0."""
    if not isinstance(part, TensorType):
        return part if isinstance(part, Value) else part._value
    shape = [extent if trace._can_use(extent) else 0 for extent in part.shape]
    return ops.broadcast_to(ops.constant(0, part.dtype), shape)


def resolved(choice: Choice) -> Any:
    """The one thing that code can go on with. The program checks that it is not `None` or unset."""
    options = [held for _, held in choice.options.values()]
    usable = [held for held in options if held is not UNBOUND]
    if len(usable) == 2:
        usable = [held for held in usable if held is not None]
    if len(usable) > 1:
        forms = (form for form, held in choice.options.values() if held is not UNBOUND)
        raise AmbiguousError(
            f"depending on the data, this is {' or '.join(form.describe() for form in forms)}."
            " Only numbers, and arrays of one dtype and rank, can differ so."
        )
    problem = "a variable is None, or has no value, on the path that the data has taken"
    choice.trace._checks.require(choice.is_chosen(usable[0]), problem)
    return usable[0]
