"""Share jobs between the calling thread and a few others, none of which works on after the call.

A `ThreadPoolExecutor` would refuse them once the main thread has ended, and Ctrl-C in one of its
futures can leave that locked.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def run_jobs(job: Callable[[T], None], items: Sequence[T], threads: int) -> None:
    """After an error or an interrupt no job starts, and those under way are awaited."""
    pending, errors = collections.deque(items), list[BaseException]()
    turns = [threading.Lock() for _ in range(min(threads, len(items)) - 1)]

    def work() -> None:
        while True:
            try:
                item = pending.popleft()
            except IndexError:
                return
            job(item)

    def assist(turn: threading.Lock) -> None:
        with turn:
            try:
                work()
            except BaseException as error:
                pending.clear()
                errors.append(error)

    def wait() -> None:
        for turn in turns:
            with turn:
                pass

    try:
        with contextlib.suppress(RuntimeError):  # no thread can start, so this one does it all
            for turn in turns:
                threading.Thread(target=assist, args=[turn], name="treadle", daemon=True).start()
        work()
        wait()
    except BaseException:
        pending.clear()
        wait()
        raise
    if errors:
        raise errors[0]
