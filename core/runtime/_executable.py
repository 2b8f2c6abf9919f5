"""Run a plan on a device: prepare the weights once, then launch on every call."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle._errors import BackendError
from treadle.ir import Array, Launch, Lifetime, Size, evaluate_index
from treadle.ir._primitives import index_error
from treadle.runtime._device import Call, Device
from treadle.runtime._program import Program

_SHAPES_KEPT = 64


@attrs.frozen
class Weights:
    """The arrays for a graph's fixed inputs, by position, each with a name that identifies it.

    Programs with the same `resident` share what they upload and compute from equal weights.
    """

    arrays: Mapping[int, tuple[str, Array]] = attrs.Factory(dict)
    resident: dict[Hashable, Any] = attrs.Factory(dict)


@attrs.frozen
class _Shaped:
    launch: Callable[[Sequence[Any]], None]
    scratch: tuple[tuple[int, int], ...]
    outputs: tuple[tuple[int, tuple[int, ...], np.dtype[Any]], ...]


@attrs.frozen
class _Loaded:
    program: Program
    functions: Sequence[Any]
    device: Device
    threads: int

    def launcher(
        self, launches: Sequence[Launch], sizes: Mapping[Size, int]
    ) -> Callable[[Sequence[Any]], None]:
        calls = []
        for launch in launches:
            code = self.program.kernels[launch.kernel]
            slots = launch.slots + (len(self.program.plan.slots),) * code.checks_indices
            if groups := evaluate_index(launch.groups, sizes):
                values = tuple(sizes[size] for size in launch.sizes)
                calls.append(
                    Call(self.functions[launch.kernel], slots, values, groups, code.threads)
                )
        return self.device.launcher(calls, self.threads)

    def shaped(self, values: tuple[int, ...]) -> _Shaped:
        plan = self.program.plan
        sizes = dict(zip(plan.sizes, values, strict=True))
        scratch = [
            (k, slot) for k, slot in enumerate(plan.slots) if slot.lifetime is Lifetime.SCRATCH
        ]
        return _Shaped(
            self.launcher(plan.run, sizes),
            tuple((k, evaluate_index(slot.nbytes, sizes)) for k, slot in scratch),
            tuple(
                (slot, tuple(evaluate_index(e, sizes) for e in type_.shape), type_.dtype.numpy)
                for slot, type_ in plan.outputs
            ),
        )


class Executable:
    """A program with its weights. Threads may call it at once: each call has its own arena."""

    def __init__(
        self,
        program: Program,
        functions: Sequence[Any],
        device: Device,
        threads: int,
        weights: Weights,
    ) -> None:
        loaded, plan = _Loaded(program, functions, device, threads), program.plan
        self._device = device
        self._checks = any(code.checks_indices for code in program.kernels)
        self._shaped = functools.lru_cache(_SHAPES_KEPT)(loaded.shaped)
        used = {slot for launch in plan.run for slot in launch.slots}
        arguments = [slot for slot in plan.inputs if plan.slots[slot].lifetime is Lifetime.INPUT]
        self._arguments = [(k, slot) for k, slot in enumerate(arguments) if slot in used]
        self._arenas: list[dict[int, tuple[int, Any]]] = []
        self._memory: list[Any] = [None] * (len(plan.slots) + 1)
        self._prepare(loaded, weights, used)

    def _prepare(self, loaded: _Loaded, weights: Weights, used: set[int]) -> None:
        plan, resident = loaded.program.plan, weights.resident
        named = {plan.inputs[position]: weight for position, weight in weights.arrays.items()}
        keys: dict[int, Hashable] = {slot: name for slot, (name, _) in named.items()}
        keys.update(
            {k: s.data for k, s in enumerate(plan.slots) if s.lifetime is Lifetime.CONSTANT}
        )
        for launch in plan.prepare:
            recipe = (loaded.program.kernels[launch.kernel].digest, *map(keys.get, launch.slots))
            keys.update({slot: (recipe, launch.slots.index(slot)) for slot in launch.written})
        kept = used.intersection(keys)
        wanted, launches = set(kept), []
        for launch in reversed(plan.prepare):
            if any(slot in wanted and keys[slot] not in resident for slot in launch.written):
                launches.append(launch)
                wanted.update(launch.slots)
        memory = list(self._memory)
        for slot in wanted:
            described = plan.slots[slot]
            if keys[slot] in resident:
                memory[slot] = resident[keys[slot]]
            elif described.lifetime is Lifetime.PREPARED:
                memory[slot] = self._allocate(evaluate_index(described.nbytes, {}))
            else:
                array = named[slot][1] if slot in named else np.frombuffer(described.data, np.uint8)
                memory[slot] = self._device.mirror(_contiguous(array), filled=True)
        if launches:
            self._launch(loaded.launcher(launches[::-1], {}), memory, [])
        for slot in kept:
            self._memory[slot] = resident.setdefault(keys[slot], memory[slot])

    def _allocate(self, nbytes: int) -> Any:
        try:
            return self._device.allocate(nbytes)
        except MemoryError:
            raise BackendError(f"{self._device.name} cannot allocate {nbytes} bytes") from None

    def _launch(
        self,
        launch: Callable[[Sequence[Any]], None],
        memory: list[Any],
        results: list[tuple[Any, Array]],
    ) -> None:
        if self._checks:
            word = np.zeros(1, np.int64)
            memory[-1] = self._device.mirror(word, filled=True)
            results.append((memory[-1], word))
        launch(memory)
        self._device.finish(results)
        if self._checks and word[0]:
            raise index_error(int(word[0]) - 1)

    def __call__(self, arguments: Sequence[Array], sizes: tuple[int, ...]) -> list[Array]:
        shaped, device, memory = self._shaped(sizes), self._device, list(self._memory)
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = {}
        for slot, nbytes in shaped.scratch:
            if slot not in arena or arena[slot][0] < nbytes:
                arena[slot] = nbytes, self._allocate(nbytes)
            memory[slot] = arena[slot][1]
        for position, slot in self._arguments:
            memory[slot] = device.mirror(_contiguous(arguments[position]), filled=True)
        outputs, results = [], []
        for slot, shape, dtype in shaped.outputs:
            outputs.append(array := np.empty(shape, dtype))
            memory[slot] = device.mirror(array, filled=False)
            results.append((memory[slot], array))
        self._launch(shaped.launch, memory, results)
        self._arenas.append(arena)
        return outputs


def _contiguous(array: Array) -> Array:
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")
