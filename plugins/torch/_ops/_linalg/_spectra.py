"""Singular values, eigenvalues, and the matrix functions that `torch.linalg` has.

Singular vectors and eigenvectors are left to torch. Their signs are arbitrary, and NumPy's LAPACK
need not choose them as torch's does.
"""

import math
from typing import Any

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Op, Value, maximum
from treadle.ops import add, divide, elementwise, less, multiply, where
from treadle.plugins.torch._ops._formulas import Table, scaled, total, typed
from treadle.plugins.torch._ops._linalg._stacks import LARGEST_ORDER
from treadle.plugins.torch._steps import Call

converts = Table()
# Up to these norms, the first term that `_taylor` omits is below the rounding error.
_TAYLOR_NORMS = {DType.FLOAT32: 2.0, DType.FLOAT64: 0.75}
_BLOCK = 4  # the series has this many blocks of this many terms, and then one more term


def _lapack(call: Call, a: Value, routine: str, **options: Any) -> ops.Lapack:
    if not call.on_cpu or a.dtype.real.itemsize < 4:
        raise UnsupportedError("it needs CPU tensors of at least 32 bits")
    return ops.Lapack((a,), routine, options)


def _refuse_vectors(call: Call, *positions: int) -> None:
    """Tracing asks for the vectors even if only the values are wanted."""
    if any(k not in call.unused for k in positions):
        raise UnsupportedError("its vectors could have other signs than in eager mode")


@converts("_linalg_svd")
def _singular_values(
    call: Call, a: Value, full_matrices: bool, compute_uv: bool, driver: str | None
) -> list[Value | None]:
    _refuse_vectors(call, 0, 2)
    return [None, _lapack(call, a, "svd", compute_uv=False).output(), None]


@converts("_linalg_eigh")
def _eigenvalues(call: Call, a: Value, triangle: str, compute_v: bool) -> list[Value | None]:
    _refuse_vectors(call, 1)
    return [_lapack(call, a, "eigvalsh", UPLO=triangle.upper()).output(), None]


def _largest(x: Value) -> Value:
    return ops.reduce(ops.Fold(Op.MAX), x, [-1], keepdims=True)


@converts("linalg_pinv.atol_rtol_tensor")
def _pseudoinverse(
    call: Call, a: Value, atol: Value | None, rtol: Value | None, hermitian: bool
) -> Value:
    if 0 in a.shape:
        return ops.swap_axes(a)
    if hermitian:
        node = _lapack(call, a, "eigh")
        values, left, right = node.output(0), node.output(1), node.output(1)
    else:
        node = _lapack(call, a, "svd", full_matrices=False)
        values, left, right = node.output(1), node.output(0), ops.swap_axes(node.output(2))
    sizes, dtype = elementwise(Op.ABS, values), values.dtype
    atol = ops.cast(atol, dtype) if atol else typed(0, dtype)
    if not rtol:
        noise = scaled(typed(maximum(*a.shape[-2:]), dtype), float(np.finfo(dtype.numpy).eps))
        rtol = where(less(0, atol), 0, noise)
    atol, rtol = (ops.expand_dims(ops.cast(x, dtype), [-1]) for x in (atol, rtol))
    cutoff = elementwise(Op.MAX, atol, multiply(rtol, _largest(sizes)))
    inverses = ops.expand_dims(where(less(cutoff, sizes), divide(1, values), 0), [-2])
    return ops.matmul(multiply(right, inverses), ops.swap_axes(left))


def _taylor(a: Value) -> Value:
    """The exponential series in six products, by the method of Paterson and Stockmeyer."""
    powers = [ops.cast(ops.equal(ops.diagonal_numbers(a.shape), 0), a.dtype), a]
    while len(powers) <= _BLOCK:
        powers.append(ops.matmul(powers[-1], a))
    series = multiply(powers[_BLOCK], 1 / math.factorial(_BLOCK**2))
    for first in reversed(range(0, _BLOCK**2, _BLOCK)):
        for k in reversed(range(_BLOCK)):
            series = add(series, multiply(powers[k], 1 / math.factorial(first + k)))
        series = ops.matmul(series, powers[_BLOCK]) if first else series
    return series


@converts("linalg_matrix_exp")
def _exponential(call: Call, a: Value) -> Value:
    """Each matrix is halved until the series serves, and its result is squared as many times."""
    a = ops.widen(a)
    if 0 in a.shape or a.shape[-1] == 1:
        return elementwise(Op.EXP, a)
    norms = _largest(total(elementwise(Op.ABS, a), [-2], keepdims=True))
    is_finite = less(norms, math.inf)
    excess = elementwise(Op.MAX, divide(where(is_finite, norms, 0), _TAYLOR_NORMS[a.dtype]), 1)
    halvings = elementwise(Op.CEIL, elementwise(Op.LOG2, excess))
    most = ops.reduce(ops.Fold(Op.MAX), ops.cast(halvings, DType.INT64), range(len(a.shape)))

    # Each squaring doubles the rounding error. For small matrices, more digits cost little.
    if call.on_cpu and isinstance(a.shape[-1], int) and a.shape[-1] <= LARGEST_ORDER:
        a, halvings = ops.cast(a, DType.FLOAT64), ops.cast(halvings, DType.FLOAT64)

    def square(trip: Index, x: Value) -> list[Value]:
        return [where(less(typed(trip, a.dtype), halvings), ops.matmul(x, x), x)]

    small = _taylor(multiply(a, elementwise(Op.EXP2, elementwise(Op.NEG, halvings))))
    return where(is_finite, ops.loop(square, [small], trips=ops.run_time_size(most))[0], math.nan)
