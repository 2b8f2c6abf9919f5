"""A progress bar for compiles that take long, on a terminal only."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import TYPE_CHECKING, Self

from treadle._forks import delays_forks

if TYPE_CHECKING:
    import rich.progress

_DELAY_SECONDS = 0.5


class Progress:
    """Appears on standard error once the block has run for a moment, and leaves no trace."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._timer = threading.Timer(_DELAY_SECONDS, self._show)
        self._bar: rich.progress.Progress | None = None
        self._state: tuple[str, int, int | None] = ("Compiling", 0, None)

    def __enter__(self) -> Self:
        # The stream may be None, closed or a logger's stand-in, and no thread may be left to start.
        with contextlib.suppress(AttributeError, ValueError, RuntimeError):
            if sys.stderr.isatty():
                self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        if self._bar:
            self._bar.stop()

    def update(self, phase: str, done: int = 0, total: int | None = None) -> None:
        with self._lock:
            self._state = phase, done, total
            if self._bar:
                self._bar.update(
                    self._bar.task_ids[0], description=phase, completed=done, total=total
                )

    @delays_forks
    def _show(self) -> None:
        from rich import console, progress

        bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("treadle: {task.description}"),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        with self._lock:
            phase, done, total = self._state
            bar.add_task(phase, completed=done, total=total)
            bar.start()
            self._bar = bar
