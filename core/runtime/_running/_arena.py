"""The memory of one call of a plan that has control flow, and what a driver asks of the host."""

import sys
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle.ir import Array, Failure, Launch, Lifetime, Size, evaluate_index
from treadle.ir._failure import check_error
from treadle.pipeline._planning._planner import TOO_LARGE
from treadle.runtime._memory._arrays import DeviceArray
from treadle.runtime._memory._pages import SMALLEST, on_used_pages
from treadle.runtime._running._host_calls import ports
from treadle.runtime._running._loaded import Loaded
from treadle.runtime._shortage import shortage

Driver: TypeAlias = Callable[[dict[Size, int]], None]
"""Carries out a plan's `run`, given the call's sizes. It adds those of the outputs' shapes."""

_BYTE = np.dtype(np.uint8)


class Arena:
    """The slots of one call at a time. Scratch memory is kept for the next call, and only grows."""

    def __init__(self, loaded: Loaded, shared: Sequence[Any], arguments: Sequence[int]) -> None:
        self._loaded, self._device = loaded, loaded.device
        self.plan = loaded.program.plan
        self.threads = loaded.threads
        self.arguments = tuple(arguments)
        """The slots that get new memory from the caller in each call."""
        self.word = np.zeros(1, np.int64)
        """The error word, on the host."""
        self.memory = [*shared[:-1], self._device.mirror(self.word, filled=True)]
        """The memory of each slot, or None. The error word's comes last."""
        self.capacities = [-1] * len(self.memory)
        """The bytes that `allocate` has given each slot. A swap must exchange these too."""
        self._on_host: dict[int, Array] = {}  # what a slot of lifetime OUTPUT or HOST mirrors
        self._kept: set[int] = set()

    def function(self, launch: Launch) -> tuple[Any, tuple[int, ...], int]:
        """The function, the slots and the threads of a kernel's `Call`."""
        return self._loaded.parts(launch)

    def allocate(self, slot: int, nbytes: int) -> None:
        """Give a slot new memory. A driver calls it when an `Allocate` exceeds the capacity."""
        loaded, lifetime = self._loaded, self.plan.slots[slot].lifetime
        if self.memory[slot] is not None:
            self._device.finish([])  # kernels must not outlive their memory
            self.memory[slot] = None  # so that the old block is freed first
        if lifetime is Lifetime.SCRATCH:
            # A block that grows once is likely to grow again.
            nbytes = max(nbytes, self.capacities[slot] * 9 // 8)
            self.memory[slot] = loaded.allocate(nbytes)
        elif slot in self._kept:
            self.memory[slot] = loaded.allocate(nbytes)
        else:
            is_small = nbytes < SMALLEST
            array = np.empty(nbytes, _BYTE) if is_small else on_used_pages(nbytes, (nbytes,), _BYTE)
            self._on_host[slot], self.memory[slot] = array, loaded.mirror(array, False)
        self.capacities[slot] = nbytes

    def wait(self, *slots: int) -> list[Array]:
        """Wait for the kernels, and raise if one has failed. Gives the slots' bytes on the host."""
        if self._device.runs_on_arrays:
            arrays = [self.memory[slot] for slot in slots]
        else:
            arrays = [self._on_host[slot] for slot in slots]
            copies = [(self.memory[slot], self._on_host[slot]) for slot in slots]
            self._device.finish([*copies, (self.memory[-1], self.word)])
        if self.word[0]:
            raise self._loaded.error(int(self.word[0]))
        return arrays

    def error(self, failure: Failure | None) -> Exception:
        """What to raise for an unmet requirement or, given None, for an index that overflows."""
        self.wait()  # an earlier failure is the cause, and comes first
        return check_error(failure or TOO_LARGE)

    def call_host(self, launch: Launch, sizes: Mapping[Size, int]) -> None:
        """Run a host call. The memory of any of its slots may be another block afterwards."""
        step = self.function(launch)[0]
        operands, results = ports(step.node, launch.slots, sizes)
        blocks = self.wait(*(port.slot for port in operands))
        if not self._device.runs_on_arrays:
            arrays = [port.new_array() for port in results]
            views = [port.view(block) for port, block in zip(operands, blocks, strict=True)]
            for port in operands:  # the function may keep them
                self.capacities[port.slot] = -1
            step.compute_into([array.view() for array in arrays], views)
            for port, array in zip(results, arrays, strict=True):
                self.memory[port.slot] = self._loaded.mirror(array, True)
            return
        # A view that the function keeps shows in the reference count of its memory's owner.
        used = [port for port in (*operands, *results) if self.capacities[port.slot] >= 0]
        owners = {port.slot: port.view(self.memory[port.slot]).base for port in used}
        before = [*map(sys.getrefcount, owners.values())]
        step.compute_into(
            [port.view(self.memory[port.slot]) for port in results],
            [port.view(self.memory[port.slot]) for port in operands],
        )
        after = [*map(sys.getrefcount, owners.values())]
        for slot, old, new in zip(owners, before, after, strict=True):
            if new > old:  # the function keeps that block, and the program goes on with a copy
                block = self.memory[slot]
                self.allocate(slot, block.nbytes)
                self.memory[slot][: block.nbytes] = block

    def _call(
        self, drive: Driver, given: Sequence[Any], values: tuple[int, ...], kept: Container[int]
    ) -> list[Any]:
        plan, memory = self.plan, self.memory
        sizes = dict(zip(plan.sizes, values, strict=True))
        self._kept = {slot for k, (slot, _) in enumerate(plan.outputs) if k in kept}
        for slot, one in zip(self.arguments, given, strict=True):
            memory[slot] = one
        try:
            drive(sizes)
            self.wait(*(slot for slot, _ in plan.outputs if slot not in self._kept))
        except MemoryError:  # a driver may allocate only when a kernel first needs the memory
            raise shortage(self._device.name, sum(max(n, 0) for n in self.capacities)) from None
        except BaseException:
            self._device.finish([])  # kernels must not outlive their memory
            raise
        outputs: list[Any] = []
        for slot, type_ in plan.outputs:
            shape = tuple([evaluate_index(extent, sizes) for extent in type_.shape])
            if slot in self._kept:
                outputs.append(DeviceArray(self._device, shape, type_.dtype.numpy, memory[slot]))
            else:
                outputs.append(np.ndarray(shape, type_.dtype.numpy, self._on_host.pop(slot)))
            memory[slot], self.capacities[slot] = None, -1
        for slot in self.arguments:
            memory[slot] = None
        return outputs
