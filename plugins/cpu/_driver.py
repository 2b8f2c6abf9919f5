"""Run a plan that has control flow in `driver.c`, so that no Python runs in a loop's trip."""

import array
import ctypes
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from treadle.ir import (
    Allocate,
    Launch,
    ReadSize,
    Requirement,
    Size,
    Swap,
    sizes_in,
    slots_of,
    walk_steps,
)
from treadle.plugins.cpu._bytecode import Bytecode
from treadle.plugins.cpu._library import address_of, raise_stop
from treadle.runtime import Arena

_STOPPED = -1  # the other negative statuses are a kernel's failure, and an overflow
_NEXT, _ERROR = 6, 7  # the places of these fields in `struct machine`
_FIELDS = 3  # of `struct block`: memory, capacity and owner


class NativeDriver:
    """It keeps C's copy of the arena's slots, and brings the two into step at each event."""

    def __init__(self, arena: Arena, resume: Callable[[ctypes.c_void_p], int]) -> None:
        plan = arena.plan
        self._arena, self._resume = arena, resume
        self._bytecode = bytecode = Bytecode(plan, lambda launch: arena.function(launch)[1])
        bytecode.add(plan.run)
        bytecode.end()
        extents = (extent for _, type_ in plan.outputs for extent in type_.shape)
        self._shown = {s: bytecode.register(s) for extent in extents for s in sizes_in(extent)}
        self._given = {size: bytecode.register(size) for size in plan.sizes}
        swaps = [step for step in walk_steps(plan.run) if isinstance(step, Swap)]
        self._swapped = sorted({slot for swap in swaps for slot in (swap.first, swap.second)})
        # A host call finds its arguments in the arena, and may have hundreds of them.
        native = {
            slot
            for step in walk_steps(plan.run)
            if not (isinstance(step, Launch) and plan.host_call(step))
            for slot in slots_of(step)
        }
        self._renewed = (*native.intersection(arena.arguments), *(slot for slot, _ in plan.outputs))
        addresses = {
            launch.kernel: arena.function(launch)[0].address
            for launch in plan.launches
            if not plan.host_call(launch)
        }
        kernels = [addresses.get(number, 0) for number in range(max(addresses, default=0) + 1)]
        self._registers = array.array("q", [*bytecode.registers, 0])
        self._slots = array.array("q", [0] * (_FIELDS * len(arena.memory)))
        self._tables = array.array("q", bytecode.code), array.array("q", kernels)
        starts = [table.buffer_info()[0] for table in (*self._tables, self._registers, self._slots)]
        word = address_of(arena.memory[-1])
        self._machine = array.array("q", [*starts, word, arena.threads, 0, 0])
        self._pointer = ctypes.c_void_p(self._machine.buffer_info()[0])
        self._tell(range(len(arena.memory)))
        self._responses = [self._response(*event) for event in bytecode.events]

    def __call__(self, sizes: dict[Size, int]) -> None:
        registers = self._registers
        for size, register in self._given.items():
            registers[register] = sizes[size]
        self._tell(self._renewed)
        self._machine[_NEXT] = 0
        while status := self._resume(self._pointer):
            if status < 0:
                self._fail(status)
            method, subject, detail = self._responses[status - 1]
            method(self, subject, detail)
        for size, register in self._shown.items():
            sizes[size] = registers[register]

    def _tell(self, slots: Iterable[int]) -> None:
        """Copy the arena's view of these slots to C."""
        memory, capacities, table = self._arena.memory, self._arena.capacities, self._slots
        for slot in slots:
            block, start = memory[slot], _FIELDS * slot
            table[start] = 0 if block is None else address_of(block)
            table[start + 1], table[start + 2] = capacities[slot], slot

    def _follow_swaps(self) -> None:
        """Make in the arena the swaps that C has made since it was last told."""
        memory, capacities, table = self._arena.memory, self._arena.capacities, self._slots
        moved = {}
        for slot in self._swapped:
            if (owner := table[_FIELDS * slot + 2]) != slot:
                moved[slot] = memory[owner]
        for slot, block in moved.items():
            start = _FIELDS * slot
            memory[slot], capacities[slot], table[start + 2] = block, table[start + 1], slot

    def _fail(self, status: int) -> NoReturn:
        if status == _STOPPED:
            raise_stop(self._machine[_ERROR], self._arena.threads)
        raise self._arena.error(None)  # it raises a kernel's own error, if there is one

    def _response(self, step: object, register: int) -> tuple[Callable[..., None], Any, Any]:
        """The method for an event, and its arguments. A loop may have an event in every trip."""
        if isinstance(step, Launch):
            homes = [(size, self._bytecode.register(size)) for size in step.sizes]
            return NativeDriver._call_host, step, homes
        if isinstance(step, Allocate):
            return NativeDriver._allocate, step.slot, register
        return NativeDriver._refuse, step, None

    def _allocate(self, slot: int, register: int) -> None:
        if self._swapped:
            self._follow_swaps()
        self._arena.allocate(slot, self._registers[register])
        self._tell((slot,))

    def _refuse(self, step: Requirement | ReadSize, _: None) -> None:
        raise self._arena.error(step.failure)

    def _call_host(self, launch: Launch, homes: list[tuple[Size, int]]) -> None:
        if self._swapped:
            self._follow_swaps()
        sizes = {size: self._registers[register] for size, register in homes} if homes else {}
        if moved := self._arena.call_host(launch, sizes):
            self._tell(moved)
