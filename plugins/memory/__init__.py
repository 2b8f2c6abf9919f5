"""Memory planning."""

from treadle.pipeline import PlanPass, hook
from treadle.plugins.memory._prepared import LimitPrepared
from treadle.plugins.memory._reuse import PlanMemory

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[PlanPass]]:
    return [LimitPrepared, PlanMemory]
