"""CUDA devices, and architectures that can be compiled for with no GPU present."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from treadle import BackendError
from treadle.ir import Array
from treadle.plugins.cuda import _nvrtc
from treadle.plugins.cuda._arrays import adapter_for, typed
from treadle.plugins.cuda._launch import CudaMachine
from treadle.runtime import Adapter, Backend, Device

_WITHOUT_GPU = "sm_80"
_FORKED = "CUDA cannot be used after a fork; start processes with 'spawn'"


class CudaDevice(CudaMachine):
    """A GPU or, with no `ordinal`, an architecture that can only be built for."""

    def __init__(
        self, architecture: str, ordinal: int | None = None, description: str = ""
    ) -> None:
        self.architecture, self._ordinal, self._pid = architecture, ordinal, os.getpid()
        self.name = f"cuda:{architecture if ordinal is None else ordinal}"
        self.description = f"{description} ({architecture})" if description else architecture

    def toolchain(self) -> str:
        return " ".join(("nvrtc", _nvrtc.version(), self.architecture, *_nvrtc.OPTIONS))

    def build(self, source: str) -> bytes:
        return _nvrtc.compile_cubin(source, self.architecture)

    def require_hardware(self) -> None:
        if self._ordinal is None:
            present = ", ".join(device.description for device in _gpus())
            raise BackendError(f"no GPU here is {self.architecture}; there is {present}")
        self._refuse_forks()

    def _refuse_forks(self) -> None:
        if os.getpid() != self._pid:
            raise BackendError(_FORKED)

    @contextlib.contextmanager
    def _current(self, action: str) -> Iterator[Any]:
        self._refuse_forks()
        cupy = _nvrtc.cupy()
        try:
            with cupy.cuda.Device(self._ordinal):
                yield cupy
        except RuntimeError as error:
            raise BackendError(f"{self.name} failed to {action}: {error}") from None

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[Any]:
        with self._current("load a module") as cupy:
            # It is unloaded with its last function, while CuPy keeps a `RawModule` for ever.
            module = cupy.cuda.Module()
            module.load(binary)
            return [module.get_function(name) for name in names]

    def allocate(self, nbytes: int) -> Any:
        with self._current("allocate") as cupy:
            return cupy.empty(max(nbytes, 1), np.uint8)

    def mirror(self, array: Array, *, filled: bool) -> Any:
        with self._current("copy an array") as cupy:
            return cupy.asarray(array) if filled else cupy.empty(array.shape, array.dtype)

    def launching(self) -> contextlib.AbstractContextManager[object]:
        return self._current("launch a kernel")

    def finish(self, results: Sequence[tuple[Any, Array]]) -> None:
        with self._current("finish") as cupy:
            cupy.cuda.get_current_stream().synchronize()
            for memory, array in results:
                if array.size:
                    memory.get(out=array)

    def download(self, memory: Any, target: Array) -> None:
        with self._current("copy an array"):
            memory[: target.size].get(out=target)

    def expose(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return typed(memory, shape, dtype)


@functools.cache
def _gpus() -> list[CudaDevice]:
    runtime = _nvrtc.cupy().cuda.runtime
    try:
        found = [runtime.getDeviceProperties(k) for k in range(runtime.getDeviceCount())]
        problem = "the driver lists none"
    except RuntimeError as error:
        found, problem = [], str(error).split(":")[0]
    if problem == "cudaErrorInitializationError":  # another library may have started CUDA
        raise BackendError(f"CUDA does not start ({problem}). The usual cause: {_FORKED}")
    if not found:
        raise BackendError(
            f"no CUDA GPU is available ({problem}). Running needs an NVIDIA GPU and its driver;"
            " lower() gives source and cubins without one."
        )
    return [
        CudaDevice(f"sm_{p['major']}{p['minor']}", k, p["name"].decode())
        for k, p in enumerate(found)
    ]


class Cuda(Backend):
    """CUDA C++ through NVRTC and CuPy."""

    name: ClassVar[str] = "cuda"

    def devices(self) -> Sequence[Device]:
        return _gpus()

    def adapter(self, kind: type) -> Adapter | None:
        return adapter_for(kind, self.devices)

    def device(self, selector: str | None) -> Device:
        try:
            return super().device(selector)
        except BackendError:
            if selector is None or re.fullmatch(r"sm_\d+[a-z]?", selector):
                return CudaDevice(selector or _WITHOUT_GPU)
            raise
