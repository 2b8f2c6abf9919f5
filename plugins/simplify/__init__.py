"""Constant folding, common subexpressions, exact identities, and the clean-up of regions."""

from treadle.pipeline import GraphPass, hook
from treadle.plugins.simplify import _regions, _simplify

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [_simplify.Simplify, _regions.SimplifyRegions]
