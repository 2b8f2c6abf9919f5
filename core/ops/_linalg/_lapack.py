"""The functions of `numpy.linalg` as a host call, which reaches the LAPACK that NumPy ships."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import attrs
import numpy as np

from treadle._errors import InputError, IRError, near_match
from treadle.ir import Array, DType, Failure, HostCall, Shape, TensorType, Value, minimum
from treadle.ir._failure import check_error
from treadle.ops._linalg._in_place import compute_in_place
from treadle.ops._views import broadcast_shapes

_Results: TypeAlias = list[tuple[Any, Shape]]  # a NumPy dtype and a shape for each


def linalg_error(message: str) -> InputError:
    """An error that is both Treadle's `CheckError` and NumPy's `LinAlgError`."""
    return check_error(Failure(message, "LinAlgError"))


def result_dtype(*operands: Value) -> DType:
    """The dtype of NumPy's results. Integers count as float64, and 16-bit floats are refused."""
    dtypes = [value.dtype for value in operands]
    for dtype in dtypes:
        if dtype.kind == "f" and dtype.itemsize < 4:
            raise InputError(f"array type {dtype} is unsupported in linalg")
    return DType.of(np.result_type(*(d.numpy if d.kind in "fc" else np.float64 for d in dtypes)))


def _types(*operands: Value) -> tuple[Any, Any]:
    """The dtype of the results, and that of their real parts."""
    dtype = result_dtype(*operands).numpy
    return dtype, np.finfo(dtype).dtype


def _like_operand(a: Value, upper: bool = False) -> _Results:
    return [(_types(a)[0], a.shape)]


def _solve(a: Value, b: Value) -> _Results:
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return [
        (_types(a, b)[0], (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1], *columns))
    ]


def _det(a: Value) -> _Results:
    return [(_types(a)[0], a.shape[:-2])]


def _slogdet(a: Value) -> _Results:
    return [(dtype, a.shape[:-2]) for dtype in _types(a)]


def _cond(a: Value, p: Any = None) -> _Results:
    return [(_types(a)[1], a.shape[:-2])]


def _eigvalsh(a: Value, UPLO: str = "L") -> _Results:  # noqa: N803
    return [(_types(a)[1], a.shape[:-1])]


def _eigh(a: Value, UPLO: str = "L") -> _Results:  # noqa: N803
    return _eigvalsh(a) + _like_operand(a)


def _eigvals(a: Value) -> _Results:
    return [(np.result_type(_types(a)[0], np.complex64), a.shape[:-1])]


def _eig(a: Value) -> _Results:
    return [*_eigvals(a), (_eigvals(a)[0][0], a.shape)]


def _svd(
    a: Value, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> _Results:
    (dtype, real), (*batch, m, n) = _types(a), a.shape
    k = minimum(m, n)
    if not compute_uv:
        return [(real, (*batch, k))]
    left, right = ((m, m), (n, n)) if full_matrices else ((m, k), (k, n))
    return [(dtype, (*batch, *left)), (real, (*batch, k)), (dtype, (*batch, *right))]


def _qr(a: Value, mode: str = "reduced") -> _Results:
    dtype, (*batch, m, n) = _types(a)[0], a.shape
    k = m if mode == "complete" else minimum(m, n)
    shapes: dict[str, list[Shape]] = {"r": [(k, n)], "raw": [(n, m), (k,)]}
    return [(dtype, (*batch, *shape)) for shape in shapes.get(mode, [(m, k), (k, n)])]


def _pinv(a: Value, rcond: Value, hermitian: bool = False) -> _Results:
    *batch, m, n = a.shape
    return [(_types(a)[0], (*broadcast_shapes(tuple(batch), rcond.shape), n, m))]


def _lstsq(a: Value, b: Value, rcond: Value | None = None) -> _Results:
    (dtype, real), (m, n) = _types(a, b), a.shape
    sums = b.shape[1:] or (1,)
    return [(dtype, (n, *b.shape[1:])), (real, sums), (np.int32, ()), (real, (minimum(m, n),))]


def _lstsq_with_all_residuals(a: Array, b: Array, rcond: Array | None = None) -> Any:
    x, residuals, rank, singular = np.linalg.lstsq(a, b, None if rcond is None else float(rcond))
    if not residuals.size:
        residuals = np.zeros(b.shape[1:] or 1, residuals.dtype)
    return x, residuals, rank, singular


def _always_complex(function: Callable[[Array], Any], a: Array) -> Any:
    results = function(a)
    parts = results if isinstance(results, tuple) else (results,)
    return tuple(part.astype(np.result_type(part, np.complex64), copy=False) for part in parts)


# For each routine, what gives its result types, and what computes it.
_ROUTINES: dict[str, tuple[Callable[..., _Results], Callable[..., Any]]] = {
    "cholesky": (_like_operand, np.linalg.cholesky),
    "cond": (_cond, np.linalg.cond),
    "det": (_det, np.linalg.det),
    "eig": (_eig, functools.partial(_always_complex, np.linalg.eig)),
    "eigh": (_eigh, np.linalg.eigh),
    "eigvals": (_eigvals, functools.partial(_always_complex, np.linalg.eigvals)),
    "eigvalsh": (_eigvalsh, np.linalg.eigvalsh),
    "inv": (_like_operand, np.linalg.inv),
    "lstsq": (_lstsq, _lstsq_with_all_residuals),
    "pinv": (_pinv, np.linalg.pinv),
    "qr": (_qr, np.linalg.qr),
    "slogdet": (_slogdet, np.linalg.slogdet),
    "solve": (_solve, np.linalg.solve),
    "svd": (_svd, np.linalg.svd),
}


@attrs.frozen
class Lapack(HostCall):
    """The function of `numpy.linalg` that `routine` names, with `options` as its keywords.

    No result's type depends on the data: `eig` and `eigvals` always give complex numbers, and
    `lstsq` gives residuals with no meaning where NumPy gives none.
    """

    name: ClassVar[str] = "lapack"
    _may_keep_arrays: ClassVar[bool] = False

    operands: tuple[Value, ...]
    routine: str
    options: dict[str, Any] | None = None

    def infer(self) -> tuple[TensorType, ...]:
        if self.routine not in _ROUTINES:
            hint = near_match(self.routine, _ROUTINES)
            raise IRError(f"there is no LAPACK routine {self.routine!r}. {hint}")
        if not self.operands or len(self.operands[0].shape) < 2:
            raise IRError(f"the first operand of {self.title} must be a matrix")
        results = _ROUTINES[self.routine][0](*self.operands, **self.options or {})
        return tuple(TensorType(DType.of(dtype), shape) for dtype, shape in results)

    def compute_into(self, results: Sequence[Array], operands: Sequence[Array]) -> None:
        if not compute_in_place(self.routine, self.options or {}, results, operands):
            HostCall.compute_into(self, results, operands)

    @np.errstate(all="ignore")  # as a kernel does, it lets NaNs and overflows pass in silence
    def compute(self, *operands: Array) -> Any:
        try:
            return _ROUTINES[self.routine][1](*operands, **self.options or {})
        except np.linalg.LinAlgError as error:
            raise linalg_error(str(error)) from None

    @property
    def title(self) -> str:
        return f"numpy.linalg.{self.routine}"
