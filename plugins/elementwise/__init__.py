"""Schedulers for groups with no reduction, scatters, hand-written kernels and any single op."""

from treadle.pipeline import Scheduler, hook
from treadle.plugins.elementwise._elementwise import Elementwise
from treadle.plugins.elementwise._naive import Naive
from treadle.plugins.elementwise._scatter import OrderedScatter
from treadle.plugins.elementwise._written import HandWritten

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [Elementwise, HandWritten, Naive, OrderedScatter]
