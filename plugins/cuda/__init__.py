"""The `cuda` backend, where NVRTC builds and CuPy launches, and its emulator `cuda-emu`."""

from treadle.pipeline import hook
from treadle.plugins.cuda._backend import Cuda
from treadle.plugins.cuda._emulator import CudaEmulator
from treadle.runtime import Backend

TREADLE_API = 1


@hook
def treadle_backends() -> list[Backend]:
    return [Cuda(), CudaEmulator()]
