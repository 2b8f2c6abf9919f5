"""Registers the standard composite ops, the way any plugin registers its own."""

from treadle.ir import Node
from treadle.ops._attention import Attention
from treadle.ops._composites import Concat, MatMul, Softmax, Standardise
from treadle.ops._fourier._short import Fourier
from treadle.ops._images._convolution import Convolution
from treadle.ops._images._gradients import TransposedConvolution, WeightGradient
from treadle.ops._linalg._lapack import Lapack
from treadle.ops._selecting._compress import Compress
from treadle.ops._selecting._searching import BinarySearch
from treadle.ops._selecting._sorting import OrderStatistics, Sort
from treadle.pipeline import hook

TREADLE_API = 1


@hook
def treadle_ops() -> list[type[Node]]:
    return [
        Attention,
        BinarySearch,
        Compress,
        Concat,
        Convolution,
        Fourier,
        Lapack,
        MatMul,
        OrderStatistics,
        Softmax,
        Sort,
        Standardise,
        TransposedConvolution,
        WeightGradient,
    ]
