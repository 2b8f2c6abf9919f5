"""The errors that Treadle raises, and the near-match hint that many of them carry."""

import contextlib
import contextvars
import difflib
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Self


class TreadleError(Exception):
    """The base of every error that Treadle raises on purpose."""

    _culprit: str | None = None

    def _by(self, culprit: str) -> Self:
        """Record the pass, scheduler or backend that the message blames."""
        self._culprit = culprit
        return self


class InputError(TreadleError, ValueError):
    """An argument has the wrong name, shape, dtype or value."""


class ModelError(TreadleError):
    """A model file is missing, damaged or inconsistent."""


class UnsupportedError(TreadleError):
    """The program is valid, but uses something that Treadle cannot compile."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if (made := _recorded.get(None)) is not None:
            made.append(self)

    @staticmethod
    @contextlib.contextmanager
    def recording() -> Iterator[list["UnsupportedError"]]:
        """Lists those made in the `with` block, so a tracer can tell that user code caught one."""
        token = _recorded.set(made := list[UnsupportedError]())
        try:
            yield made
        finally:
            _recorded.reset(token)


_recorded = contextvars.ContextVar[list[UnsupportedError]]("recorded")


class PipelineError(TreadleError):
    """A pipeline is malformed, or one of its plugins is missing or failed."""


class BackendError(TreadleError):
    """A backend is unknown or unavailable, or failed to build or launch."""


class IRError(TreadleError):
    """A graph or a kernel breaks a rule of the IR."""


class ScheduleError(TreadleError):
    """A schedule step is illegal."""


class RaceError(TreadleError):
    """A kernel is not proved to be free of data races."""


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def near_match(name: object, known: Iterable[str]) -> str:
    """A sentence to follow "no such name": the closest known name, or else all of them."""
    choices = sorted(set(known))
    folded = {_fold(choice): choice for choice in choices}
    if close := difflib.get_close_matches(_fold(str(name)), folded, n=1):
        return f"Did you mean {folded[close[0]]!r}?"
    if not choices:
        return "There are none."
    listed = ", ".join(map(repr, choices[:20]))
    return f"The choices are {listed}{' and more' if len(choices) > 20 else ''}."
