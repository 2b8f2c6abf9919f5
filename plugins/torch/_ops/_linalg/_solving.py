"""ATen's LU and Cholesky factorisations, and the solutions, inverses and determinants from them.

Where the graph reads only the answer, `treadle.ops` gives it for any order, as it does for NumPy.
The factors and the `info` codes, which gradients read, are compiled only for small matrices.
"""

from collections.abc import Sequence

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Op, Value, minimum
from treadle.ops import add, elementwise, equal, less, subtract, where
from treadle.plugins.torch._ops._formulas import Table, filled, require
from treadle.plugins.torch._ops._linalg import _elimination
from treadle.plugins.torch._ops._linalg._stacks import (
    batch_of,
    diagonal,
    identity,
    numbers,
    require_small,
    stacked,
    stacked_vectors,
    transposed,
    unstacked,
    unstacked_vectors,
)
from treadle.plugins.torch._steps import Call

converts = Table()
_SINGULAR, _NOT_DEFINITE = "the matrix is singular", "the matrix is not positive-definite"


def _needs_only(call: Call, count: int, *operands: Value) -> bool:
    """Whether only the first `count` results are read, and `treadle.ops` can give them."""
    are_fit = all(0 not in x.shape and x.dtype.real.itemsize >= 4 for x in operands)
    return call.on_cpu and are_fit and all(k in call.unused for k in range(count, len(call.dtypes)))


def _failing(results: Sequence[Value], info: Value, message: str) -> list[Value]:
    holds = ops.reduce(ops.Fold(Op.AND), equal(ops.reshape(info, [info.type.size]), 0), [0])
    return [ops.check(x, holds, message, error=np.linalg.LinAlgError) for x in results]


class _Factored:
    """The LU factorisation of an op's first argument."""

    def __init__(self, call: Call, a: Value) -> None:
        require_small(call, a)
        self._batch = a.shape[:-2]
        self._factors, self._pivots = _elimination.lu(stacked(a, self._batch))
        self.factors = unstacked(self._factors, self._batch)
        self.pivots = unstacked_vectors(add(self._pivots, 1), self._batch)
        info = _elimination.first_failure(equal(diagonal(self._factors), 0))
        self.info = ops.reshape(info, self._batch)

    def signed_diagonal(self) -> Value:
        """Numbers whose product along the last axis is the determinant."""
        entries, stays = diagonal(self._factors), equal(self._pivots, numbers(self._pivots, 0))
        return unstacked_vectors(where(stays, entries, elementwise(Op.NEG, entries)), self._batch)

    def results(self, *results: Value, check_errors: bool) -> list[Value]:
        """The given ones, and then `info`."""
        given = [*results, self.info]
        return _failing(given, self.info, _SINGULAR) if check_errors else given


def _require_pivoting(pivot: bool) -> None:
    if not pivot:
        raise UnsupportedError("it needs pivot=True")


@converts("linalg_lu_factor_ex")
def _lu_factor(call: Call, a: Value, pivot: bool, check_errors: bool) -> list[Value]:
    _require_pivoting(pivot)
    lu = _Factored(call, a)
    return lu.results(lu.factors, lu.pivots, check_errors=check_errors)


def _from_zero(pivots: Value, height: Index) -> Value:
    pivots = subtract(ops.cast(pivots, DType.INT64), 1)
    inside = ops.bitwise_and(ops.less_equal(0, pivots), less(pivots, ops.size_value(height)))
    return require(pivots, inside, "the pivots must be from 1 to the number of rows")


@converts("lu_unpack")
def _lu_unpack(
    call: Call, factors: Value, pivots: Value, with_factors: bool = True, with_pivots: bool = True
) -> list[Value]:
    *batch, height, width = factors.shape
    exchange = lower = upper = filled([0], 0, factors.dtype)
    if with_pivots:
        places = stacked_vectors(_from_zero(pivots, height), batch)
        places = transposed(_elimination.permutation(places, height))
        exchange = unstacked(equal(numbers(transposed(places), 0), places), batch)
    if with_factors:
        lower = ops.view(factors, [*batch, height, minimum(height, width)], lambda at: at)
        upper = ops.view(factors, [*batch, minimum(height, width), width], lambda at: at)
        lower = where(equal(ops.diagonal_numbers(lower.shape), 0), 1, lower)
        lower, upper = ops.triangle(lower, upper=False), ops.triangle(upper, upper=True)
    return [exchange, lower, upper]


@converts("linalg_lu")
def _lu(call: Call, a: Value, pivot: bool) -> list[Value]:
    _require_pivoting(pivot)
    lu = _Factored(call, a)
    return _lu_unpack(call, lu.factors, lu.pivots)


@converts("linalg_lu_solve")
def _lu_solve(
    call: Call, factors: Value, pivots: Value, b: Value, left: bool = True, adjoint: bool = False
) -> Value:
    if not left:
        return ops.swap_axes(_lu_solve(call, factors, pivots, ops.swap_axes(b), True, not adjoint))
    require_small(call, factors)
    batch = batch_of(factors, b)
    pivots = stacked_vectors(_from_zero(pivots, factors.shape[-1]), batch)
    x = _elimination.lu_solve(stacked(factors, batch), pivots, stacked(b, batch), transpose=adjoint)
    return unstacked(x, batch)


@converts("_linalg_solve_ex")
def _solve(call: Call, a: Value, b: Value, left: bool, check_errors: bool) -> list[Value | None]:
    are_vectors = len(b.shape) == 1 or (
        len(b.shape) == len(a.shape) - 1 and len(call.shapes[0]) == len(b.shape)
    )
    b = ops.expand_dims(b, [-1]) if are_vectors else b
    rest: Sequence[Value | None]
    if check_errors and _needs_only(call, 1, a, b):
        x = ops.solve(a, b) if left else ops.swap_axes(ops.solve(*map(ops.swap_axes, (a, b))))
        rest = [None] * 3
    else:
        lu = _Factored(call, a)
        x = _lu_solve(call, lu.factors, lu.pivots, b, left)
        x, *rest = lu.results(x, lu.factors, lu.pivots, check_errors=check_errors)
    return [ops.squeeze(x, [-1]) if are_vectors else x, *rest]


def _identity_like(a: Value) -> Value:
    return unstacked(identity((*a.shape[-2:], 1), a.dtype), [])


@converts("linalg_inv_ex")
def _inverse(call: Call, a: Value, check_errors: bool) -> Sequence[Value | None]:
    if check_errors and _needs_only(call, 1, a):
        return ops.inverse(a), None
    lu = _Factored(call, a)
    inverse = _lu_solve(call, lu.factors, lu.pivots, _identity_like(a))
    return lu.results(inverse, check_errors=check_errors)


@converts("_linalg_det")
def _determinant(call: Call, a: Value) -> Sequence[Value | None]:
    if _needs_only(call, 1, a):
        return ops.determinant(a), None, None
    lu = _Factored(call, a)
    return ops.reduce(ops.Fold(Op.MUL), lu.signed_diagonal(), [-1]), lu.factors, lu.pivots


@converts("_linalg_slogdet")
def _log_determinant(call: Call, a: Value) -> Sequence[Value | None]:
    if _needs_only(call, 2, a):
        sign, size = ops.log_determinant(a)
        return where(ops.isnan(size), 0, sign), size, None, None
    entries = (lu := _Factored(call, a)).signed_diagonal()
    sign = ops.reduce(ops.Fold(Op.MUL), where(ops.isnan(entries), 0, ops.sign(entries)), [-1])
    size = ops.reduce(ops.Fold(Op.ADD), elementwise(Op.LOG, elementwise(Op.ABS, entries)), [-1])
    return sign, size, lu.factors, lu.pivots


@converts("linalg_cholesky_ex")
def _cholesky(call: Call, a: Value, upper: bool, check_errors: bool) -> list[Value]:
    """A large one is left to torch, which is several times as fast as a call of NumPy's."""
    require_small(call, a)
    batch = a.shape[:-2]
    lower = _elimination.cholesky(stacked(ops.swap_axes(a) if upper else a, batch))
    info = ops.reshape(_elimination.first_failure(equal(less(0, diagonal(lower)), False)), batch)
    lower = ops.triangle(unstacked(lower, batch), upper=False)
    results = [ops.swap_axes(lower) if upper else lower, info]
    return _failing(results, info, _NOT_DEFINITE) if check_errors else results


converts("cholesky")(lambda call, a, upper: _cholesky(call, a, upper, check_errors=True)[0])


@converts("linalg_solve_triangular")
def _solve_triangular(
    call: Call, a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    if not left:
        a, b = ops.swap_axes(a), ops.swap_axes(b)
        return ops.swap_axes(_solve_triangular(call, a, b, not upper, True, unitriangular))
    require_small(call, a)
    batch = batch_of(a, b)
    a, b = stacked(a, batch), stacked(b, batch)
    return unstacked(_elimination.substitute(a, b, upper=upper, unit=unitriangular), batch)


@converts("triangular_solve")
def _triangular_solve(
    call: Call, b: Value, a: Value, upper: bool, transpose: bool, unitriangular: bool
) -> list[Value]:
    matrix = ops.swap_axes(a) if transpose else a
    x = _solve_triangular(call, matrix, b, upper != transpose, True, unitriangular)
    return [x, ops.broadcast_to(a, [*batch_of(a, b), *a.shape[-2:]])]


@converts("cholesky_solve")
def _cholesky_solve(call: Call, b: Value, factor: Value, upper: bool) -> Value:
    lower = ops.swap_axes(factor) if upper else factor
    half = _solve_triangular(call, lower, b, upper=False)
    return _solve_triangular(call, ops.swap_axes(lower), half, upper=True)


@converts("cholesky_inverse")
def _cholesky_inverse(call: Call, factor: Value, upper: bool) -> Value:
    inverse = _cholesky_solve(call, _identity_like(factor), factor, upper)
    is_zero = equal(diagonal(stacked(factor, factor.shape[:-2])), 0)
    return _failing([inverse], _elimination.first_failure(is_zero), _SINGULAR)[0]
