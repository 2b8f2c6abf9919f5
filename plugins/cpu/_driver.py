"""Run a plan that has control flow in `driver.c`, so that no Python runs in a loop's trip."""

import array
import ctypes
from collections.abc import Callable, Iterable

from treadle.ir import Allocate, Launch, ReadSize, Requirement, Size, Swap, sizes_in, walk_steps
from treadle.plugins.cpu._bytecode import Bytecode
from treadle.plugins.cpu._library import address_of, raise_stop
from treadle.runtime import Arena

_STOPPED, _KERNEL_FAILED, _OVERFLOWED = -1, -2, -3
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
        self._renewed = (*arena.arguments, *(slot for slot, _ in plan.outputs))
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

    def __call__(self, sizes: dict[Size, int]) -> None:
        registers = self._registers
        for size, register in self._given.items():
            registers[register] = sizes[size]
        self._tell(self._renewed)
        self._machine[_NEXT] = 0
        while status := self._resume(self._pointer):
            self._handle(status)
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
        if not self._swapped:
            return
        arena, table = self._arena, self._slots
        owners = {slot: table[_FIELDS * slot + 2] for slot in self._swapped}
        moved = {s: (arena.memory[k], arena.capacities[k]) for s, k in owners.items() if s != k}
        for slot, (block, capacity) in moved.items():
            arena.memory[slot], arena.capacities[slot] = block, capacity
        self._tell(moved)

    def _handle(self, status: int) -> None:
        arena = self._arena
        if status == _STOPPED:
            raise_stop(self._machine[_ERROR], arena.threads)
        if status in (_KERNEL_FAILED, _OVERFLOWED):
            raise arena.error(None)  # it raises a kernel's own error, if there is one
        step, register = self._bytecode.events[status - 1]
        if isinstance(step, Launch):
            self._call_host(step)
        elif isinstance(step, Allocate):
            self._follow_swaps()
            arena.allocate(step.slot, self._registers[register])
            self._tell((step.slot,))
        elif isinstance(step, Requirement | ReadSize):
            raise arena.error(step.failure)

    def _call_host(self, launch: Launch) -> None:
        self._follow_swaps()
        sizes = {size: self._registers[self._bytecode.register(size)] for size in launch.sizes}
        if moved := self._arena.call_host(launch, sizes):
            self._tell(moved)
