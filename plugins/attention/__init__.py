"""Find attention in a graph, and run it as one kernel."""

from treadle.pipeline import GraphPass, Scheduler, hook
from treadle.plugins.attention._raise import RaiseAttention
from treadle.plugins.attention._scheduler import TiledAttention

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [RaiseAttention]


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [TiledAttention]
