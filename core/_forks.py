"""Keep a forked child from waiting on threads that it does not have.

A lock that another thread held at the fork stays held in the child. So each process has locks of
its own, and since Python's locks on modules cannot be renewed, a fork waits for Treadle's imports.
"""

import contextlib
import functools
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

__all__ = ["ProcessLock", "delays_forks", "unlocked_property"]

P = ParamSpec("P")
T = TypeVar("T")

_PATIENCE_SECONDS = 10  # a plugin's code may be waiting for the very thread that forks


class ProcessLock:
    """`with lock():` holds a reentrant lock that a forked child finds free."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        # It is the interpreter's own lock, since Ctrl-C could strike in an `__exit__` of ours.
        # Unlike a `defaultdict`, `setdefault` gives one lock to two threads that come first.
        return self._locks.get(pid := os.getpid()) or self._locks.setdefault(pid, threading.RLock())


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as unlocked_property
else:

    class unlocked_property(functools.cached_property):  # noqa: N801
        """Without the lock that Python 3.11 shares among all the objects of a class."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = contextlib.nullcontext()


_gate = ProcessLock()
_importing: dict[object, int] = {}  # the thread of each call under way


def delays_forks(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that may import modules, or start a driver."""

    @functools.wraps(function)
    def delaying(*args: P.args, **kwargs: P.kwargs) -> T:
        call = object()
        try:
            with _gate():
                _importing[call] = threading.get_ident()
            return function(*args, **kwargs)
        finally:
            _importing.pop(call, None)

    return delaying


def _close_gate() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    _gate().acquire()
    while {*_importing.values()} - {threading.get_ident()} and time.monotonic() < deadline:
        _gate().release()  # those calls may make others
        time.sleep(0.002)
        _gate().acquire()


# These take locks before a fork, which the awaited threads may need. Earlier hooks run later.
importlib.import_module("logging")
importlib.import_module("concurrent.futures.thread")
os.register_at_fork(
    before=_close_gate, after_in_parent=lambda: _gate().release(), after_in_child=_importing.clear
)
