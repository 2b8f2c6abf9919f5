"""Flags that tell the structural hash and the traversals how to read an IR class."""

from types import MappingProxyType
from typing import Any

import attrs

UNHASHED = MappingProxyType({"treadle.unhashed": True})
"""Field metadata for a label or a derived value: it says nothing about what a program does."""

# Field metadata for what an annotation cannot say about a field of a statement or an expression.
ROLE = "treadle.role"
READ = MappingProxyType({ROLE: "reads"})
WRITTEN = MappingProxyType({ROLE: "writes"})
HINTED = MappingProxyType({ROLE: "hints"})  # an access that is neither read nor written
DECLARED = MappingProxyType({ROLE: "declared"})  # in scope for the rest of the block


class Binder:
    """Marks a class of variables: one is hashed by its order of appearance and by its type."""

    __slots__ = ()


def hashed_fields(cls: type[Any]) -> tuple[str, ...]:
    """The fields of an attrs class that count: all but those flagged `UNHASHED`."""
    return tuple(f.name for f in attrs.fields(cls) if not UNHASHED.keys() & f.metadata.keys())
