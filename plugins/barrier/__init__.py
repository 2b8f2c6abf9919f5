"""The pass that inserts barriers for every backend."""

from treadle.pipeline import KernelPass, hook
from treadle.plugins.barrier._insert import InsertBarriers

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[KernelPass]]:
    return [InsertBarriers]
