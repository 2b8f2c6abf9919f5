"""Schedulers for matrix products, convolutions and Fourier transforms, with their epilogues."""

from treadle.pipeline import Scheduler, hook
from treadle.plugins.matmul import _convolution, _mma, _scheduler, _winograd
from treadle.plugins.matmul._fourier import _scheduler as _fourier_scheduler

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [
        _fourier_scheduler.FastFourier,
        _convolution.ImplicitGemm,
        _mma.MmaMatMul,
        _scheduler.TiledMatMul,
        _winograd.Winograd,
    ]
