"""Take tuples, lists and dicts apart into leaves, and put them together again."""

from collections.abc import Iterator
from typing import Any


def take_apart(tree: Any, leaves: list[Any]) -> object:
    """Append the leaves, and return the rest as something that can be a key."""
    kind = type(tree)
    if kind is dict:
        return kind, tuple(tree), tuple(take_apart(item, leaves) for item in tree.values())
    if kind is list or kind is tuple or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return kind, None, tuple(take_apart(item, leaves) for item in tree)
    leaves.append(tree)
    return None


def put_together(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, inner = outline
    items = [put_together(part, leaves) for part in inner]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return getattr(kind, "_make", kind)(items)
