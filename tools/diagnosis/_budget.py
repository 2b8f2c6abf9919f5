"""The time that a diagnosis may take, and who hears what it is doing meanwhile."""

from __future__ import annotations

import math
from time import monotonic

import attrs

from treadle.diagnosis._results import Approximation


class OutOfTimeError(Exception):
    """The budget is spent. It never leaves the diagnosis, which reports what it has found."""


class Listener:
    """Keeps the stage of a diagnosis and the step within it. A subclass shows them."""

    def __init__(self) -> None:
        self._stage = self._step = ""
        self.approximations: list[Approximation] = []

    @property
    def activity(self) -> str:
        return f"{self._stage}: {self._step}" if self._step else self._stage

    def stage(self, text: str) -> None:
        self._stage = text
        self.step("")

    def step(self, text: str) -> None:
        self._step = text
        self.tick()

    def hear(self, news: str | Approximation) -> None:
        """Takes what a trial reports: the step that it begins, or an error that it has measured."""
        if isinstance(news, Approximation):
            self.approximations.append(news)
        else:
            self.step(news)

    def tick(self) -> None:
        """Called at each step, and several times a second during the wait for a trial."""

    def mismatch(self, message: str) -> None:
        """Called as soon as something is known to be wrong, before its cause is looked for."""


@attrs.frozen
class Budget:
    """A deadline on the monotonic clock. By default there is none."""

    listener: Listener = attrs.Factory(Listener)
    deadline: float = math.inf

    @property
    def is_limited(self) -> bool:
        return self.deadline < math.inf

    @property
    def remaining(self) -> float:
        return self.deadline - monotonic()

    def at_most(self, seconds: float) -> Budget:
        return attrs.evolve(self, deadline=min(self.deadline, monotonic() + seconds))

    def share(self, fraction: float) -> Budget:
        """A part of the time that is left, so that one stage cannot starve the next."""
        return self.at_most(self.remaining * fraction)

    def check(self) -> None:
        if self.remaining <= 0:
            raise OutOfTimeError
