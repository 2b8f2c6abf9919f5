"""Passes on loops, and the scheduler that makes one kernel of a region."""

from treadle.pipeline import GraphPass, KernelPass, Scheduler, hook
from treadle.plugins.loops import _prefetch, _registers, _unroll, _vectorize
from treadle.plugins.loops._raising import _pass
from treadle.plugins.loops._sequential import _scheduler

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[GraphPass | KernelPass]]:
    return [
        _pass.RaiseLoops,
        _prefetch.PrefetchRows,
        _registers.PromoteRegisters,
        _unroll.UnrollLoops,
        _vectorize.VectorizeLoops,
    ]


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [_scheduler.Sequential]
