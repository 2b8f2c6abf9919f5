"""Decomposition and fusion."""

from treadle.pipeline import GraphPass, hook
from treadle.plugins.fuse import _fuse

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [_fuse.Decompose, _fuse.Fuse]
