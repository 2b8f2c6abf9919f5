"""Python's own lists in a region: index one by data, or put a `GrownList` in its place."""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
import numpy as np

from treadle import UnsupportedError
from treadle.plugins.numpy._control._lists import CHANGED_ITEM, GrownList
from treadle.plugins.numpy._control._state._snapshot import (
    Slot,
    Snapshot,
    StartOver,
    replace_list,
)
from treadle.plugins.numpy._nesting import (
    MAPPINGS,
    is_sequence,
    leaves_of,
)
from treadle.plugins.numpy._tracer._base import Trace, Tracer

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture

T = TypeVar("T")


@attrs.frozen
class Indexable:
    """A plain list or tuple, for one subscript. Only one of numbers takes an index from data."""

    _items: Any

    def _trace_of(self, key: Any) -> Trace | None:
        if not isinstance(key, Tracer) or key._is_known():
            return None
        if any(isinstance(leaf, np.ndarray) for leaf in leaves_of(self._items)):
            raise UnsupportedError(
                "a list of arrays cannot take an index that only the program knows. Use np.stack."
            )
        return key._trace

    def __getitem__(self, key: Any) -> Any:
        if not (trace := self._trace_of(key)):
            return self._items[key]
        if any(type(item) is not tuple and is_sequence(item) for item in self._items):
            raise UnsupportedError("a list of lists cannot take such an index. Use np.array.")
        return GrownList(trace, self._items)[key]

    def __setitem__(self, key: Any, item: Any) -> None:
        if self._trace_of(key) and type(self._items) is list:
            replace_list(self._items)
        self._items[key] = item

    def __delitem__(self, key: Any) -> None:
        del self._items[key]


def require_items_unchanged(trace: Trace) -> None:
    for container, parts in trace._held_containers.values():
        now = list(container.values() if type(container) in MAPPINGS else container)
        if len(now) != len(parts) or any(map(operator.is_not, now, parts)):
            raise UnsupportedError(CHANGED_ITEM)


class _Marker:
    """An item that lives as long as its list does."""


def with_lists(capture: Capture, roots: Sequence[Any], attempt: Callable[[Snapshot], T]) -> T:
    """Trace a region. Each plain list that it appends to first becomes a `GrownList`.

    If the attempt fails, all is as it was.
    """
    replaced: list[tuple[list[Slot], list[Any]]] = []
    try:
        while True:
            snapshot = Snapshot(capture)
            try:
                snapshot.take(*roots)
                return attempt(snapshot)
            except BaseException as error:
                snapshot.undo()
                if not isinstance(error, StartOver) or error.snapshot is not snapshot:
                    raise
                plain, slots = error.grown.pop(), snapshot.slots_holding(error.grown_id)
            finally:
                snapshot.release()
            grown = GrownList(capture.trace, items := list(plain))
            replaced.append((slots, items))
            for slot in slots:
                slot.set(grown)
            plain.append(_Marker())
            marker = weakref.ref(plain[-1])
            del plain
            if marker() and (gc.collect() < 0 or marker()):
                (plain,) = (x for x in gc.get_referrers(marker()) if type(x) is list)
                plain.pop()
                replaced[-1] = slots, plain
                raise UnsupportedError(
                    "it changes a list that its caller or something else holds too. Make the list"
                    " in this function, and return it."
                )
    except BaseException:
        for slots, items in replaced:
            for slot in slots:
                slot.set(items)
        raise
