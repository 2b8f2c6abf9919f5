"""The bodies of loops and branches that are being traced, each of which can be undone."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from typing import Any

import attrs

next_serial = itertools.count().__next__
_open = contextvars.ContextVar["tuple[Journal, ...]"]("journals", default=())


@attrs.define(eq=False)
class Journal:
    """Notes what one body does to the arrays that were there before it."""

    is_trial: bool = attrs.field(default=False, kw_only=True)
    """Whether Python runs every trip, to see if a loop is short. Otherwise it becomes a region."""
    start: int = attrs.field(factory=next_serial, kw_only=True)
    """The memories that are made inside have greater serials."""
    before: dict[Any, Any] = attrs.field(factory=dict, kw_only=True)
    """For each older memory that has changed in any way, what it was."""
    written: set[Any] = attrs.field(factory=set, kw_only=True)

    def notice(self, value: Any) -> None:
        """The body has read this from a global or from a captured object."""

    def check_cost(self) -> None:
        """The trace has grown."""

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        with only(*_open.get(), self):
            yield


@contextlib.contextmanager
def only(*journals: Journal) -> Iterator[None]:
    token = _open.set(journals)
    try:
        yield
    finally:
        _open.reset(token)


def open_journals() -> tuple[Journal, ...]:
    """The outermost first."""
    return _open.get()


def is_in_region() -> bool:
    """Whether the code that is being traced may run any number of times, or never."""
    return not all(journal.is_trial for journal in _open.get())


def noticed(value: Any) -> Any:
    for journal in _open.get():
        journal.notice(value)
    return value
