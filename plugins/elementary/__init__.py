"""Elementary functions as arithmetic that vectorises."""

from treadle.pipeline import KernelPass, hook
from treadle.plugins.elementary._expand import ExpandElementary

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[KernelPass]]:
    return [ExpandElementary]
