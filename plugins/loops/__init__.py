"""Kernel passes that carry out what a schedule asked of its loops."""

from treadle.pipeline import KernelPass, hook
from treadle.plugins.loops._prefetch import PrefetchRows
from treadle.plugins.loops._registers import PromoteRegisters
from treadle.plugins.loops._unroll import UnrollLoops
from treadle.plugins.loops._vectorize import VectorizeLoops

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[KernelPass]]:
    return [PrefetchRows, PromoteRegisters, UnrollLoops, VectorizeLoops]
