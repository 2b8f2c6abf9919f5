"""Find and replace the children of any statement or expression, from its attrs fields.

The annotation of a field, or its flag from `_fields.py`, gives it one of the roles in `Fields`. It
may also hold None or a tuple of such children. Any other field must be plain data, so that no child
can be overlooked.
"""

import enum
import operator
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import attrs

from treadle._errors import IRError
from treadle.ir._failure import Failure
from treadle.ir._fields import ROLE, Binder
from treadle.ir._indices._addressing import plain_mask
from treadle.ir._indices._index import Index
from treadle.ir._kernels._expr import Expr
from treadle.ir._kernels._kernel import Block

_T = TypeVar("_T")
_NO_CHILDREN = (Binder, int, float, str, enum.Enum, Failure, types.NoneType)


@attrs.frozen
class Fields:
    """The names of a class's fields, by role. Only statements write, declare or hold blocks."""

    roles: tuple[tuple[str, str], ...]  # each field that has a role, with that role
    operands: tuple[str, ...] = ()  # Expr: a value that the node uses
    blocks: tuple[str, ...] = ()  # Block
    indices: tuple[str, ...] = ()  # Index
    masks: tuple[str, ...] = ()  # Mask, with the converter `plain_mask`
    reads: tuple[str, ...] = ()  # Access, flagged READ
    writes: tuple[str, ...] = ()  # Access, flagged WRITTEN
    hints: tuple[str, ...] = ()  # Access, flagged HINTED
    declared: tuple[str, ...] = ()  # Temp or Var, flagged DECLARED
    names: tuple[str, ...] = ()  # any other Temp, Var or Buffer, such as a loop's variable


def _leaf_types(hint: Any) -> Iterator[Any]:
    """The types in an annotation, without the tuples and unions around them."""
    if typing.get_origin(hint) in (tuple, types.UnionType):
        for argument in typing.get_args(hint):
            yield from _leaf_types(argument)
    elif hint is not ...:
        yield hint


def _role(cls: type, field: Any, hint: Any) -> str | None:
    if ROLE in field.metadata:
        return str(field.metadata[ROLE])
    if field.converter is plain_mask:
        return "masks"
    if hint == Block:
        return "blocks"
    if hint in (Expr, Expr | None, tuple[Expr, ...]):
        return "operands"
    if hint in (Index, Index | None, tuple[Index, ...]):
        return "indices"
    leaves = list(_leaf_types(hint))
    if not all(isinstance(leaf, type) and issubclass(leaf, _NO_CHILDREN) for leaf in leaves):
        raise IRError(f"cannot tell which children {cls.__name__}.{field.name} holds from {hint}")
    return "names" if any(issubclass(leaf, Binder) for leaf in leaves) else None


class _FieldTable(dict[type, Fields]):
    """Analyses each class once. Every step of a walk asks, and a dict is the quickest to answer."""

    def __missing__(self, cls: type) -> Fields:
        if not attrs.has(cls):
            raise IRError(f"{cls.__name__} is not a statement or an expression")
        hints = typing.get_type_hints(cls)
        found = [(f.name, _role(cls, f, hints.get(f.name, Any))) for f in attrs.fields(cls)]
        roles = tuple((name, role) for name, role in found if role)
        by_role = {role: tuple(name for name, r in roles if r == role) for _, role in roles}
        if issubclass(cls, Expr) and by_role.keys() & {"writes", "declared", "blocks"}:
            raise IRError(f"{cls.__name__} has an effect, so it must be a statement")
        self[cls] = Fields(roles, **by_role)
        return self[cls]


FIELDS = _FieldTable()


def children(node: object, names: tuple[str, ...]) -> list[Any]:
    """All that these fields of the node hold, in order."""
    found: list[Any] = []
    for name in names:
        value = getattr(node, name)
        if isinstance(value, (tuple, list)):
            found += value
        elif value is not None:
            found.append(value)
    return found


def rebuild(node: _T, functions: Mapping[str, Callable[[Any], Any]]) -> _T:
    """The node with each child passed through the function for its role, if one is given.

    A block or a mask goes through as a whole. If no child changes, the result is the node itself.
    """
    changes = {}
    for name, role in FIELDS[type(node)].roles:
        if function := functions.get(role):
            old = getattr(node, name)
            if isinstance(old, (tuple, list)) and role not in ("blocks", "masks"):
                new = tuple(map(function, old))
                if not all(map(operator.is_, new, old)):
                    changes[name] = new
            elif old is not None and (new := function(old)) is not old:
                changes[name] = new
    return attrs.evolve(node, **changes) if changes else node  # type: ignore[misc]


def unknown_node(node: object, reader: str) -> IRError:
    """The error of a `reader` that needs the meaning of every node, and does not know this one."""
    return IRError(f"{reader} has no rule for {type(node).__name__}")
