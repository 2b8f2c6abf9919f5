"""Let a front end say where in its user's program it is, so that a failure can name the line.

A place is part of a program, since it ends up in a message. So ops take one only where the user
could not find the line otherwise: inside a loop or a branch, and where a run-time size is involved.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator

from treadle.ir._indices._index import Index
from treadle.ir._indices._run_time import is_in_region, is_run_time

_asked = contextvars.ContextVar[tuple[Callable[[], str], bool] | None]("place", default=None)


@contextlib.contextmanager
def located(place: Callable[[], str], *, everywhere: bool = False) -> Iterator[None]:
    """Start the message of each failure that is built meanwhile with `place()`, as in "f.py:12: ".

    That covers `require`, `run_time_size`, `Gather` and `Scatter`, inside regions and on run-time
    sizes. With `everywhere` it covers the others too, and then a line that moves compiles anew.
    """
    token = _asked.set((place, everywhere))
    try:
        yield
    finally:
        _asked.reset(token)


def place_for(indices: Iterable[Index]) -> str:
    """The place of a failure that depends on these indices, or "" if it gets none."""
    if (asked := _asked.get()) is None:
        return ""
    place, everywhere = asked
    return place() if everywhere or is_in_region() or any(map(is_run_time, indices)) else ""
