"""The scheduler for a matrix product and its epilogue."""

from treadle.pipeline import Scheduler, hook
from treadle.plugins.matmul._scheduler import TiledMatMul

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [TiledMatMul]
