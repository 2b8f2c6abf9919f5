"""The memory of one call of a plan that a driver runs, and what the driver asks of the host."""

import sys
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle.ir import Array, Failure, Launch, Lifetime, Size, evaluate_index, sizes_in
from treadle.ir._failure import check_error
from treadle.ir._plan import TOO_LARGE
from treadle.runtime._memory._arrays import DeviceArray
from treadle.runtime._memory._pages import SMALLEST, on_used_pages
from treadle.runtime._running._loaded import HostStep, Loaded
from treadle.runtime._running._ports import Port, ports, unguarded, views_of
from treadle.runtime._shortage import shortage

Driver: TypeAlias = Callable[[dict[Size, int]], object]
"""Carries out a plan's `run`, given the call's sizes. It adds those of the outputs' shapes."""

_BYTE = np.dtype(np.uint8)
_REUSED = (Lifetime.SCRATCH, Lifetime.OUTPUT)


def _count_views(memory: Sequence[Any], slots: Sequence[int]) -> list[int]:
    """For each slot, a number that every view of its block adds to.

    It is the reference count of the array that owns the memory, which a view has as its `base`.
    """
    counts = []
    for slot in slots:
        base = memory[slot].base
        counts.append(sys.getrefcount(base if type(base) is np.ndarray else memory[slot]))
    return counts


@attrs.define
class _HostCall:
    """A host call, with its ports for the sizes that it last had."""

    step: HostStep
    own: list[int]
    """Its slots whose memory the program may write to again."""
    sizes: list[Size]
    """Those in its shapes. Its launch has others too, such as the counter of a loop."""
    values: list[int] | None = None
    operands: Sequence[Port] = ()
    results: Sequence[Port] = ()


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
        self._kept: Container[int] = ()
        self._outputs = [
            (slot, type_.shape, all(type(e) is int for e in type_.shape), type_.dtype.numpy)
            for slot, type_ in self.plan.outputs
        ]
        self._host_calls: dict[int, _HostCall] = {}  # by the launch's number
        self._views: dict[tuple[int, ...], tuple[list[Array], list[Array]]] = {}
        """For the next trip, the arrays of host calls that keep none, by the ids of their blocks.

        It is emptied whenever a block may be freed.
        """

    def function(self, launch: Launch) -> tuple[Any, tuple[int, ...], int]:
        """The function, the slots and the threads of a kernel's `Call`."""
        return self._loaded.parts(launch)

    def allocate(self, slot: int, nbytes: int) -> None:
        """Give a slot new memory. A driver calls it when an `Allocate` exceeds the capacity."""
        loaded, lifetime = self._loaded, self.plan.slots[slot].lifetime
        if self.memory[slot] is not None:
            self._views.clear()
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

    def call_host(self, launch: Launch, sizes: Mapping[Size, int]) -> Sequence[int]:
        """Run a host call, and give the slots whose memory is another block afterwards."""
        call = self._host_calls.get(launch.kernel) or self._new_host_call(launch)
        if (values := [*map(sizes.__getitem__, call.sizes)]) != call.values:
            call.operands, call.results = ports(call.step.node, launch.slots, sizes)
            call.values = values
            self._views.clear()
        if not self._device.runs_on_arrays:
            self._call_on_copies(call)
            return launch.slots
        if self.word[0]:
            self.wait()
        if call.step.node._may_keep_arrays:
            return self._call_in_place(call)
        memory = self.memory
        key = launch.kernel, *[id(memory[slot]) for slot in launch.slots]
        if (views := self._views.get(key)) is None:
            views = unguarded(call.results, memory), unguarded(call.operands, memory)
            self._views[key] = views
        call.step.compute_into(*views)
        return ()

    def _new_host_call(self, launch: Launch) -> _HostCall:
        step: HostStep = self.function(launch)[0]
        own = [s for s in dict.fromkeys(launch.slots) if self.plan.slots[s].lifetime in _REUSED]
        shapes = (value.shape for value in (*step.node.inputs, *step.node.outputs))
        used = {size for shape in shapes for extent in shape for size in sizes_in(extent)}
        call = self._host_calls[launch.kernel] = _HostCall(step, own, [*used])
        return call

    def _call_on_copies(self, call: _HostCall) -> None:
        slots = [port.slot for port in call.operands]
        views = views_of(call.operands, dict(zip(slots, self.wait(*slots), strict=True)))
        for port in call.operands:  # the function may keep them, so the next call gets new ones
            self.memory[port.slot], self.capacities[port.slot] = None, -1
            del self._on_host[port.slot]
        arrays = [port.new_array() for port in call.results]
        call.step.compute_into([array.view() for array in arrays], views)
        for port, array in zip(call.results, arrays, strict=True):
            self.memory[port.slot] = self._loaded.mirror(array, True)

    def _call_in_place(self, call: _HostCall) -> list[int]:
        """A function may keep a view, as a log does. The program then goes on with a copy."""
        memory = self.memory
        before = _count_views(memory, call.own)
        call.step.compute_into(views_of(call.results, memory), views_of(call.operands, memory))
        if (after := _count_views(memory, call.own)) == before:
            return []
        kept = [slot for slot, old, new in zip(call.own, before, after, strict=True) if new > old]
        for slot in kept:
            block = memory[slot]
            self.allocate(slot, block.nbytes)
            memory[slot][: block.nbytes] = block
        return kept

    def _call(
        self, drive: Driver, given: Sequence[Any], values: tuple[int, ...], kept: Container[int]
    ) -> list[Any]:
        plan, memory = self.plan, self.memory
        sizes = dict(zip(plan.sizes, values, strict=True)) if values else {}
        self._kept = {s for k, (s, _) in enumerate(plan.outputs) if k in kept} if kept else ()
        for slot, one in zip(self.arguments, given, strict=True):
            memory[slot] = one
        try:
            drive(sizes)
            if self.word[0] or not self._device.runs_on_arrays:
                self.wait(*(slot for slot, _ in plan.outputs if slot not in self._kept))
        except MemoryError:  # a driver may allocate only when a kernel first needs the memory
            raise shortage(self._device.name, sum(max(n, 0) for n in self.capacities)) from None
        except BaseException:
            self._device.finish([])  # kernels must not outlive their memory
            raise
        self._views.clear()
        outputs: list[Any] = []
        for slot, extents, is_fixed, dtype in self._outputs:
            shape: Any = extents if is_fixed else tuple([evaluate_index(e, sizes) for e in extents])
            if slot in self._kept:
                outputs.append(DeviceArray(self._device, shape, dtype, memory[slot]))
            else:
                outputs.append(np.ndarray(shape, dtype, self._on_host.pop(slot)))
            memory[slot], self.capacities[slot] = None, -1
        for slot in self.arguments:
            memory[slot] = None
        return outputs
