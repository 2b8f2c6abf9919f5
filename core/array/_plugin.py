"""Registers the NumPy functions that `jit` understands, the way any plugin registers its own."""

from treadle.array import _reductions, _shapes, _ufuncs
from treadle.pipeline import Converter, hook

TREADLE_API = 1


@hook
def treadle_converters() -> list[Converter]:
    table = _ufuncs.CONVERTERS | _reductions.CONVERTERS | _shapes.CONVERTERS
    return [Converter("numpy", name, function) for name, function in table.items()]
