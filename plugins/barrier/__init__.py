"""The passes that insert barriers, and that emulate shuffles on a device that has none."""

from treadle.pipeline import KernelPass, hook
from treadle.plugins.barrier import _insert, _shuffles

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[KernelPass]]:
    return [_shuffles.EmulateShuffles, _insert.InsertBarriers]
