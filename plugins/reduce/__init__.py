"""Schedulers for reductions and row norms."""

from treadle.pipeline import Scheduler, hook
from treadle.plugins.reduce._reduction import Reduction
from treadle.plugins.reduce._row_norm import RowNorm

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [Reduction, RowNorm]
