"""Find attention in a graph, and run it as one kernel."""

from treadle.pipeline import GraphPass, Scheduler, hook
from treadle.plugins.attention import _raise, _scheduler

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [_raise.RaiseAttention]


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [_scheduler.TiledAttention]
