"""Decomposition and fusion."""

from treadle.pipeline import GraphPass, hook
from treadle.plugins.fuse._fuse import Decompose, Fuse

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [Decompose, Fuse]
