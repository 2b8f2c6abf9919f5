"""What a variable may hold after a branch, or between trips, and the graph values that carry it.

A *form* takes what a variable holds apart into *parts*, and builds it again from a region's
results. The form of a variable is the join of those that it has on each path.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import DType, Shape, TensorType, Value
from treadle.plugins.numpy._control._state._snapshot import DEAD, UNBOUND, Snapshot
from treadle.plugins.numpy._introspection._immutable import is_plain
from treadle.plugins.numpy._nesting import MAPPINGS, is_sequence
from treadle.plugins.numpy._tracer._array import TracedArray, is_supported, lift
from treadle.plugins.numpy._tracer._base import Trace, Tracer
from treadle.plugins.numpy._tracer._floats import RuntimeFloat
from treadle.plugins.numpy._tracer._memory import Order
from treadle.plugins.numpy._tracer._scalars._mixed import number_of, type_of, values_of
from treadle.plugins.numpy._tracer._scalars._number_types import NumberType
from treadle.plugins.numpy._tracer._sizes import SymbolicInt

Part: TypeAlias = Value | TracedArray | TensorType
"""An array is a part by itself, since it may share memory. A type stands for a part not in use."""
_NUMBERS = (bool, int, float, complex, np.number, np.bool_)


class Form:
    def join(self, trace: Trace, other: Any) -> Form | None:
        """One that covers both, given another of its class. None if that takes a `OneOf`."""
        return self if self == other else None

    def blanks(self) -> list[TensorType]:
        return []

    def parts(self, trace: Trace, held: Any) -> Sequence[Part]:
        return []

    def build(self, trace: Trace, parts: Iterator[Any]) -> Any:
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError


@attrs.frozen(eq=False)
class Same(Form):
    """One object, or equal constants."""

    held: Any

    def __eq__(self, other: Any) -> bool:
        if type(other) is not Same or type(a := self.held) is not type(b := other.held):
            return False
        if type(a) is SymbolicInt:
            return bool(a._index == b._index)
        return a is b or (is_plain(a) and repr(a) == repr(b))

    def __hash__(self) -> int:
        return hash(type(self.held))

    def build(self, trace: Trace, parts: Iterator[Any]) -> Any:
        return self.held

    def describe(self) -> str:
        return repr(self.held) if is_plain(self.held) else f"one {self.held.__class__.__name__}"


@attrs.frozen
class Number(Form):
    type: NumberType

    def join(self, trace: Trace, other: Number) -> Form | None:
        return Number(joint) if (joint := self.type.join(other.type)) else None

    def blanks(self) -> list[TensorType]:
        return [TensorType(dtype, ()) for dtype in self.type.dtypes]

    def parts(self, trace: Trace, held: Any) -> Sequence[Part]:
        if type(held) is TracedArray and not held._scalar:
            held = held[()]
        return values_of(trace, held, self.type)

    def build(self, trace: Trace, parts: Iterator[Any]) -> Any:
        return number_of(trace, self.type, [next(parts) for _ in self.blanks()])

    def describe(self) -> str:
        return f"a number of type {self.type.promoted}"


@attrs.frozen
class Array(Form):
    dtype: DType
    rank: int
    order: Order
    refusal: str | None
    shape: Shape = attrs.field(eq=False)

    def join(self, trace: Trace, other: Array) -> Form | None:
        if (self.dtype, self.rank) != (other.dtype, other.rank):
            return None
        order = None if self.order is None or other.order is None else self.order | other.order
        return attrs.evolve(other, order=order, refusal=self.refusal or other.refusal)

    def blanks(self) -> list[TensorType]:
        return [TensorType(self.dtype, self.shape)]

    def parts(self, trace: Trace, held: Any) -> Sequence[Part]:
        return [lift(trace, held)]

    def build(self, trace: Trace, parts: Iterator[Any]) -> Any:
        array = next(parts)
        if not array._memory.root.is_input:
            array._memory.order = self.order
            array._memory.refusal = self.refusal and "this may be an array that is read-only"
        return array

    def describe(self) -> str:
        return f"an array of {self.dtype} with rank {self.rank}"


@attrs.frozen
class Bare(Form):
    """A value of the graph, which no tracer wraps."""

    type: TensorType

    def blanks(self) -> list[TensorType]:
        return [self.type]

    def parts(self, trace: Trace, held: Any) -> Sequence[Part]:
        return [held]

    def build(self, trace: Trace, parts: Iterator[Any]) -> Any:
        return next(parts)


@attrs.frozen
class Group(Form):
    """A tuple, or a list or a dict that the body has made."""

    kind: type
    keys: tuple[Any, ...] | None
    members: tuple[Form, ...]

    def join(self, trace: Trace, other: Group) -> Form | None:
        if (self.kind, self.keys, len(self.members)) != (
            other.kind,
            other.keys,
            len(other.members),
        ):
            return None
        joined = [_alike(trace, *pair) for pair in zip(self.members, other.members, strict=True)]
        return None if None in joined else attrs.evolve(self, members=tuple(filter(None, joined)))

    def blanks(self) -> list[TensorType]:
        return [blank for member in self.members for blank in member.blanks()]

    def parts(self, trace: Trace, held: Any) -> Sequence[Part]:
        pairs = zip(self.members, held if self.keys is None else held.values(), strict=True)
        return [part for member, item in pairs for part in member.parts(trace, item)]

    def build(self, trace: Trace, parts: Iterator[Any]) -> Any:
        items = [member.build(trace, parts) for member in self.members]
        if self.keys is None:
            return getattr(self.kind, "_make", self.kind)(items)
        return self.kind(zip(self.keys, items, strict=True))

    def describe(self) -> str:
        members = ", ".join(member.describe() for member in self.members)
        return f"a new {self.kind.__name__} of {members or 'nothing'}"


@attrs.frozen(eq=False)
class Choice:
    """What a variable holds if the path decides its type, or whether it has a value at all."""

    trace: Trace
    tag: Value
    options: dict[int, tuple[Form, Any]]
    """By the value of the tag."""

    def is_chosen(self, held: Any) -> Value:
        """Whether it is `None`, say."""
        found = (k for k, (_, option) in self.options.items() if option is held)
        return ops.equal(self.tag, next(found, -1))

    def require_bound(self) -> None:
        if any(held is UNBOUND for _, held in self.options.values()):
            is_bound = ops.equal(self.is_chosen(UNBOUND), False)
            self.trace._checks.require(is_bound, "a variable has no value")

    def narrowed(self, form: Form) -> Any:
        """What is left of it, given that it is of this form."""
        wanted = getattr(form, "options", [form])
        options = {
            k: option
            for k, option in self.options.items()
            if any(_alike(self.trace, option[0], each) for each in wanted)
        }
        if len(options) > 1:
            return attrs.evolve(self, options=options)
        return next(iter(options.values()))[1]


@attrs.frozen
class OneOf(Form):
    options: tuple[Form, ...]
    snapshot: Snapshot = attrs.field(eq=False)

    def blanks(self) -> list[TensorType]:
        return [TensorType(DType.INT8, ()), *(b for form in self.options for b in form.blanks())]

    def place_of(self, trace: Trace, form: Form) -> int:
        return next(k for k, own in enumerate(self.options) if _alike(trace, own, form))

    def parts(self, trace: Trace, held: Any) -> Sequence[Part]:
        is_choice = type(held) is Choice
        given: dict[int, Any] = (
            held.options if is_choice else {0: (form_of(self.snapshot, held), held)}
        )
        found, tag = dict[int, Any](), None
        for old, (form, option) in given.items():
            if (place := self.place_of(trace, form)) in found:
                raise UnsupportedError(f"a variable may be {self.describe()}")
            found[place], new = option, ops.constant(place, DType.INT8)
            tag = new if tag is None else ops.where(ops.equal(held.tag, old), new, tag)
        assert tag is not None
        each = (parts_of(trace, form, found.get(k, DEAD)) for k, form in enumerate(self.options))
        return [tag, *(part for parts in each for part in parts)]

    def build(self, trace: Trace, parts: Iterator[Any]) -> Any:
        tag = next(parts)
        return Choice(trace, tag, dict(enumerate((f, f.build(trace, parts)) for f in self.options)))

    def describe(self) -> str:
        return " or ".join(form.describe() for form in self.options if form != Same(UNBOUND))


def is_number(held: Any) -> bool:
    if isinstance(held, np.generic) and not isinstance(held, Tracer):
        return is_supported(held.dtype)
    return type(held) in _NUMBERS or (isinstance(held, Tracer) and isinstance(held, _NUMBERS))


def form_of(snapshot: Snapshot, held: Any) -> Form | None:
    """None for what is dead. `snapshot` tells the objects that the body has made."""
    trace, kind = snapshot.capture.trace, type(held)
    if held is DEAD:
        return None
    is_on_host = isinstance(held, RuntimeFloat) or (kind is SymbolicInt and held._is_known())
    if is_on_host or (is_plain(held) and kind is not tuple) or held is UNBOUND:
        return Same(held)
    if kind is Choice:
        return OneOf(tuple(form for form, _ in held.options.values()), snapshot)
    if kind is Value:
        return Bare(held.type)
    if hasattr(kind, "_form"):
        return held._form()  # type: ignore[no-any-return]
    if is_number(held):
        return Number(type_of(trace, held))
    if type(array := lift(trace, held)) is TracedArray:
        memory = array._memory
        order = None if memory.parent else memory.order
        return Array(DType.of(array.dtype), array.ndim, order, memory.write_refusal(), memory.shape)
    if isinstance(held, tuple) and is_sequence(held):
        return _group(snapshot, held)
    if snapshot.is_old(held):
        return Same(held)
    if (
        kind in (list, *MAPPINGS)
        and id(held) not in trace._held_containers
        and all(map(is_plain, held if kind is not list else ()))
    ):
        return _group(snapshot, held)
    raise UnsupportedError(
        f"it makes a {held.__class__.__name__} that is used afterwards. Only numbers, arrays, and"
        " tuples, lists and dicts of them can be."
    )


def _group(snapshot: Snapshot, held: Any) -> Form:
    keys = tuple(held) if type(held) in MAPPINGS else None
    members = [form_of(snapshot, item) for item in (held if keys is None else held.values())]
    return Group(type(held), keys, tuple(filter(None, members)))


def _as_number(trace: Trace, form: Form, other: Form) -> Form:
    if type(form) is Same and is_number(form.held):
        return Number(type_of(trace, form.held))
    is_fresh_scalar = type(form) is Array and not form.rank and not form.order  # as `where` gives
    if is_fresh_scalar and type(form) is Array and type(other) is not Array:
        return Number(NumberType(frozenset([form.dtype])))
    return form


def _alike(trace: Trace, first: Form, second: Form) -> Form | None:
    if first == second:
        return second
    first, second = _as_number(trace, first, second), _as_number(trace, second, first)
    return first.join(trace, second) if type(first) is type(second) else None


def join(snapshot: Snapshot, first: Form | None, second: Form | None) -> Form | None:
    if first is None or second is None:
        return first or second
    trace = snapshot.capture.trace
    options = list(first.options) if type(first) is OneOf else [first]
    for form in second.options if type(second) is OneOf else [second]:
        joints = [_alike(trace, own, form) for own in options]
        place = next((k for k, joint in enumerate(joints) if joint), len(options))
        options[place : place + 1] = [next(filter(None, joints), form)]
    return options[0] if len(options) == 1 else OneOf(tuple(options), snapshot)


def parts_of(trace: Trace, form: Form, held: Any) -> Sequence[Part]:
    return form.blanks() if held is DEAD else form.parts(trace, held)


def array_positions(form: Form) -> list[int]:
    """Which of its parts are arrays."""

    def marks(form: Form) -> list[bool]:
        if type(form) not in (Group, OneOf):
            return [type(form) is Array] * len(form.blanks())
        return [False] * (type(form) is OneOf) + [m for each in _members(form) for m in marks(each)]

    return [k for k, is_array in enumerate(marks(form)) if is_array]


def _members(form: Any) -> tuple[Form, ...]:
    return form.members if type(form) is Group else form.options


def map_numbers(function: Callable[[NumberType], NumberType], form: Form) -> Form:
    if type(form) is Group:
        return attrs.evolve(form, members=tuple(map_numbers(function, m) for m in form.members))
    if type(form) is OneOf:
        return attrs.evolve(form, options=tuple(map_numbers(function, o) for o in form.options))
    return Number(function(form.type)) if type(form) is Number else form
