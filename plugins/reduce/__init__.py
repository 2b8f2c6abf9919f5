"""Schedulers for reductions, row norms and scans, and passes that let reductions share a loop."""

from treadle.pipeline import GraphPass, Scheduler, hook
from treadle.plugins.reduce import _reduction, _row_norm, _scan, _siblings, _variance

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [_reduction.Reduction, _row_norm.RowNorm, _scan.BlockedScan]


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [_siblings.MergeReductions, _variance.RaiseVariance]
