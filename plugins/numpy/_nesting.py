"""Take tuples, lists and dicts apart into leaves, and put them together again."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from treadle import InputError

MAPPINGS = (dict, collections.OrderedDict)
_DEEPEST = 100


def is_sequence(tree: Any) -> bool:
    kind = type(tree)
    return kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def take_apart(tree: Any, leaves: list[Any], *, records: bool = False, depth: int = 0) -> object:
    """Append the leaves, and return the rest as something that can be a key.

    With `records`, dataclasses come apart too.
    """
    kind = type(tree)
    if kind in MAPPINGS:
        keys, items = tuple(tree), tuple(tree.values())
    elif is_sequence(tree):
        keys, items = None, tree
    elif records and dataclasses.is_dataclass(kind := tree.__class__):
        fields = [field.name for field in dataclasses.fields(kind)]
        keys = tuple(dict.fromkeys([*fields, *getattr(tree, "__dict__", ())]))
        items = tuple(getattr(tree, key) for key in keys)
    else:
        leaves.append(tree)
        return None
    if depth >= _DEEPEST:
        raise InputError(f"a {kind.__name__} holds itself, or lies more than {_DEEPEST} deep")
    parts = [take_apart(item, leaves, records=records, depth=depth + 1) for item in items]
    return kind, keys, tuple(parts)


def put_together(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, inner = outline
    items = [put_together(part, leaves) for part in inner]
    if keys is None:
        return getattr(kind, "_make", kind)(items)
    if kind in MAPPINGS:
        return kind(zip(keys, items, strict=True))
    record = object.__new__(kind)  # its `__init__` ran while tracing
    for key, item in zip(keys, items, strict=True):
        object.__setattr__(record, key, item)
    return record


def kinds_in(outline: Any) -> list[type]:
    """The types of its containers."""
    if outline is None:
        return []
    return [outline[0], *(kind for part in outline[2] for kind in kinds_in(part))]


def keys_in(outline: Any) -> list[Any]:
    """The keys of its dicts."""
    if outline is None:
        return []
    return [*(outline[1] or ()), *(key for part in outline[2] for key in keys_in(part))]


def map_keys(function: Callable[[Any], Any], outline: Any) -> Any:
    if outline is None:
        return None
    kind, keys, inner = outline
    return kind, keys and tuple(map(function, keys)), tuple(map_keys(function, p) for p in inner)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    take_apart(tree, leaves)
    return leaves


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with each leaf replaced, or the same tree if none changes."""
    leaves: list[Any] = []
    outline = take_apart(tree, leaves)
    mapped = [function(leaf) for leaf in leaves]
    if all(new is old for new, old in zip(mapped, leaves, strict=True)):
        return tree
    return put_together(outline, iter(mapped))
