"""The `cuda` backend: NVRTC builds and CuPy launches."""

from treadle.pipeline import hook
from treadle.plugins.cuda._backend import Cuda
from treadle.runtime import Backend

TREADLE_API = 1


@hook
def treadle_backends() -> list[Backend]:
    return [Cuda()]
