"""The host processor as a device."""

import array
import functools
import platform
import struct
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from treadle.ir import Array, Kernel, NameSupply, Traits, kernel_sizes
from treadle.plugins.cfamily import (
    HostCompiler,
    Pointer,
    emit_kernel,
    load_symbols,
    processor,
    serialise_threads,
)
from treadle.plugins.cpu._dialect import C
from treadle.plugins.cpu._driver import NativeDriver
from treadle.plugins.cpu._export import export_c
from treadle.plugins.cpu._library import (
    DATA_FIELD,
    address_of,
    is_library_open,
    raise_stop,
    runtime_library,
)
from treadle.plugins.cpu._toolchain import find_compiler, target_traits
from treadle.runtime import Arena, Backend, Call, Device, Driver, Export, Exported, Source

_ALIGNMENT = 64


class CpuDevice(Device):
    name = "cpu"
    survives_fork = True
    shares_host_memory = True
    runs_on_arrays = True
    exports_host_calls = True

    def __init__(self, toolchain: HostCompiler, traits: Traits | None = None) -> None:
        self._toolchain, self._traits = toolchain, traits
        self.description = processor().get("model name") or platform.machine()

    @property
    def traits(self) -> Traits:
        return self._traits or target_traits(self._toolchain)

    def exporting_for(self, traits: Traits) -> Device:
        return CpuDevice(self._toolchain, traits)

    def emit(self, kernel: Kernel, names: NameSupply) -> Source:
        dialect = C(self.traits.vector_bytes)
        return emit_kernel(serialise_threads(kernel), names, dialect, sizes=kernel_sizes(kernel))

    def toolchain(self) -> str:
        return self._toolchain.identity

    def build(self, source: str) -> bytes:
        return self._toolchain.build(source)

    def pending_build(self) -> Callable[[], object] | None:
        return None if is_library_open() else functools.partial(runtime_library, self._toolchain)

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[Pointer]:
        return load_symbols(binary, names)

    def allocate(self, nbytes: int) -> Array:
        block = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -address_of(block) % _ALIGNMENT
        return block[start : start + nbytes]

    def mirror(self, array: Array, *, filled: bool) -> Array:
        return array

    def launcher(self, calls: Sequence[Call], threads: int) -> Callable[[Sequence[Any]], None]:
        slots = list({slot for call in calls for slot in call.slots})
        unset = [None] * (max(slots, default=0) + 1)
        idle = [self.bind(calls, threads, unset, slots=slots)]  # each serves one thread at a time

        def launch(memory: Sequence[Any]) -> None:
            try:
                bound = idle.pop()
            except IndexError:
                bound = self.bind(calls, threads, unset, slots=slots)
            bound([memory[slot] for slot in slots])
            idle.append(bound)

        return launch

    def bind(
        self, calls: Sequence[Call], threads: int, memory: Sequence[Any], *, slots: Sequence[int]
    ) -> Callable[[Sequence[Any]], None]:
        words: list[int] = []
        for one in calls:
            used, sizes = one.slots, one.sizes
            words += (one.function.address, one.groups, len(used), len(sizes), *used, *sizes)
        table = array.array("q", [*words, 0])
        pointers = array.array("Q", [0 if m is None else address_of(m) for m in memory])
        starts = table.buffer_info()[0], pointers.buffer_info()[0]
        binding = array.array("q", [*starts, threads, DATA_FIELD, len(slots), *slots])
        call, start = runtime_library(self._toolchain).treadle_call, binding.buffer_info()[0]
        pack = struct.Struct(f"{len(slots) + 1}P").pack
        owners = calls, tuple(memory), table, pointers, binding

        def launch(given: Sequence[Array], keep_alive: object = owners) -> None:
            if error := call(pack(start, *map(id, given))):
                raise_stop(error, threads)

        return launch

    def driver(self, arena: Arena) -> Driver:
        return NativeDriver(arena, runtime_library(self._toolchain).treadle_resume)

    def finish(self, results: Sequence[tuple[Any, Array]]) -> None:
        """Launches return when they are done, and write the caller's arrays directly."""

    def download(self, memory: Array, target: Array) -> None:
        target[:] = memory[: target.size]

    def exporter(self) -> Callable[[Export], Exported]:
        return export_c


_device = functools.cache(CpuDevice)


class Cpu(Backend):
    """C through the system's compiler, on a private thread pool."""

    name: ClassVar[str] = "cpu"

    def devices(self) -> Sequence[Device]:
        return [_device(find_compiler())]
