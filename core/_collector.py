"""Keep Python's cycle collector from walking the heap again and again while IR is built.

IR has no cycles, so those walks free nothing. They take an eighth of a model's compile time, and
more in a process that holds many objects.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: list[None] = []


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Only whoever found the collector on turns it on again, so a user's choice is kept."""
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        del _pauses[-1:]


def _resume_in_child() -> None:
    """The thread that paused it may not be the one that forked."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
