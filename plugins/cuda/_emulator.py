"""`cuda-emu`: the source that NVRTC gets, built by the host's C++ compiler and run as fibers."""

import array
import contextlib
import ctypes
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs
import numpy as np

from treadle import BackendError
from treadle.ir import Array
from treadle.pipeline import digest
from treadle.plugins.cfamily import HostCompiler, Pointer, load_symbols, open_library
from treadle.plugins.cuda import _prelude
from treadle.plugins.cuda._launch import CudaMachine
from treadle.runtime import Backend, Device, ProcessLock, cached

_ALIGNMENT = 256  # what cudaMalloc gives
_POISON = 0xFF  # a NaN in every float type
_FLAGS = (
    *("-Og", "-std=gnu++17", "-fno-exceptions", "-fno-strict-aliasing"),
    "-Werror=frame-larger-than=786432",  # it must fit in a fiber's stack, and a GPU allows less
)
_KERNEL = re.compile(r'extern "C" __global__ void\s+(?:__launch_bounds__\((\d+)\)\s+)?(\w+)\(')
# Fibers and `__shared__` arrays exist once in a process, so launches take turns.
_launch_lock = ProcessLock()


@functools.cache
def _shipped(*names: str) -> str:
    return "".join(Path(__file__).with_name(name).read_text() for name in ("machine.h", *names))


@functools.cache
def _machine(compiler: HostCompiler) -> Any:
    source = '#pragma GCC optimize("O2")\n' + _shipped("machine.c")
    binary = cached(digest((source, compiler.identity)), lambda: compiler.build(source))
    launch = open_library(binary).treadle_launch
    launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_uint] * 4]
    launch.restype = ctypes.c_char_p
    return launch


@attrs.frozen
class _Function:
    name: str
    kernel: Pointer
    launch: Any
    reverse: bool

    def __call__(self, grid: tuple[int], block: tuple[int], arguments: Sequence[Any]) -> None:
        numbers = [int(a) if type(a) is np.int64 else a.ctypes.data for a in arguments]
        words, kernel = array.array("q", numbers), self.kernel.address
        if problem := self.launch(kernel, *words.buffer_info(), *grid, *block, self.reverse):
            raise BackendError(f"cuda-emu stopped {self.name}: {problem.decode()}")


class EmulatedDevice(CudaMachine):
    """An sm_80 that runs one warp at a time. Its memory is apart from the caller's arrays."""

    emulated = True

    def __init__(self, compiler: HostCompiler, *, reverse: bool) -> None:
        self._compiler, self._reverse = compiler, reverse
        self.name = "cuda-emu:reverse" if reverse else "cuda-emu"
        order = "reverse" if reverse else "forward"
        self.description = f"sm_80 on the host, warps in {order} order"

    def toolchain(self) -> str:
        return digest((self._compiler.identity, _shipped("builtins.h"), Path(__file__).read_text()))

    def build(self, source: str) -> bytes:
        for definition in _prelude.REPLACED:
            source = source.replace(definition, "")
        if re.search(r'\b(asm|__asm__)\b(?!\("" :)', source):  # an empty one holds no PTX
            raise BackendError("cuda-emu runs no PTX but that of Treadle's own prelude functions")
        exports = [f"TR_EXPORT({name}, {most or 1024})\n" for most, name in _KERNEL.findall(source)]
        # Messages count lines from the start of the kernel, wherever it lies in its module.
        numbered = _KERNEL.sub(lambda head: f"\n#line 1\n{head[0]}", source)
        return self._compiler.build("\n".join([_shipped("builtins.h"), numbered, *exports]))

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[_Function]:
        kernels = load_symbols(binary, [f"tr_export_{name}" for name in names])
        return [
            _Function(name, kernel, _machine(self._compiler), self._reverse)
            for name, kernel in zip(names, kernels, strict=True)
        ]

    def allocate(self, nbytes: int) -> Array:
        # The margins are poisoned too, so that a read just out of bounds shows.
        block = np.full(nbytes + 3 * _ALIGNMENT, _POISON, np.uint8)
        return block[_ALIGNMENT + -block.ctypes.data % _ALIGNMENT :][:nbytes]

    def mirror(self, array: Array, *, filled: bool) -> Array:
        memory = self.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        if filled:
            memory[...] = array
        return memory

    def launching(self) -> contextlib.AbstractContextManager[object]:
        return _launch_lock()

    def finish(self, results: Sequence[tuple[Any, Array]]) -> None:
        for memory, result in results:
            result[...] = memory

    def download(self, memory: Array, target: Array) -> None:
        target[:] = memory[: target.size]


_device = functools.cache(EmulatedDevice)


class CudaEmulator(Backend):
    """CUDA C++ on the host, to test kernels with no GPU."""

    name: ClassVar[str] = "cuda-emu"

    def devices(self) -> Sequence[Device]:
        compiler = HostCompiler.find("c++", *_FLAGS)
        return [_device(compiler, reverse=False), _device(compiler, reverse=True)]
