"""Kernel passes that carry out what a schedule asked of its loops."""

from treadle.pipeline import KernelPass, hook
from treadle.plugins.loops import _prefetch, _registers, _unroll, _vectorize

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[KernelPass]]:
    return [
        _prefetch.PrefetchRows,
        _registers.PromoteRegisters,
        _unroll.UnrollLoops,
        _vectorize.VectorizeLoops,
    ]
