"""Schedulers for matrix products and convolutions, with their epilogues."""

from treadle.pipeline import Scheduler, hook
from treadle.plugins.matmul._convolution import ImplicitGemm
from treadle.plugins.matmul._mma import MmaMatMul
from treadle.plugins.matmul._scheduler import TiledMatMul
from treadle.plugins.matmul._winograd import Winograd

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [ImplicitGemm, MmaMatMul, TiledMatMul, Winograd]
