"""Show what `treadle verify` is doing, on standard error."""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from time import monotonic
from typing import Any, TextIO

import click

from treadle.diagnosis._budget import Listener

_LOG_SECONDS = 5  # between the lines of a log, which cannot rewrite one line as a terminal does


class _Status(Listener):
    """It is drawn by the thread that works: another would not be safe to fork beside."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream, self._is_terminal = stream, stream.isatty()
        self._start = self._logged = monotonic()

    def tick(self) -> None:
        now = monotonic()
        line = f"[{now - self._start:.0f} s] {self.activity}"
        if self._is_terminal:
            self.draw(line[: shutil.get_terminal_size().columns - 1])
        elif now - self._logged >= _LOG_SECONDS:
            self._logged = now
            click.echo(line, self._stream)

    def mismatch(self, message: str) -> None:
        self.draw("")
        click.echo(f"Found a mismatch: {message.splitlines()[0]}", self._stream)

    def draw(self, line: str) -> None:
        if self._is_terminal:
            click.echo(f"\r\033[K{line}\r", self._stream, nl=False)


class _NoTerminal:
    """A stream on which the compiles of trials draw no progress bars of their own."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def showing_status() -> Iterator[Listener]:
    """What the program or a plugin prints meanwhile goes there too, so that JSON stays clean."""
    status = _Status(sys.stderr)
    stream: Any = _NoTerminal(sys.stderr)
    try:
        with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
            yield status
    finally:
        status.draw("")
