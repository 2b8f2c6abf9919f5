"""Schedulers for reductions, row norms and scans, and passes that let reductions share a loop."""

from treadle.pipeline import GraphPass, Scheduler, hook
from treadle.plugins.reduce._reduction import Reduction
from treadle.plugins.reduce._row_norm import RowNorm
from treadle.plugins.reduce._scan import BlockedScan
from treadle.plugins.reduce._siblings import MergeReductions
from treadle.plugins.reduce._variance import RaiseVariance

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [Reduction, RowNorm, BlockedScan]


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [MergeReductions, RaiseVariance]
