"""The `cuda` backend, where NVRTC builds and CuPy launches, and its emulator `cuda-emu`."""

from treadle.pipeline import hook
from treadle.plugins.cuda import _backend, _emulator
from treadle.runtime import Backend

TREADLE_API = 1


@hook
def treadle_backends() -> list[Backend]:
    return [_backend.Cuda(), _emulator.CudaEmulator()]
