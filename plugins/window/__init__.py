"""The scheduler for pooling and depthwise convolutions."""

from treadle.pipeline import Scheduler, hook
from treadle.plugins.window import _scheduler

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [_scheduler.SlidingWindow]
