"""Schedulers for reductions, norms, scans and masks, and passes that merge reductions."""

from treadle.pipeline import GraphPass, Scheduler, hook
from treadle.plugins.reduce import _packing, _reduction, _row_norm, _scan, _siblings, _variance

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [_packing.Packing, _reduction.Reduction, _row_norm.RowNorm, _scan.BlockedScan]


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [_siblings.MergeReductions, _variance.RaiseVariance]
