"""The NumPy front end: `treadle.jit`, and the NumPy functions that it understands."""

from treadle.ir import Node
from treadle.pipeline import Converter, hook
from treadle.plugins.numpy._functions import (
    _calculus,
    _fourier,
    _linalg,
    _order,
    _polynomials,
    _products,
    _reductions,
    _sized_by_data,
    _statistics,
)
from treadle.plugins.numpy._functions._arranging import (
    _indices,
    _insertions,
    _joins,
    _rearranging,
    _shapes,
)
from treadle.plugins.numpy._functions._elementwise import (
    _bits,
    _complex,
    _pointwise,
    _special,
    _ufuncs,
)

TREADLE_API = 1


# The headings are those of docs/numpy-functions.md.
SECTIONS = {
    "Ufuncs": _ufuncs.CONVERTERS,
    "Other elementwise functions": _pointwise.CONVERTERS,
    "Parts of complex numbers": _complex.CONVERTERS,
    "Bits": _bits.CONVERTERS,
    "Reductions and scans": _reductions.CONVERTERS,
    "Statistics": _statistics.CONVERTERS,
    "Sorting and searching": _order.CONVERTERS,
    "Selections, sets and histograms": _sized_by_data.CONVERTERS,
    "Products": _products.CONVERTERS,
    "Linear algebra": _linalg.CONVERTERS,
    "Differences and interpolation": _calculus.CONVERTERS,
    "Polynomials": _polynomials.CONVERTERS,
    "Fourier transforms": _fourier.CONVERTERS,
    "Shapes": _shapes.CONVERTERS | _rearranging.CONVERTERS,
    "Indices": _indices.CONVERTERS,
    "Joining, splitting and padding": _joins.CONVERTERS | _insertions.CONVERTERS,
    "`scipy.special`": _special.CONVERTERS,
}


@hook
def treadle_ops() -> list[type[Node]]:
    return [_order.Partition]


@hook
def treadle_converters() -> list[Converter]:
    table = {name: function for part in SECTIONS.values() for name, function in part.items()}
    return [Converter("numpy", name, function) for name, function in table.items()]
