"""Time two programs in turn, and say whether one is faster beyond noise."""

import math
import statistics
import time
from collections.abc import Callable

import attrs

MARGIN = 0.97  # a smaller gain comes and goes with where the arrays happen to lie
_FEWEST, _MOST, _SECONDS = 12, 500, 0.25  # pairs of runs, and the time for more than the fewest
_DEVIATIONS = 3


@attrs.frozen
class Result:
    """The median of the challenger's time over the holder's, and an upper confidence bound."""

    ratio: float
    bound: float

    @property
    def is_faster(self) -> bool:
        return self.bound < MARGIN


def race(holder: Callable[[], float], challenger: Callable[[], float]) -> Result:
    """Each runs once and gives its seconds. Drift cancels within a pair, and the order flips."""
    ratios: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(ratios) < _FEWEST or (len(ratios) < _MOST and time.perf_counter() < deadline):
        if len(ratios) % 2:
            theirs, ours = holder(), challenger()
        else:
            ours, theirs = challenger(), holder()
        ratios.append(ours / theirs)
        # It is hopeless. One or two pairs cannot tell, since the system may have paused a run.
        if len(ratios) >= 3 and min(ratios) > 1 + 3 / len(ratios):
            break
    # The sign test assumes nothing about the noise: how many ratios fall below the true median
    # is binomial.
    count = len(ratios)
    rank = min(count, math.ceil((count + _DEVIATIONS * math.sqrt(count)) / 2))
    return Result(statistics.median(ratios), sorted(ratios)[rank - 1])
