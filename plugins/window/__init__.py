"""The schedulers for pools, and for convolutions that do not run as matrix products."""

from treadle.pipeline import Scheduler, hook
from treadle.plugins.window import _scheduler
from treadle.plugins.window._direct import _scheduler as _direct_scheduler

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [_direct_scheduler.DirectConvolution, _scheduler.SlidingWindow]
