"""The launch plan: which kernel runs on which memory, in which order.

Most plans are a straight line of launches, and all their memory is known before the first. A plan
with loops, branches or run-time sizes is a tree of steps, which a driver carries out. In such a
plan each slot of a call gets its memory from an `Allocate` step.
"""

from __future__ import annotations

import enum
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

import attrs

from treadle.ir._failure import Failure
from treadle.ir._graphs._graph import Graph
from treadle.ir._graphs._host_call import HostCall
from treadle.ir._indices._index import Index, Size
from treadle.ir._indices._run_time import Requirement
from treadle.ir._types import TensorType

TOO_LARGE = Failure(
    "a size or an offset is too large: the program's index arithmetic would pass 64 bits",
    "OverflowError",
)


class Lifetime(enum.Enum):
    """Who fills a piece of memory, and how long it lives."""

    INPUT = "input"
    WEIGHT = "weight"
    CONSTANT = "constant"
    PREPARED = "prepared"  # computed from weights and constants, once
    SCRATCH = "scratch"  # part of the arena of one call
    OUTPUT = "output"
    HOST = "host"  # copied to or from a host call, on a device with memory of its own


@attrs.frozen
class Slot:
    """A piece of device memory. Only a constant has `data`."""

    lifetime: Lifetime
    nbytes: Index
    data: bytes = b""


@attrs.frozen
class Launch:
    """One run of a kernel or a host call. It uses `slots`, and writes those in `written`."""

    kernel: int
    slots: tuple[int, ...]
    written: tuple[int, ...]
    groups: Index
    sizes: tuple[Size, ...]
    origin: int | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    """For reports: how many fusion groups the planner had placed before this launch's own."""


@attrs.frozen
class Allocate:
    """Make sure that a slot has room for `nbytes`. Its contents mean nothing afterwards."""

    slot: int
    nbytes: Index


@attrs.frozen
class Swap:
    """Exchange the memory of two scratch slots. Nothing is copied."""

    first: int
    second: int


@attrs.frozen
class ReadSize:
    """Give a size the int64 that a slot holds. If that is negative, the call fails."""

    size: Size
    slot: int
    failure: Failure


@attrs.frozen
class SetSizes:
    """Give sizes new values, which are all computed first."""

    sizes: tuple[Size, ...]
    values: tuple[Index, ...]


@attrs.frozen
class Branch:
    """Run `then` if the bool in the slot `flag` is true, and else `otherwise`."""

    flag: int
    then: Steps
    otherwise: Steps


@attrs.frozen
class Repeat:
    """Run `body` with `counter` at 0, 1, 2 and so on, at most `trips` times.

    `first` is the work that no trip changes. It runs once before the first trip, if there is one.
    With a `flag`, the loop ends after a trip that leaves the bool in that slot false.
    """

    counter: Size
    trips: Index | None
    flag: int | None
    first: Steps
    body: Steps


PlanStep: TypeAlias = Launch | Allocate | Swap | ReadSize | SetSizes | Requirement | Branch | Repeat
"""Any step of a plan."""
Steps: TypeAlias = tuple[PlanStep, ...]
_Step = typing.TypeVar("_Step", bound=PlanStep)


def walk_steps(steps: Iterable[PlanStep]) -> Iterator[PlanStep]:
    """Each step, followed by the steps inside it."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from walk_steps(step.then + step.otherwise)
        elif isinstance(step, Repeat):
            yield from walk_steps(step.first + step.body)


def map_steps(steps: Iterable[PlanStep], rule: Callable[[PlanStep], Iterable[PlanStep]]) -> Steps:
    """Replace each step by those that `rule` gives, after doing so for the steps inside it."""
    result: list[PlanStep] = []
    for step in steps:
        if isinstance(step, Branch):
            step = Branch(step.flag, map_steps(step.then, rule), map_steps(step.otherwise, rule))
        elif isinstance(step, Repeat):
            first, body = map_steps(step.first, rule), map_steps(step.body, rule)
            step = attrs.evolve(step, first=first, body=body)
        result += rule(step)
    return tuple(result)


_SLOT_FIELDS: dict[type, tuple[str, ...]] = {
    Allocate: ("slot",),
    Swap: ("first", "second"),
    ReadSize: ("slot",),
    Branch: ("flag",),
    Repeat: ("flag",),
}


def slots_of(step: PlanStep) -> tuple[int, ...]:
    """The slots that a step uses itself, without those of the steps inside it."""
    if isinstance(step, Launch):
        return step.slots
    slots = (getattr(step, name) for name in _SLOT_FIELDS.get(type(step), ()))
    return tuple(slot for slot in slots if slot is not None)


def move_slots(steps: Iterable[_Step], moved: Mapping[int, int]) -> tuple[_Step, ...]:
    """The steps on other slots. A slot that `moved` lacks stays."""

    def move(step: PlanStep) -> Steps:
        if isinstance(step, Launch):
            slots = tuple(moved.get(slot, slot) for slot in step.slots)
            written = tuple(moved.get(slot, slot) for slot in step.written)
            return (attrs.evolve(step, slots=slots, written=written),)
        old = {name: getattr(step, name) for name in _SLOT_FIELDS.get(type(step), ())}
        new = {name: moved.get(slot, slot) for name, slot in old.items()}
        return (attrs.evolve(typing.cast(typing.Any, step), **new),)

    return typing.cast(tuple[_Step, ...], map_steps(steps, move))


@attrs.frozen
class Plan:
    """`prepare` runs once per set of weights, and `run` on every call."""

    sizes: tuple[Size, ...]
    slots: tuple[Slot, ...]
    inputs: tuple[int, ...]
    outputs: tuple[tuple[int, TensorType], ...]
    prepare: tuple[Launch, ...]
    run: Steps
    failures: tuple[tuple[Failure, ...], ...] = attrs.field(default=(), kw_only=True)
    """For each kernel, what its `Assert` statements may raise."""
    bound: Index = attrs.field(default=0, kw_only=True)
    """Above every number in the kernels' index arithmetic. A call needs it to fit in 64 bits."""
    host_calls: Mapping[int, Graph] = attrs.field(factory=dict, kw_only=True, hash=False)
    """Each host call as a graph of one node, by a number that comes after those of the kernels."""

    @property
    def launches(self) -> tuple[Launch, ...]:
        """The launches of `run`, wherever they stand in it."""
        return tuple(step for step in walk_steps(self.run) if isinstance(step, Launch))

    @property
    def is_straight(self) -> bool:
        """Whether `run` holds nothing but launches."""
        return all(isinstance(step, Launch) for step in self.run)

    @property
    def slots_of_run(self) -> dict[int, None]:
        """The slots that a call uses, in order of first use."""
        return {slot: None for step in walk_steps(self.run) for slot in slots_of(step)}

    def with_allocations(self) -> Plan:
        """The plan as a driver needs it. A straight one gets steps that test and allocate."""
        if not self.is_straight:
            return self
        steps: list[PlanStep] = [Requirement(2**63 - 1 - self.bound, TOO_LARGE)]
        # On a device with memory of its own, a host call brings the memory of its results with it.
        results = (slot for one in self.launches if self.host_call(one) for slot in one.written)
        ready = {slot for slot in results if self.slots[slot].lifetime is Lifetime.HOST}
        of_a_call = Lifetime.SCRATCH, Lifetime.OUTPUT, Lifetime.HOST

        def allocate(slots: Iterable[int]) -> None:
            for slot in slots:
                if slot not in ready and self.slots[slot].lifetime in of_a_call:
                    ready.add(slot)
                    steps.append(Allocate(slot, self.slots[slot].nbytes))

        allocate(slot for slot, _ in self.outputs)
        for launch in self.launches:
            allocate(launch.slots)
            steps.append(launch)
        return attrs.evolve(self, run=tuple(steps))

    def host_call(self, launch: Launch) -> HostCall | None:
        """The op that a launch runs on the host, or None if it runs a kernel.

        The launch's slots are the op's operands and then its results.
        """
        if launch.kernel not in self.host_calls:
            return None
        (node,) = self.host_calls[launch.kernel].nodes
        assert isinstance(node, HostCall)
        return node
