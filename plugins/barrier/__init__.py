"""The passes by which threads meet: barriers, and shuffles where the device has none."""

from treadle.pipeline import KernelPass, hook
from treadle.plugins.barrier._insert import InsertBarriers
from treadle.plugins.barrier._shuffles import EmulateShuffles

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[KernelPass]]:
    return [EmulateShuffles, InsertBarriers]
