"""The `reference` backend: NumPy interpreters of both IRs."""

from treadle.pipeline import hook
from treadle.plugins.reference._backend import Reference
from treadle.runtime import Backend

TREADLE_API = 1


@hook
def treadle_backends() -> list[Backend]:
    return [Reference()]
