"""Translate the steps of a plan into the bytecode that `driver.c` runs."""

import enum
import functools
from collections.abc import Callable, Iterable, Sequence

from treadle import UnsupportedError
from treadle.ir import (
    Allocate,
    Branch,
    Index,
    Launch,
    Least,
    Plan,
    PlanStep,
    Quotient,
    ReadSize,
    Remainder,
    Repeat,
    Requirement,
    SetSizes,
    Size,
    Sum,
    Swap,
    sizes_in,
    walk_steps,
)

# In the order of `enum instruction`, where their operands are listed.
_Op = enum.IntEnum(
    "_Op",
    "END LAUNCH ALLOCATE SWAP READ REQUIRE EVENT COPY ADD MULTIPLY DIVIDE REMAINDER LESSER JUMP"
    " UNLESS_FLAG UNLESS_LESS NEXT_TRIP",
    start=0,
)
_BINARY = {Quotient: _Op.DIVIDE, Remainder: _Op.REMAINDER, Least: _Op.LESSER}


class Bytecode:
    """`slots_of` gives the slots that a launch's kernel takes, the error word among them."""

    def __init__(self, plan: Plan, slots_of: Callable[[Launch], Sequence[int]]) -> None:
        self._plan, self._slots_of = plan, slots_of
        self.code: list[int] = []
        self.registers: list[int] = []
        """Their first values, which matter only for constants."""
        self.events: list[tuple[object, int]] = []
        """For event `k + 1`: an `Allocate` with the register of its bytes, a step whose `failure`
        has happened, or the task of a `stop_for`, such as a host call."""
        self._homes: dict[Index, int] = {}  # of sizes and constants
        self._computed: dict[Index, int] = {}  # valid wherever the next instruction is reached from

    def end(self) -> int:
        """End a routine, and give the place where the next one starts."""
        self.code.append(_Op.END)
        self._computed = {}
        return len(self.code)

    def stop_for(self, task: object) -> None:
        """Have the driver's caller do something."""
        self.code += (_Op.EVENT, self._event(task))

    def register(self, index: Size | int) -> int:
        if index not in self._homes:
            if isinstance(index, int) and not -(2**63) <= index < 2**63:
                raise UnsupportedError(
                    f"the program's shapes hold {index}, which needs over 64 bits"
                )
            self._homes[index] = self._new_register(index if isinstance(index, int) else 0)
        return self._homes[index]

    def _new_register(self, value: int = 0) -> int:
        self.registers.append(value)
        return len(self.registers) - 1

    def value(self, index: Index) -> int:
        """The register with an index's value, after any instructions that compute it."""
        if isinstance(index, int | Size):
            return self.register(index)
        if index not in self._computed:
            if isinstance(index, Sum):
                factors: list[Sequence[Index]] = [
                    atoms if c == 1 and atoms else (c, *atoms) for atoms, c in index.terms
                ]
                terms = [self._fold(_Op.MULTIPLY, map(self.value, each)) for each in factors]
                self._computed[index] = self._fold(_Op.ADD, terms)
            else:
                assert isinstance(index, Least | Quotient | Remainder), "a plan holds no variable"
                operands = self.value(index.left), self.value(index.right)
                self._computed[index] = self._fold(_BINARY[type(index)], operands)
        return self._computed[index]

    def _fold(self, op: int, operands: Iterable[int]) -> int:
        def apply(left: int, right: int) -> int:
            self.code += (op, result := self._new_register(), left, right)
            return result

        return functools.reduce(apply, [*operands])

    def _forget(self, sizes: Iterable[Size]) -> None:
        changed = set(sizes)
        kept = (pair for pair in self._computed.items() if changed.isdisjoint(sizes_in(pair[0])))
        self._computed = dict(kept)

    def _event(self, step: object, register: int = 0) -> int:
        self.events.append((step, register))
        return len(self.events)

    def _jump(self, *instruction: int) -> int:
        """Add a jump forward, and give the place of its target, for `_land`."""
        self.code += (*instruction, 0)
        return len(self.code) - 1

    def _land(self, *jumps: int) -> None:
        for jump in jumps:
            self.code[jump] = len(self.code)

    def add(self, steps: Sequence[PlanStep]) -> None:
        for step in steps:
            self._step(step)

    def _step(self, step: PlanStep) -> None:
        match step:
            case Launch() if self._plan.host_call(step):
                self.stop_for(step)
            case Launch():
                slots, groups = self._slots_of(step), self.value(step.groups)
                counts, sizes = (len(slots), len(step.sizes)), [*map(self.value, step.sizes)]
                self.code += (_Op.LAUNCH, step.kernel, groups, *counts, *slots, *sizes)
            case Allocate():
                nbytes = self.value(step.nbytes)
                self.code += (_Op.ALLOCATE, step.slot, nbytes, self._event(step, nbytes))
            case Swap():
                self.code += (_Op.SWAP, step.first, step.second)
            case ReadSize():
                size = self.register(step.size)
                self.code += (_Op.READ, size, step.slot, _Op.REQUIRE, size, self._event(step))
                self._forget([step.size])
            case Requirement():
                tested = self.value(step.index)
                self.code += (_Op.REQUIRE, tested, self._event(step))
            case SetSizes():
                self._set_sizes(step)
            case Branch():
                self._branch(step)
            case Repeat():
                self._repeat(step)

    def _set_sizes(self, step: SetSizes) -> None:
        copies = [(self._new_register(), self.value(value)) for value in step.values]
        for copy, value in copies:
            self.code += (_Op.COPY, copy, value)
        for size, (copy, _) in zip(step.sizes, copies, strict=True):
            self.code += (_Op.COPY, self.register(size), copy)
        self._forget(step.sizes)

    def _branch(self, step: Branch) -> None:
        on_entry = dict(self._computed)
        to_otherwise = self._jump(_Op.UNLESS_FLAG, step.flag)
        self.add(step.then)
        to_end = self._jump(_Op.JUMP)
        self._land(to_otherwise)
        self._computed = dict(on_entry)
        self.add(step.otherwise)
        self._land(to_end)
        self._computed = on_entry
        self._forget(_assigned(step))

    def _repeat(self, step: Repeat) -> None:
        counter = self.register(step.counter)
        trips = None if step.trips is None else self.value(step.trips)
        self._forget(_assigned(step))
        on_entry, exits = dict(self._computed), []
        self.code += (_Op.COPY, counter, self.register(0))
        if trips is not None:
            exits.append(self._jump(_Op.UNLESS_LESS, counter, trips))
        self.add(step.first)
        top = len(self.code)
        if trips is not None:
            exits.append(self._jump(_Op.UNLESS_LESS, counter, trips))
        self.add(step.body)
        if step.flag is not None:
            exits.append(self._jump(_Op.UNLESS_FLAG, step.flag))
        self.code += (_Op.NEXT_TRIP, counter, top)
        self._land(*exits)
        self._computed = on_entry


def _assigned(outer: PlanStep) -> list[Size]:
    """The sizes that a step, or one inside it, gives a value."""
    sizes: list[Size] = []
    for step in walk_steps([outer]):
        match step:
            case ReadSize(size) | Repeat(size):
                sizes.append(size)
            case SetSizes():
                sizes += step.sizes
    return sizes
