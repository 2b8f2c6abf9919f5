"""Memory planning."""

from treadle.pipeline import PlanPass, hook
from treadle.plugins.memory import _prepared, _reuse

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[PlanPass]]:
    return [_prepared.LimitPrepared, _reuse.PlanMemory]
