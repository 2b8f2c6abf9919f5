"""The `opencl` backend."""

from treadle.pipeline import hook
from treadle.plugins.opencl import _backend
from treadle.runtime import Backend

TREADLE_API = 1


@hook
def treadle_backends() -> list[Backend]:
    return [_backend.OpenCL()]
