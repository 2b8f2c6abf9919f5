"""Call the ufuncs behind `numpy.linalg` directly, so that they write a host call's results.

On a matrix of order 10, NumPy's Python wrapper takes as long as LAPACK does. These ufuncs are not
public, so the wrappers remain the definition, and take every case that is not the plainest.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg

from treadle.ir import Array

_ufuncs: Any = _umath_linalg
_EPSILON = float(np.finfo(np.float64).eps)


def _solve(a: Array, b: Array, x: Array) -> None:
    (_ufuncs.solve1 if b.ndim == 1 else _ufuncs.solve)(a, b, x)


def _cholesky(a: Array, factor: Array, upper: bool = False) -> None:
    (_ufuncs.cholesky_up if upper else _ufuncs.cholesky_lo)(a, factor)


def _eigh(a: Array, values: Array, vectors: Array, UPLO: str = "L") -> None:  # noqa: N803
    (_ufuncs.eigh_lo if UPLO == "L" else _ufuncs.eigh_up)(a, values, vectors)


def _eigvalsh(a: Array, values: Array, UPLO: str = "L") -> None:  # noqa: N803
    (_ufuncs.eigvalsh_lo if UPLO == "L" else _ufuncs.eigvalsh_up)(a, values)


def _svd(a: Array, *results: Array, full_matrices: bool = True, **_: bool) -> None:
    with_vectors = _ufuncs.svd_f if full_matrices else _ufuncs.svd_s
    (with_vectors if len(results) > 1 else _ufuncs.svd)(a, *results)


def _qr(a: Array, q: Array, r: Array, mode: str = "reduced") -> None:
    scales = _ufuncs.qr_r_raw(reflectors := a.copy())
    _ufuncs.qr_reduced(reflectors, scales, q)
    height, width = r.shape[-2:]
    r[...] = reflectors[..., :height, :]
    np.copyto(r, 0, where=np.arange(height)[:, None] > np.arange(width))


def _lstsq(a: Array, b: Array, *rest: Array) -> None:
    *given, x, residuals, rank, singular = rest
    if b.ndim == 1:
        b, x = b[:, None], x[:, None]
    rcond = given[0] if given else _EPSILON * max(a.shape)
    _ufuncs.lstsq(a, b, rcond, x, residuals, rank, singular)


# Each takes the operands, the results, and the options.
_ROUTINES: dict[str, Callable[..., object]] = {
    "cholesky": _cholesky,
    "det": _ufuncs.det,
    "eigh": _eigh,
    "eigvalsh": _eigvalsh,
    "inv": _ufuncs.inv,
    "slogdet": _ufuncs.slogdet,
    "solve": _solve,
}
if hasattr(_ufuncs, "lstsq"):  # NumPy 2.0 has one ufunc for tall matrices and one for wide ones
    _ROUTINES |= {"lstsq": _lstsq, "qr": _qr, "svd": _svd}


@np.errstate(all="ignore", invalid="raise")  # which is how the ufuncs report a failure
def compute_in_place(
    routine: str, options: Mapping[str, Any], results: Sequence[Array], operands: Sequence[Array]
) -> bool:
    """Whether it has filled the results. If not, NumPy's wrapper gives them, or its error."""
    if routine not in _ROUTINES or options.get("hermitian"):
        return False
    if options.get("mode", "reduced") != "reduced":
        return False
    for operand in operands:
        if operand.dtype.char not in "dD" or not operand.size:
            return False
    try:
        _ROUTINES[routine](*operands, *results, **options)
    except FloatingPointError:
        return False
    return True
