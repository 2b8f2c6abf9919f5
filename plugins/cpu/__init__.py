"""The `cpu` backend: C through the system's compiler."""

from treadle.pipeline import hook
from treadle.plugins.cpu._backend import Cpu
from treadle.runtime import Backend

TREADLE_API = 1


@hook
def treadle_backends() -> list[Backend]:
    return [Cpu()]
