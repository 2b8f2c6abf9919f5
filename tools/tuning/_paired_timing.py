"""Time two programs in turn, and say whether one is faster beyond noise."""

import math
import statistics
import time
from collections.abc import Callable

import attrs

MARGIN = 0.97  # a smaller gain comes and goes with where the arrays happen to lie
_FEWEST, _MOST = 12, 500  # pairs of runs
_SECONDS, _LONGEST_SECONDS = 0.25, 2.0  # for a comparison, and for one that noise leaves undecided
_DEVIATIONS = 3


@attrs.frozen
class Result:
    """The median of the candidate's time over the first_guess's, and an upper confidence bound."""

    ratio: float
    bound: float

    @property
    def is_faster(self) -> bool:
        return self.bound < MARGIN

    @property
    def is_undecided(self) -> bool:
        return self.ratio < MARGIN <= self.bound


def compare_times(first_guess: Callable[[], float], candidate: Callable[[], float]) -> Result:
    """Each runs once and gives its seconds. Drift cancels within a pair, and the order flips."""
    ratios: list[float] = []
    start = time.perf_counter()

    def goes_on() -> bool:
        if (count := len(ratios)) < _FEWEST:
            return True
        spent = time.perf_counter() - start
        if count >= _MOST or spent >= _LONGEST_SECONDS:
            return False
        return spent < _SECONDS or _result(ratios).is_undecided

    while goes_on():
        if len(ratios) % 2:
            theirs, ours = first_guess(), candidate()
        else:
            ours, theirs = candidate(), first_guess()
        ratios.append(ours / theirs)
        # It is hopeless. One or two pairs cannot tell, since the system may have paused a run.
        if len(ratios) >= 3 and min(ratios) > 1 + 3 / len(ratios):
            break
    return _result(ratios)


def _result(ratios: list[float]) -> Result:
    """The sign test assumes nothing of the noise: the count below the true median is binomial."""
    count = len(ratios)
    rank = min(count, math.ceil((count + _DEVIATIONS * math.sqrt(count)) / 2))
    return Result(statistics.median(ratios), sorted(ratios)[rank - 1])
