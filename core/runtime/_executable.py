"""Run a plan on a device: prepare the weights once, then launch on every call."""

import functools
from collections.abc import Container, Sequence
from typing import Any

import attrs
import numpy as np

from treadle.ir import Index, Lifetime, Shape, evaluate_index
from treadle.runtime._arrays import Argument, DeviceArray
from treadle.runtime._device import Call
from treadle.runtime._loaded import Launcher, Loaded
from treadle.runtime._weights import Weights, prepare

_SHAPES_KEPT = 64


@attrs.frozen
class _Shaped:
    """The plan with its sizes filled in. An output has its slot, shape, dtype and bytes."""

    launch: Launcher
    scratch: list[tuple[int, int]]
    outputs: list[tuple[int, tuple[int, ...], np.dtype[Any], int]]


class _Shaper:
    """Fills in sizes. A decoder has new ones in every call, so its layers share the arithmetic."""

    def __init__(self, loaded: Loaded) -> None:
        plan = loaded.program.plan
        indices: dict[Index, int] = {}
        rows: dict[tuple[int, ...], int] = {}

        def index(value: Index) -> int:
            return indices.setdefault(value, len(indices))

        def row(values: Shape) -> int:
            return rows.setdefault(tuple(map(index, values)), len(rows))

        self._launches = [(*loaded.parts(c), row(c.sizes), index(c.groups)) for c in plan.run]
        self._scratch = [
            (k, index(slot.nbytes))
            for k, slot in enumerate(plan.slots)
            if slot.lifetime is Lifetime.SCRATCH
        ]
        self._outputs = [
            (k, row(type_.shape), type_.dtype.numpy, index(plan.slots[k].nbytes))
            for k, type_ in plan.outputs
        ]
        self._loaded, self._indices, self._rows = loaded, list(indices), list(rows)

    def __call__(self, values: tuple[int, ...]) -> _Shaped:
        loaded = self._loaded
        sizes = dict(zip(loaded.program.plan.sizes, values, strict=True))
        numbers = [evaluate_index(index, sizes) for index in self._indices]
        rows = [tuple([numbers[k] for k in row]) for row in self._rows]
        calls = [
            Call(function, slots, rows[row], numbers[groups], threads)
            for function, slots, threads, row, groups in self._launches
            if numbers[groups]
        ]
        return _Shaped(
            loaded.device.launcher(calls, loaded.threads),
            [(slot, numbers[nbytes]) for slot, nbytes in self._scratch],
            [(slot, rows[shape], dtype, numbers[n]) for slot, shape, dtype, n in self._outputs],
        )


class Executable:
    """A program with its weights. Threads may call it at once: each call has its own arena."""

    def __init__(self, loaded: Loaded, weights: Weights) -> None:
        plan = loaded.program.plan
        self._loaded, self._shaped = loaded, functools.lru_cache(_SHAPES_KEPT)(_Shaper(loaded))
        used = {slot for launch in plan.run for slot in launch.slots}
        arguments = [slot for slot in plan.inputs if plan.slots[slot].lifetime is Lifetime.INPUT]
        self._arguments = [(k, slot) for k, slot in enumerate(arguments) if slot in used]
        self._arenas: list[dict[int, tuple[int, Any]]] = []
        self._memory = prepare(loaded, weights)

    def __call__(
        self, arguments: Sequence[Argument], sizes: tuple[int, ...], kept: Container[int] = ()
    ) -> list[Any]:
        loaded, shaped, memory = self._loaded, self._shaped(sizes), list(self._memory)
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = {}
        for slot, nbytes in shaped.scratch:
            if slot not in arena or arena[slot][0] < nbytes:
                # A block that grows once is likely to grow in every call, as a decoder's do.
                capacity = max(nbytes, arena.pop(slot)[0] * 9 // 8) if slot in arena else nbytes
                arena[slot] = capacity, loaded.allocate(capacity)
            memory[slot] = arena[slot][1]
        for position, slot in self._arguments:
            given = arguments[position]
            memory[slot] = given._memory if isinstance(given, DeviceArray) else loaded.upload(given)
        outputs: list[Argument] = []
        results = []
        for position, (slot, shape, dtype, nbytes) in enumerate(shaped.outputs):
            if position in kept:
                memory[slot] = loaded.allocate(nbytes)
                outputs.append(DeviceArray(loaded.device, shape, dtype, memory[slot]))
            else:
                outputs.append(array := np.empty(shape, dtype))
                memory[slot] = loaded.device.mirror(array, filled=False)
                results.append((memory[slot], array))
        loaded.run(shaped.launch, memory, results)
        self._arenas.append(arena)
        return outputs
