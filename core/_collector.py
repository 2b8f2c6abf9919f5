"""Keep Python's cycle collector from walking the heap again and again while IR is built.

IR has no cycles, so those walks free nothing. They take an eighth of a model's compile time, and
more in a process that holds many objects.
"""

import functools
import gc
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_pauses: list[None] = []


def collector_paused(function: Callable[P, T]) -> Callable[P, T]:
    """Only whoever found the collector on turns it on again, so a user's choice is kept.

    It is no context manager, since Ctrl-C can strike between one of those and its block.
    """

    @functools.wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            _pauses.append(None)
            gc.disable()
            return function(*args, **kwargs)
        finally:
            del _pauses[-1:]
            gc.enable()

    return paused


def _resume_in_child() -> None:
    """The thread that paused it may not be the one that forked."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
