"""Schedulers for reductions, norms, scans, masks, sorts and searches, and passes on reductions."""

from treadle.pipeline import GraphPass, Scheduler, hook
from treadle.plugins.reduce import (
    _packing,
    _reduction,
    _row_norm,
    _scan,
    _searching,
    _siblings,
    _sorting_network,
    _variance,
)

TREADLE_API = 1


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [
        _packing.Packing,
        _reduction.Reduction,
        _row_norm.RowNorm,
        _scan.BlockedScan,
        _searching.Searching,
        _sorting_network.SortingNetwork,
    ]


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [_siblings.MergeReductions, _variance.RaiseVariance]
