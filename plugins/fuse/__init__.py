"""Decomposition and fusion."""

from treadle.ir import Node
from treadle.pipeline import GraphPass, hook
from treadle.plugins.fuse import _fuse, _host_sorts, _joins

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [_fuse.Decompose, _fuse.Fuse, _host_sorts.HostSorts]


@hook
def treadle_ops() -> list[type[Node]]:
    return [_host_sorts.HostSort, _joins.HostJoin]
