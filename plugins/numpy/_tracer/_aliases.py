"""Refuse a write that NumPy would show through an alias of which the trace has only a copy.

Code that runs while tracing gets a copy of a traced array, and may keep it, as `np.ma.array(a)`
does. In the other direction, the trace copies an array that such code returns and may still hold.
Either way there are two arrays where NumPy has one. That is harmless unless one of them changes
while the other is alive, so each pair is compared when the copy is freed, or the trace ends.
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable

import attrs
import numpy as np

from treadle.ir import Array
from treadle.plugins.numpy._introspection._frames import current_place, located_refusal
from treadle.plugins.numpy._tracer._memory import Memory


def watchable_copy(contents: Array) -> Array:
    """A copy whose bytes can still be read once it and all its views are gone."""
    copy: Array = np.ndarray(contents.shape, contents.dtype, bytearray(contents.nbytes))
    copy[...] = contents
    return copy


@attrs.define
class Aliases:
    _watches: list[weakref.finalize[[], object]] = attrs.Factory(list)
    _problems: list[str] = attrs.Factory(list)

    def watch_given(self, copy: Array, memory: Memory) -> None:
        """Other code may keep a `watchable_copy` copy of a traced array."""
        storage, root = copy.base, memory.root
        contents, value = bytes(storage), root.value  # type: ignore[arg-type]
        self._watch(copy, lambda: root.value is value and storage == contents)

    def watch_taken(self, memory: Memory, layout: object, owner: object) -> None:
        """A traced array is a copy of what an `__array_interface__` gives of the owner's memory."""
        original = np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=owner))
        contents = original.tobytes()
        self._watch(memory, lambda: original.tobytes() == contents)

    def _watch(self, holder: object, agree: Callable[[], bool]) -> None:
        place, problems = current_place(), self._problems

        def compare() -> None:
            if not agree():
                problems.append(place)

        self._watches.append(weakref.finalize(holder, compare))

    def finish(self) -> None:
        for watch in self._watches:
            watch()
        if self._problems:
            raise located_refusal(
                f"{self._problems[0]}this line makes an array share its memory with an object that"
                " Treadle cannot follow, and a later write to one would not show in the other."
                " Use a copy there, and write to the plain array."
            )

    def close(self) -> None:
        for watch in self._watches:
            watch.detach()
        self._watches.clear()
