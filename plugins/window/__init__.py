"""The scheduler for pooling and depthwise convolutions."""

from treadle.pipeline import Scheduler, hook
from treadle.plugins.window._scheduler import SlidingWindow

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [SlidingWindow]
