"""Bring a program's weights to its device, and fold and pack them there."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle.ir import Array, Launch, Lifetime, evaluate_index
from treadle.pipeline._registry import digest
from treadle.pipeline._weight_reader import WeightReader
from treadle.runtime._device import Call
from treadle.runtime._running._loaded import HostStep, Loaded
from treadle.runtime._running._ports import ports, views_of


@attrs.frozen
class Weights:
    """The arrays for a graph's fixed inputs, by position, each with a name that identifies it.

    Programs with the same `resident` share what they upload and compute from equal weights.
    """

    arrays: Mapping[int, tuple[str, Array]] = attrs.Factory(dict)
    resident: dict[Hashable, Any] = attrs.Factory(dict)

    def reader(self) -> WeightReader:
        """For the passes of one compile."""
        return WeightReader({position: array for position, (_, array) in self.arrays.items()})


def prepare(loaded: Loaded, weights: Weights) -> list[Any]:
    """The memory of each slot that `run` reads and no call changes, and None for the others.

    Whatever is only a step on the way is freed after its last use.
    """
    plan, resident = loaded.program.plan, weights.resident
    named = {plan.inputs[position]: weight for position, weight in weights.arrays.items()}
    keys = _keys(loaded, {slot: name for slot, (name, _) in named.items()}, resident)
    kept = {slot: None for slot in plan.slots_of_run if slot in keys}
    memory = [resident.get(keys[k]) if k in keys else None for k in range(len(plan.slots))]
    copies: dict[int, Array] = {}  # the host's side of each slot of lifetime HOST

    def provide(slot: int) -> None:
        described = plan.slots[slot]
        if described.lifetime is Lifetime.PREPARED:
            memory[slot] = loaded.allocate(evaluate_index(described.nbytes, {}))
        elif described.lifetime is Lifetime.HOST:
            copies[slot] = np.empty(evaluate_index(described.nbytes, {}), np.uint8)
            memory[slot] = loaded.mirror(copies[slot], False)
        else:
            array = named[slot][1] if slot in named else np.frombuffer(described.data, np.uint8)
            memory[slot] = loaded.upload(array)

    def call_host(step: HostStep, slots: tuple[int, ...]) -> None:
        operands, results = ports(step.node, slots, {})
        for port in operands:
            if memory[port.slot] is None:
                provide(port.slot)
        used = {port.slot for port in operands}
        blocks: Any = {slot: copies.pop(slot) if slot in copies else memory[slot] for slot in used}
        views = views_of(operands, blocks)
        arrays = [port.new_array() for port in results]
        step.compute_into([array.view() for array in arrays], views)
        for port, array in zip(results, arrays, strict=True):
            memory[port.slot] = loaded.upload(array)

    def launch_kernel(launch: Launch) -> None:
        for slot in launch.slots:
            # A launch may run again for one of its results, while others read the rest.
            if memory[slot] is None or slot in launch.written:
                provide(slot)
        function, slots, threads = loaded.parts(launch)
        if groups := evaluate_index(launch.groups, {}):
            # With slots of its own, a launch costs the same however many the plan has.
            call = Call(function, tuple(range(len(slots))), (), groups, threads)
            launcher = loaded.device.launcher([call], loaded.threads)
            downloads = [(memory[slot], copies[slot]) for slot in launch.written if slot in copies]
            loaded.run(launcher, [*(memory[slot] for slot in launch.slots), None], downloads)

    for slot, described in enumerate(plan.slots):
        if described.lifetime is Lifetime.HOST:
            memory[slot] = None  # an equal array of another program has no copy on the host
    memory.append(None)  # the error word
    launches = _on_demand(plan.prepare, list(kept), memory)
    uses = collections.Counter(slot for launch in launches for slot in set(launch.slots))
    for launch in launches:
        if launch.kernel in plan.host_calls:
            call_host(*loaded.parts(launch)[:2])
        else:
            launch_kernel(launch)
        for slot in set(launch.slots):
            uses[slot] -= 1
            if not uses[slot] and slot not in kept:
                memory[slot] = None
    shared: list[Any] = [None] * len(memory)
    for slot in kept:
        if memory[slot] is None:
            provide(slot)
        shared[slot] = resident.setdefault(keys[slot], memory[slot])
    return shared


def _keys(
    loaded: Loaded, names: Mapping[int, str], resident: dict[Hashable, Any]
) -> dict[int, Hashable]:
    """For each slot that no call changes, a key that only slots of equal contents share."""
    plan = loaded.program.plan
    keys: dict[int, Hashable] = {**names}
    keys.update({k: s.data for k, s in enumerate(plan.slots) if s.lifetime is Lifetime.CONSTANT})
    for launch in plan.prepare:
        if node := plan.host_call(launch):
            code = node._code()
            resident["code", id(code)] = code  # while it is alive, nothing else has its id
            step = digest((plan.host_calls[launch.kernel], id(code)))
        else:
            step = loaded.program.kernels[launch.kernel].digest
        # A digest, since keys that held their sources' keys would grow with a graph's depth.
        recipe = digest((step, *map(keys.get, launch.slots)))
        keys.update({slot: (recipe, launch.slots.index(slot)) for slot in launch.written})
    return keys


def _on_demand(
    launches: Sequence[Launch], wanted: list[int], memory: Sequence[Any]
) -> list[Launch]:
    """The launches for the wanted slots that are empty, each as late as it can come."""
    writers = {slot: launch for launch in launches for slot in launch.written}

    def makers(slots: Sequence[int]) -> list[tuple[Launch, bool]]:
        return [(writers[s], False) for s in reversed(slots) if s in writers and memory[s] is None]

    order: dict[Launch, None] = {}
    stack = makers(wanted)
    while stack:
        launch, ready = stack.pop()
        if ready:
            order[launch] = None
        elif launch not in order:
            stack += [(launch, True), *makers([s for s in launch.slots if s not in launch.written])]
    return list(order)
