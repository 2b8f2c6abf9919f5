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
_OLDEST_IN_CUDA_12 = 50
_FORKED = "CUDA cannot be used after a fork; start processes with 'spawn'"


def _flat_bytes(array: Array) -> Array:
    """CuPy copies these as they are. For rank 0 it compiles a kernel, and loses a zero's sign."""
    return array.reshape(-1).view(np.uint8)


class CudaDevice(CudaMachine):
    """A GPU or, with no `ordinal`, an architecture that can only be built for."""

    def __init__(
        self, architecture: str, ordinal: int | None = None, description: str = ""
    ) -> None:
        self.architecture, self._ordinal, self._pid = architecture, ordinal, os.getpid()
        self.name = f"cuda:{architecture if ordinal is None else ordinal}"
        self.description = f"{description} ({architecture})" if description else architecture

    def toolchain(self) -> str:
        return " ".join(("NVRTC", _nvrtc.version(), self.architecture, *_nvrtc.OPTIONS))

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
            if filled and array.size:
                return cupy.asarray(_flat_bytes(array))
            return cupy.empty(max(array.nbytes, 1), np.uint8)

    def launching(self) -> contextlib.AbstractContextManager[object]:
        return self._current("launch a kernel")

    def finish(self, results: Sequence[tuple[Any, Array]]) -> None:
        with self._current("finish") as cupy:
            cupy.cuda.get_current_stream().synchronize()
            for memory, array in results:
                if array.size:
                    memory[: array.nbytes].get(out=_flat_bytes(array))

    def download(self, memory: Any, target: Array) -> None:
        with self._current("copy an array"):
            memory[: target.size].get(out=target)

    def expose(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return typed(memory, shape, dtype)


def _release(number: int) -> str:
    """CUDA numbers its release 12.4 as 12040."""
    return f"{number // 1000}.{number % 1000 // 10}"


def _absence(problem: str) -> BackendError:
    """Why no GPU is listed, given the name of CUDA's error."""
    if problem == "cudaErrorInitializationError":  # another library may have started CUDA
        return BackendError(f"CUDA does not start ({problem}). The usual cause: {_FORKED}")
    cuda = _nvrtc.cupy().cuda
    # A missing driver gives the same error as an old one, but its version is zero.
    if problem == "cudaErrorInsufficientDriver" and (driver := cuda.runtime.driverGetVersion()):
        needed = cuda.driver.get_build_version() // 1000
        alternative = f", or {_nvrtc.INSTALL_12}" if driver // 1000 == 12 else ""
        return BackendError(
            f"the NVIDIA driver is too old: it runs CUDA {_release(driver)}, and this CuPy needs"
            f" CUDA {needed}. Update the driver{alternative}"
        )
    return BackendError(
        f"no CUDA GPU is available ({problem}). Running needs an NVIDIA GPU and its driver;"
        " lower() gives source and cubins without one."
    )


@functools.cache
def _cards() -> list[CudaDevice]:
    """Every GPU, in CUDA's order."""
    runtime = _nvrtc.cupy().cuda.runtime
    try:
        found = [runtime.getDeviceProperties(k) for k in range(runtime.getDeviceCount())]
    except RuntimeError as error:
        raise _absence(str(error).split(":")[0]) from None
    if not found:
        raise _absence("the driver lists none")
    return [
        CudaDevice(f"sm_{p['major']}{p['minor']}", k, p["name"].decode())
        for k, p in enumerate(found)
    ]


def _obstacle(card: CudaDevice) -> str | None:
    """Why NVRTC cannot build for a GPU."""
    known = _nvrtc.capabilities()
    if card.capability in known:
        return None
    problem = f"NVRTC {_nvrtc.version()} cannot build for {card.name}, {card.description}."
    if card.capability > min(known):
        return f"{problem} Upgrade NVRTC."
    if card.capability >= _OLDEST_IN_CUDA_12:
        return f"{problem} For a GPU older than sm_{min(known)}, {_nvrtc.INSTALL_12}"
    return f"{problem} The GPU is too old."


def _gpus() -> list[CudaDevice]:
    """The GPUs that kernels can be built for."""
    if usable := [card for card in _cards() if not _obstacle(card)]:
        return usable
    raise BackendError("\n".join(filter(None, map(_obstacle, _cards()))))


def _gpu(ordinal: int) -> CudaDevice:
    """The GPU that CUDA, CuPy and torch know by this number."""
    cards = _cards()
    if ordinal >= len(cards):
        listed = "".join(f"\n  {card.name}  {card.description}" for card in cards)
        raise BackendError(f"backend 'cuda' has no device '{ordinal}'. It has:{listed}")
    if obstacle := _obstacle(cards[ordinal]):
        raise BackendError(obstacle)
    return cards[ordinal]


class Cuda(Backend):
    """CUDA C++ through NVRTC and CuPy."""

    name: ClassVar[str] = "cuda"

    def devices(self) -> Sequence[Device]:
        return _gpus()

    def adapter(self, kind: type) -> Adapter | None:
        return adapter_for(kind, _gpu)

    def device(self, selector: str | None) -> Device:
        if selector and selector.isdecimal():
            return _gpu(int(selector))
        try:
            return super().device(selector)
        except BackendError:
            if selector is None or re.fullmatch(r"sm_\d+[a-z]?", selector):
                return CudaDevice(selector or _WITHOUT_GPU)
            raise
