"""The `cpu` backend: C through the system's compiler."""

from treadle.pipeline import hook
from treadle.plugins.cpu import _backend
from treadle.runtime import Backend

TREADLE_API = 1


@hook
def treadle_backends() -> list[Backend]:
    return [_backend.Cpu()]
