"""Registers the NumPy functions that `jit` understands, the way any plugin registers its own."""

from treadle.array import (
    _calculus,
    _joins,
    _order,
    _pointwise,
    _products,
    _rearranging,
    _reductions,
    _shapes,
    _special,
    _statistics,
    _ufuncs,
)
from treadle.pipeline import Converter, hook

TREADLE_API = 1


# The headings are those of docs/numpy-functions.md.
SECTIONS = {
    "Ufuncs": _ufuncs.CONVERTERS,
    "Other elementwise functions": _pointwise.CONVERTERS,
    "Reductions and scans": _reductions.CONVERTERS,
    "Statistics": _statistics.CONVERTERS,
    "Sorting": _order.CONVERTERS,
    "Products": _products.CONVERTERS,
    "Differences and interpolation": _calculus.CONVERTERS,
    "Shapes": _shapes.CONVERTERS | _rearranging.CONVERTERS,
    "Joining, splitting and padding": _joins.CONVERTERS,
    "`scipy.special`": _special.CONVERTERS,
}


@hook
def treadle_converters() -> list[Converter]:
    table = {name: function for part in SECTIONS.values() for name, function in part.items()}
    return [Converter("numpy", name, function) for name, function in table.items()]
