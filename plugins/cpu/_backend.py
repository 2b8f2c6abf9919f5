"""The host processor as a device."""

import array
import ctypes
import functools
import os
import platform
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from treadle import BackendError
from treadle.ir import Array, Kernel, NameSupply, Traits, kernel_sizes
from treadle.pipeline import digest
from treadle.plugins.cfamily import (
    HostCompiler,
    Pointer,
    emit_kernel,
    load_symbols,
    open_library,
    processor,
    serialise_threads,
)
from treadle.plugins.cpu._dialect import C
from treadle.plugins.cpu._export import export_c
from treadle.plugins.cpu._toolchain import find_compiler, target_traits
from treadle.runtime import Backend, Call, Device, Export, Exported, Source, cached

_ALIGNMENT = 64


class _Pool:
    """The process has one pool, whichever toolchain asks first."""

    _lock: ClassVar[threading.Lock] = threading.Lock()
    _run: ClassVar[Any] = None

    @classmethod
    def entry(cls, toolchain: HostCompiler) -> Any:
        with cls._lock:
            if cls._run is None:
                source = Path(__file__).with_name("pool.c").read_text()
                binary = cached(
                    digest((source, toolchain.identity)), lambda: toolchain.build(source)
                )
                run = open_library(binary).treadle_run
                run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]
                cls._run = run
            return cls._run


class CpuDevice(Device):
    name = "cpu"
    survives_fork = True

    def __init__(self, toolchain: HostCompiler) -> None:
        self._toolchain = toolchain
        self.description = processor().get("model name") or platform.machine()

    @functools.cached_property
    def traits(self) -> Traits:
        return target_traits(self._toolchain)

    def emit(self, kernel: Kernel, names: NameSupply) -> Source:
        return emit_kernel(serialise_threads(kernel), names, C(), kernel_sizes(kernel))

    def toolchain(self) -> str:
        return self._toolchain.identity

    def build(self, source: str) -> bytes:
        return self._toolchain.build(source)

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[Pointer]:
        return load_symbols(binary, names)

    def allocate(self, nbytes: int) -> Pointer:
        block = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = ctypes.addressof(ctypes.c_char.from_buffer(block.data))  # `block.ctypes` is slower
        return Pointer(start + -start % _ALIGNMENT, block)

    def mirror(self, array: Array, *, filled: bool) -> Pointer:
        return Pointer(array.ctypes.data, array)

    def launcher(self, calls: Sequence[Call], threads: int) -> Callable[[Sequence[Any]], None]:
        words: list[int] = []
        for call in calls:
            slots, sizes = call.slots, call.sizes
            words += (call.function.address, call.groups, len(slots), len(sizes), *slots, *sizes)
        table = struct.pack(f"{len(words) + 1}q", *words, 0)
        run = _Pool.entry(self._toolchain)

        def launch(memory: Sequence[Any], keep_loaded: Sequence[Call] = calls) -> None:
            pointers = array.array("Q", [slot[0] if slot else 0 for slot in memory])
            if error := run(table, pointers.buffer_info()[0], threads):
                raise BackendError(f"cannot start {threads} threads: {os.strerror(error)}")

        return launch

    def finish(self, results: Sequence[tuple[Any, Array]]) -> None:
        """Launches return when they are done, and write the caller's arrays directly."""

    def download(self, memory: Pointer, target: Array) -> None:
        ctypes.memmove(target.ctypes.data, memory.address, target.nbytes)

    def exporter(self) -> Callable[[Export], Exported]:
        return export_c


_device = functools.cache(CpuDevice)


class Cpu(Backend):
    """C through the system's compiler, on a private thread pool."""

    name: ClassVar[str] = "cpu"

    def devices(self) -> Sequence[Device]:
        return [_device(find_compiler())]
