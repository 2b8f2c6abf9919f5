"""The solvers and factorisations of `numpy.linalg`. Its products and norms are in `_products`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import _linalg  # the classes of its named tuples have no public home

from treadle import InputError, ops
from treadle.ir import (
    DType,
    Index,
    Value,
    example_shape,
    expect_equal,
    is_run_time,
    maximum,
    product,
)
from treadle.plugins.numpy._functions._operands import (
    Converters,
    array_of,
    flat,
    need_option,
    need_rank,
    whole,
    whole_numbers,
)
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._examples import contents_now
from treadle.plugins.numpy._tracer._runtime_checks import COMPLEX_EIGENVALUES, late_message

_NOT_GIVEN: Any = object()
_ASSUMED_EXTENT = 100  # of an axis whose length the data decides, when products are ordered


def _lapack(routine: str, *operands: Value, **options: Any) -> tuple[Value, ...]:
    ops.require_matrices(operands[0])
    return ops.Lapack(operands, routine, options or None).outputs


def _deciding(trace: Trace, problem: str = "Singular matrix") -> dict[str, Any]:
    """Keywords by which LAPACK has the last word on a matrix that generated code would refuse."""
    return {"by_lapack": trace._is_exact, "doubt": late_message(f"{problem}, or nearly so")}


def _solve(trace: Trace, a: Any, b: Any) -> Value:
    return ops.solve(trace.value(a), trace.value(b), **_deciding(trace))


def _inv(trace: Trace, a: Any) -> Value:
    return ops.inverse(trace.value(a), **_deciding(trace))


def _cholesky(trace: Trace, a: Any, /, *, upper: bool = False) -> Value:
    keywords = _deciding(trace, "Matrix is not positive definite")
    return ops.cholesky(trace.value(a), upper=bool(upper), **keywords)


def _hermitian(routine: str, trace: Trace, a: Any, triangle: str) -> tuple[Value, ...]:
    if not isinstance(triangle, str) or triangle.upper() not in ("L", "U"):
        raise InputError("UPLO argument must be 'L' or 'U'")
    return _lapack(routine, ops.require_square(trace.value(a)), UPLO=triangle.upper())


def _eigh(trace: Trace, a: Any, UPLO: str = "L") -> Any:  # noqa: N803
    return _linalg.EighResult._make(_hermitian("eigh", trace, a, UPLO))


def _eigvalsh(trace: Trace, a: Any, UPLO: str = "L") -> Value:  # noqa: N803
    return _hermitian("eigvalsh", trace, a, UPLO)[0]


@functools.cache
def _has_real_eigenvalues() -> bool:
    """Whether this NumPy gives real results for a real matrix whose eigenvalues are all real."""
    return np.linalg.eigvals(np.eye(1)).dtype.kind == "f"


def _eigen(routine: str, trace: Trace, a: Any) -> Sequence[Value]:
    """The data decides the dtype. It is taken from this call, and checked in every other.

    In a loop this call's is not known. It is then assumed to be real, until a call shows otherwise.
    """
    matrix = ops.require_square(trace.value(a))
    results = _lapack(routine, matrix)
    if matrix.dtype.kind == "c" or not _has_real_eigenvalues():
        return results
    now = contents_now(trace, results[0])
    if now is None:
        trace._has_assumed = True
    are_real = not (trace._is_general if now is None else now.imag.any())
    has_same_dtype = (array_of(trace, ops.imag(results[0])) == 0).all() == are_real
    problem = COMPLEX_EIGENVALUES if are_real else "the eigenvalues are real this time"
    trace._checks.require(trace.value(has_same_dtype), problem)
    return [*map(ops.real, results)] if are_real else results


def _svd(
    trace: Trace,
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
) -> Any:
    matrix = ops.require_square(trace.value(a)) if hermitian else trace.value(a)
    flags = {"full_matrices": full_matrices, "compute_uv": compute_uv, "hermitian": hermitian}
    results = _lapack("svd", matrix, **{name: bool(flag) for name, flag in flags.items()})
    return _linalg.SVDResult._make(results) if compute_uv else results[0]


def _qr(trace: Trace, a: Any, mode: str = "reduced") -> Any:
    need_option("mode", mode, "reduced", "complete", "r", "raw")
    results = _lapack("qr", trace.value(a), mode=mode)
    if mode == "r":
        return results[0]
    return results if mode == "raw" else _linalg.QRResult._make(results)


def _lstsq(trace: Trace, a: Any, b: Any, rcond: Any = None) -> tuple[Value, ...]:
    matrix, right = trace.value(a), trace.value(b)
    if len(matrix.shape) != 2 or len(right.shape) not in (1, 2):
        raise ops.linalg_error("lstsq takes one matrix, and a vector or a matrix")
    if not expect_equal(matrix.shape[0], right.shape[0], "Incompatible dimensions"):
        raise ops.linalg_error("Incompatible dimensions")
    cutoff = [] if rcond is None else [need_rank(trace.value(rcond, float), "rcond", 0, 0)]
    x, sums, rank, singular = _lapack("lstsq", matrix, right, *cutoff)
    # NumPy gives residuals only for an overdetermined system of full rank.
    rows, columns = map(ops.size_value, matrix.shape)
    has_full_rank = ops.equal(ops.cast(rank, DType.INT64), columns)
    are_given = ops.bitwise_and(has_full_rank, ops.less(columns, rows))
    count = ops.where(are_given, ops.size_value(sums.shape[0]), 0)
    length = ops.run_time_size(count, "residuals", at_most=sums.shape[0])
    return x, ops.view(sums, [length], lambda axes: axes), rank, singular


def _default_tolerance(trace: Trace, matrix: Value, dtype: Any) -> Any:
    """The share of the largest singular value below which another counts as zero."""
    longer = ops.size_value(maximum(*matrix.shape[-2:]))
    epsilon = np.finfo(dtype).eps
    return array_of(trace, longer).astype(epsilon.dtype) * epsilon


def _pinv(
    trace: Trace, a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN
) -> Value:
    matrix = ops.require_square(trace.value(a)) if hermitian else trace.value(a)
    if rcond is not None and rtol is not _NOT_GIVEN:
        raise InputError("`rtol` and `rcond` can't be both set.")
    if rtol is None:
        rcond = _default_tolerance(trace, ops.require_matrices(matrix), matrix.dtype.numpy)
    elif rcond is None:
        rcond = 1e-15 if rtol is _NOT_GIVEN else rtol
    if matrix.dtype.kind in "biu":  # of an empty one, NumPy would give integers
        matrix = ops.cast(matrix, DType.FLOAT64)
    return _lapack("pinv", matrix, trace.value(rcond), hermitian=bool(hermitian))[0]


def _matrix_rank(
    trace: Trace,
    A: Any,  # noqa: N803
    tol: Any = None,
    hermitian: bool = False,
    *,
    rtol: Any = None,
) -> Any:
    if tol is not None and rtol is not None:
        raise InputError("`tol` and `rtol` can't be both set.")
    if len((matrix := trace.value(A)).shape) < 2:
        return trace._to_python((array_of(trace, A) != 0).any(), int)
    singular = array_of(trace, _svd(trace, A, compute_uv=False, hermitian=hermitian))
    if tol is None:
        share = _default_tolerance(trace, matrix, singular.dtype) if rtol is None else rtol
        tol = singular.max(-1, initial=0) * array_of(trace, share)
    return np.count_nonzero(singular > array_of(trace, tol)[..., None], axis=-1)


def _cond(trace: Trace, x: Any, p: Any = None) -> Value:
    if p not in (None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise InputError("Invalid norm order for matrices.")
    matrix = trace.value(x) if p in (None, 2, -2) else ops.require_square(trace.value(x))
    return _lapack("cond", matrix, p=p if isinstance(p, str | None) else float(p))[0]


def _likely(extent: Index) -> int:
    """The order of products changes only their cost and rounding, so it needs no guard."""
    return _ASSUMED_EXTENT if is_run_time(extent) else example_shape((extent,))[0]


def _multi_dot(trace: Trace, arrays: Sequence[Any]) -> Any:
    factors = [array_of(trace, array) for array in arrays]
    if len(factors) < 2:
        raise InputError("Expecting at least two arrays.")
    if len(factors) == 2:
        return np.dot(factors[0], factors[1])
    shapes = [factor._value.shape for factor in factors]
    if len(shapes[0]) == 1:
        shapes[0] = (1, *shapes[0])
    if len(shapes[-1]) == 1:
        shapes[-1] = (*shapes[-1], 1)
    if any(len(shape) != 2 for shape in shapes):
        raise ops.linalg_error("multi_dot takes matrices, of which the ends may be vectors")
    extents = [_likely(shape[0]) for shape in shapes] + [_likely(shapes[-1][1])]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The fewest multiplications for `factors[start:stop]`, and where to split for those."""
        outer = extents[start] * extents[stop]
        splits = (
            (cheapest(start, k)[0] + cheapest(k, stop)[0] + outer * extents[k], k)
            for k in range(start + 1, stop)
        )
        return min(splits, default=(0, start))

    def multiplied(start: int, stop: int) -> Any:
        if stop - start == 1:
            return factors[start]
        split = cheapest(start, stop)[1]
        return np.dot(multiplied(start, split), multiplied(split, stop))

    return multiplied(0, len(factors))


def _tensorsolve(trace: Trace, a: Any, b: Any, axes: Any = None) -> Value:
    tensor, right = trace.value(a), trace.value(b)
    rank = len(tensor.shape)
    moved = () if axes is None else ops.normalise_axes(whole_numbers(axes), rank)
    tensor = ops.transpose(tensor, [*(k for k in range(rank) if k not in moved), *moved])
    shape = tensor.shape[len(right.shape) - rank :]
    matrix = ops.reshape(tensor, [product(shape)] * 2)
    return ops.reshape(ops.solve(matrix, flat(right), **_deciding(trace)), shape)


def _tensorinv(trace: Trace, a: Any, ind: int = 2) -> Value:
    tensor, split = trace.value(a), whole(ind, "ind")
    if split <= 0:
        raise InputError("Invalid ind argument.")
    rows, columns = tensor.shape[:split], tensor.shape[split:]
    matrix = ops.reshape(tensor, [product(rows), product(columns)])
    return ops.reshape(ops.inverse(matrix, **_deciding(trace)), columns + rows)


CONVERTERS: Converters = {
    "linalg.solve": _solve,
    "linalg.inv": _inv,
    "linalg.det": lambda trace, a: ops.determinant(trace.value(a)),
    "linalg.slogdet": lambda trace, a: _linalg.SlogdetResult._make(
        ops.log_determinant(trace.value(a))
    ),
    "linalg.cholesky": _cholesky,
    "linalg.eig": lambda trace, a: _linalg.EigResult._make(_eigen("eig", trace, a)),
    "linalg.eigvals": lambda trace, a: _eigen("eigvals", trace, a)[0],
    "linalg.eigh": _eigh,
    "linalg.eigvalsh": _eigvalsh,
    "linalg.svd": _svd,
    "linalg.svdvals": lambda trace, x, /: _svd(trace, x, compute_uv=False),
    "linalg.qr": _qr,
    "linalg.lstsq": _lstsq,
    "linalg.pinv": _pinv,
    "linalg.matrix_rank": _matrix_rank,
    "linalg.cond": _cond,
    "linalg.multi_dot": _multi_dot,
    "linalg.tensorsolve": _tensorsolve,
    "linalg.tensorinv": _tensorinv,
}
