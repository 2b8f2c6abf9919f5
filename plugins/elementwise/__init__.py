"""Schedulers for groups with no reduction, scatters, hand-written kernels and any single op."""

from treadle.pipeline import Scheduler, hook
from treadle.plugins.elementwise import _elementwise, _interleave, _naive, _scatter, _written

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [
        _elementwise.Elementwise,
        _written.HandWritten,
        _naive.Naive,
        _scatter.OrderedScatter,
        _interleave.Interleaved,
    ]
