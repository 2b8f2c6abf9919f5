"""Elementary functions as arithmetic that vectorises."""

from treadle.pipeline import KernelPass, hook
from treadle.plugins.elementary import _expand

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[KernelPass]]:
    return [_expand.ExpandElementary]
