"""The `reference` backend: NumPy interpreters of both IRs."""

from treadle.pipeline import hook
from treadle.plugins.reference import _backend
from treadle.runtime import Backend

TREADLE_API = 1


@hook
def treadle_backends() -> list[Backend]:
    return [_backend.Reference()]
