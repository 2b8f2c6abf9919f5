"""All that `explain` has to say, as plain data. It is also the form of the JSON."""

import attrs

from treadle.explain._diff import Diff
from treadle.explain._misses import CacheState


@attrs.frozen
class Op:
    name: str
    type: str


@attrs.frozen
class GroupReport:
    """Nodes that are scheduled together. `ops` leaves out views and constants."""

    number: int
    ops: list[Op]
    arguments: list[str]
    weights: list[str]
    reads: list[int]
    """The groups whose results it reads."""
    outputs: list[int]
    """The outputs of the program that it computes."""
    on_load: bool
    ir: str
    scheduler: str | None
    kernels: list[int]
    seconds: float | None
    """For all its launches in one call."""
    notes: list[str]


@attrs.frozen
class Boundary:
    """Why two neighbouring groups are not one."""

    producer: int
    consumer: int
    reason: str
    details: list[str]


@attrs.frozen
class PassRun:
    """A pass on one graph, kernel or plan."""

    subject: str
    seconds: float
    diff: Diff
    notes: list[str]


@attrs.frozen
class PassReport:
    name: str
    owner: str
    level: str
    seconds: float
    added: int
    removed: int
    runs: list[PassRun]


@attrs.frozen
class KernelReport:
    """A distinct kernel. `seconds` is for all its `launches` in one call, if it was timed."""

    number: int
    name: str
    label: str
    scheduler: str
    tuned: str | None
    """The stored winner that it comes from."""
    steps: list[str] | None
    """None if the scheduler builds its kernels directly."""
    loops: str
    grid: str
    barriers: list[str]
    groups: list[int]
    launches: int
    """If the program was not timed, each launch in a loop or a branch counts once."""
    launches_on_load: int
    seconds: float | None
    ir: str
    source: str


@attrs.frozen
class HostCallReport:
    """A call of a function on the host. `seconds` leaves out the copies."""

    group: int
    name: str
    operands: list[str]
    results: list[str]
    on_load: bool
    copies: bool
    """Whether its operands are copied from the device, and its results back."""
    seconds: float | None


@attrs.frozen
class StepReport:
    """A line of the plan's tree. A region has the sums of the launches inside it, for one call."""

    depth: int
    kind: str
    """One of `launch`, `region`, `size` and `upkeep`."""
    text: str
    launches: int | None
    seconds: float | None


@attrs.frozen
class Report:
    program: str
    device: str
    ops: int
    cache: CacheState
    phases: dict[str, float]
    """Seconds for each phase of this compile."""
    call_seconds: float | None
    timing: str
    """How the times were measured, or why they were not."""
    groups: list[GroupReport]
    boundaries: list[Boundary]
    passes: list[PassReport]
    kernels: list[KernelReport]
    host_calls: list[HostCallReport]
    plan: list[StepReport]
