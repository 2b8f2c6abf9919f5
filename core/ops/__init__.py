"""The standard ops and reducers, and functions that build graphs from them."""

from treadle.ops._attention import Attention
from treadle.ops._checks import check
from treadle.ops._composites import Concat, MatMul, Softmax, Standardise, concatenate, matmul
from treadle.ops._convolution import Convolution, convolve, convolve_transposed
from treadle.ops._einsum import einsum
from treadle.ops._elementwise import (
    arange,
    bitcast,
    cast,
    constant,
    diagonal_numbers,
    elementwise,
    integer_power,
    size_value,
)
from treadle.ops._indexing import pad, put_along_axis, put_points, take_along_axis, take_points
from treadle.ops._ranking import top_k
from treadle.ops._reducers import ArgExtreme, Fold, LogSumExp, Together, Welford
from treadle.ops._reductions import mean, reduce, scan, variance
from treadle.ops._views import (
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    flip,
    normalise_axes,
    normalise_axis,
    reshape,
    slice_axis,
    squeeze,
    take_one,
    tile,
    transpose,
    view,
)
from treadle.ops._windows import Window, slide

__all__ = [
    "ArgExtreme",
    "Attention",
    "Concat",
    "Convolution",
    "Fold",
    "LogSumExp",
    "MatMul",
    "Softmax",
    "Standardise",
    "Together",
    "Welford",
    "Window",
    "arange",
    "bitcast",
    "broadcast_shapes",
    "broadcast_to",
    "cast",
    "check",
    "concatenate",
    "constant",
    "convolve",
    "convolve_transposed",
    "diagonal_numbers",
    "einsum",
    "elementwise",
    "expand_dims",
    "flip",
    "integer_power",
    "matmul",
    "mean",
    "normalise_axes",
    "normalise_axis",
    "pad",
    "put_along_axis",
    "put_points",
    "reduce",
    "reshape",
    "scan",
    "size_value",
    "slice_axis",
    "slide",
    "squeeze",
    "take_along_axis",
    "take_one",
    "take_points",
    "tile",
    "top_k",
    "transpose",
    "variance",
    "view",
]
