"""Python arithmetic that waits for a call to give its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


class Deferred:
    """A loop makes these deep and shared, so each part is worked out once, with no recursion."""

    def __init__(self, function: Callable[..., Any], parts: Sequence[Callable[[Any], Any]]) -> None:
        self._function, self._parts = function, parts
        self._before: list[Deferred] | None = None

    def _needed(self) -> list[Deferred]:
        """Those that it needs, each after its own parts."""
        done: dict[Deferred, None] = {}
        pending = [self]
        while pending:
            parts = pending[-1]._parts
            if waiting := [p for p in parts if type(p) is Deferred and p not in done]:
                pending += waiting
            else:
                done[pending.pop()] = None
        return list(done)[:-1]

    def __call__(self, known: Any) -> Any:
        if self._before is None:
            self._before = self._needed()
        values: dict[object, Any] = {}
        for step in (*self._before, self):
            operands = [values[part] if part in values else part(known) for part in step._parts]
            values[step] = step._function(*operands)
        return values[self]
