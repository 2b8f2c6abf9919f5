"""Run a plan whose kernels have host calls between them.

If the device's memory is NumPy arrays, a host call works on views of that memory. On any other
device the planner has given it slots of lifetime `HOST`, and each call mirrors those afresh.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from treadle.ir import Array, HostCall, Lifetime, Plan, Size, evaluate_index
from treadle.runtime._device import Call
from treadle.runtime._running._loaded import HostStep, Launcher, Loaded


class Port(NamedTuple):
    """An operand or a result of a host call, with its sizes filled in."""

    slot: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    writeable: bool

    def new_array(self) -> Array:
        return np.empty(self.shape, self.dtype)

    def view(self, memory: Array) -> Array:
        """The start of the memory as an array of this type."""
        view = np.ndarray(self.shape, self.dtype, memory)
        if not self.writeable:
            view.setflags(write=False)
        return view


def ports(
    node: HostCall, slots: Sequence[int], sizes: Mapping[Size, int]
) -> tuple[list[Port], list[Port]]:
    """The operands and the results of a host call."""
    count, found = len(node.inputs), []
    for position, type_ in enumerate([*(value.type for value in node.inputs), *node.types]):
        shape = tuple(evaluate_index(extent, sizes) for extent in type_.shape)
        found.append(Port(slots[position], shape, type_.dtype.numpy, position >= count))
    return found[:count], found[count:]


@attrs.frozen
class _Segment:
    """Some kernels, and the host call that follows them. The last segment has no host call."""

    kernels: list[Call]
    host: HostStep | None = None
    operands: Sequence[Port] = ()
    results: Sequence[Port] = ()


def _segments(plan: Plan, calls: Sequence[Call]) -> list[_Segment]:
    segments, kernels = [], list[Call]()
    for call in calls:
        if isinstance(call.function, HostStep):
            sizes = dict(zip(plan.sizes, call.sizes, strict=True))
            found = ports(call.function.node, call.slots, sizes)
            segments.append(_Segment(kernels, call.function, *found))
            kernels = []
        else:
            kernels.append(call)
    return [*segments, _Segment(kernels)]


def bind_with_host_calls(
    loaded: Loaded,
    calls: Sequence[Call],
    memory: list[Any],
    slots: Sequence[int],
    word: Array | None,
    on_move: Callable[[], None],
) -> Launcher:
    """Like `Device.bind`. The launcher stops before a host call if a kernel has set `word`.

    It may replace a block of the arena in `memory`, and then calls `on_move`.
    """
    plan = loaded.program.plan
    segments = _segments(plan, calls)
    if any(slot.lifetime is Lifetime.HOST for slot in plan.slots):
        return _through_copies(loaded, segments, memory, slots, word)
    return _InPlace(loaded, segments, memory, slots, word, on_move)


def _through_copies(
    loaded: Loaded,
    segments: Sequence[_Segment],
    memory: Sequence[Any],
    slots: Sequence[int],
    word: Array | None,
) -> Launcher:
    device, fixed = loaded.device, tuple(memory)
    launchers = [
        device.launcher(s.kernels, loaded.threads) if s.kernels else None for s in segments
    ]
    copied = {port.slot: port for segment in segments for port in segment.operands}

    def launch(given: Sequence[Any]) -> None:
        current, arrays = list(fixed), dict[int, Array]()
        for slot, one in zip(slots, given, strict=True):
            current[slot] = one
        for segment, start_kernels in zip(segments, launchers, strict=True):
            # Kernels fill these copies of operands, so the mirrors must exist before they start.
            wanted = [slot for call in segment.kernels for slot in call.slots if slot in copied]
            for slot in (*wanted, *(port.slot for port in segment.operands)):
                if current[slot] is None:
                    arrays[slot] = copied[slot].new_array()
                    current[slot] = loaded.mirror(arrays[slot], False)
            if start_kernels:
                start_kernels(current)
            downloads = [(current[port.slot], arrays[port.slot]) for port in segment.operands]
            if word is not None:
                downloads.append((current[-1], word))
            device.finish(downloads)
            if segment.host is None or (word is not None and word[0]):
                return
            operands = [port.view(arrays.pop(port.slot)) for port in segment.operands]
            results = [port.new_array() for port in segment.results]
            segment.host.compute_into([result.view() for result in results], operands)
            for port in segment.operands:
                current[port.slot] = None
            for port, result in zip(segment.results, results, strict=True):
                current[port.slot] = loaded.mirror(result, True)

    return launch


class _InPlace:
    """A launcher that gives host calls views of the device's own memory.

    A function may keep such a view, as a log does. If the view is of the arena, the function
    keeps that block too, and the program goes on with a copy of it.
    """

    def __init__(
        self,
        loaded: Loaded,
        segments: Sequence[_Segment],
        memory: list[Any],
        slots: Sequence[int],
        word: Array | None,
        on_move: Callable[[], None],
    ) -> None:
        self._loaded, self._segments, self._memory, self._slots = loaded, segments, memory, slots
        self._word, self._on_move = word, on_move
        self._steps = [self._bind(segment) for segment in segments]

    def __call__(self, given: Sequence[Any]) -> None:
        word, steps = self._word, self._steps
        for start_kernels, call_host in steps:
            if start_kernels:
                start_kernels(given)
            if call_host is None or (word is not None and word[0]):
                return
            if kept := call_host(given):
                for slot in kept:
                    old = self._memory[slot]
                    self._memory[slot] = self._loaded.allocate(old.nbytes)
                    self._memory[slot][...] = old
                steps[:] = map(self._bind, self._segments)  # this loop goes on with the new ones
                self._on_move()

    def _bind(
        self, segment: _Segment
    ) -> tuple[Launcher | None, Callable[[Sequence[Any]], list[int]] | None]:
        loaded, start_kernels = self._loaded, None
        if segment.kernels:
            start_kernels = loaded.device.bind(
                segment.kernels, loaded.threads, self._memory, slots=self._slots
            )
        return start_kernels, self._bind_host(segment.host, segment) if segment.host else None

    def _bind_host(self, host: HostStep, segment: _Segment) -> Callable[[Sequence[Any]], list[int]]:
        """A function that makes the call, and gives the slots of the arena that were kept."""
        plan, memory = self._loaded.program.plan, self._memory
        places = {slot: place for place, slot in enumerate(self._slots)}
        sources = [(port, places.get(port.slot)) for port in (*segment.operands, *segment.results)]
        count, compute_into = len(segment.operands), host.compute_into
        # Every view of a block refers to the array that owns its memory, so a view that outlives
        # the call shows in that array's reference count.
        owners = {
            port.slot: port.view(memory[port.slot]).base
            for port, _ in sources
            if plan.slots[port.slot].lifetime is Lifetime.SCRATCH
        }

        def call_host(given: Sequence[Any]) -> list[int]:
            before = [*map(sys.getrefcount, owners.values())]
            views = [
                port.view(memory[port.slot] if place is None else given[place])
                for port, place in sources
            ]
            compute_into(views[count:], views[:count])
            del views
            after = [*map(sys.getrefcount, owners.values())]
            if after == before:
                return []
            return [slot for slot, old, new in zip(owners, before, after, strict=True) if new > old]

        return call_host
