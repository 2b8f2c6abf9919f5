"""What the search asks of whatever runs its trials, and the answers that it gets."""

from typing import Literal, Protocol, TypeAlias

import attrs

from treadle.ir import Array
from treadle.pipeline._config import Pipeline
from treadle.pipeline._winners import Identity

Status: TypeAlias = Literal[
    "faster", "no gain", "undecided", "wrong", "failed", "crashed", "hung", "unfinished"
]
FAULTS = ("wrong", "failed", "crashed", "hung")


@attrs.frozen
class Setup:
    """What all the trials of a search share. `timeout` is in seconds, for one candidate."""

    backend: str
    pipeline: Pipeline
    threads: int
    timeout: float
    weight_bytes: int
    """Those of the whole program, which pass through the caches between two runs of a group."""


@attrs.frozen(eq=False)
class Task:
    """A group as text, with the values of its sizes. Without `arrays`, its inputs are made up."""

    graph: str
    sizes: tuple[int, ...]
    arrays: tuple[Array, ...] | None = None

    @property
    def key(self) -> object:
        return self.graph, self.sizes, self.arrays is None


@attrs.frozen
class Listing:
    """The candidates of every scheduler that accepts a group, and what cut a list short."""

    candidates: list[Identity]
    problems: list[str]


@attrs.frozen
class Trial:
    """`ratio` is the candidate's time over the first guess's, and `bound` the most it may be."""

    candidate: Identity
    status: Status
    detail: str = ""
    ratio: float | None = None
    bound: float | None = None
    checked_against: str | None = None
    worker: str | None = None


@attrs.frozen
class Obstacle:
    """Why no candidate of a group can be measured."""

    reason: str
    needs_arrays: bool = False


class WorkerLostError(Exception):
    """The machine behind a runner has gone. That is no fault of a candidate."""


class TrialRunner(Protocol):
    """Where trials run, one at a time. Each method gives None if its `seconds` run out first."""

    def list_candidates(self, task: Task, seconds: float) -> Listing | Obstacle | None: ...

    def trial(self, task: Task, candidate: Identity, seconds: float) -> Trial | Obstacle | None: ...

    def close(self) -> None:
        """Any thread may call this. It ends the job under way."""
