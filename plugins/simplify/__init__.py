"""Constant folding, common subexpressions and exact identities."""

from treadle.pipeline import GraphPass, hook
from treadle.plugins.simplify import _simplify

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [_simplify.Simplify]
