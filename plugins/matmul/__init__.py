"""Schedulers for matrix products and convolutions, with their epilogues."""

from treadle.pipeline import Scheduler, hook
from treadle.plugins.matmul import _convolution, _mma, _scheduler, _winograd

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [_convolution.ImplicitGemm, _mma.MmaMatMul, _scheduler.TiledMatMul, _winograd.Winograd]
