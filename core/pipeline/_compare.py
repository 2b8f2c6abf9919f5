"""Whether two runs of one program agree, and how far an approximation is from the original."""

import math
from collections.abc import Sequence

import numpy as np

from treadle.ir import Array, DType
from treadle.ir._graphs._without_complex import as_parts

TOLERANCE = 1e-4  # relative L2
# The relative L2 error at which an approximation is refused. Zeros for every result would have 1.
APPROXIMATION_LIMIT = 0.5
_OUTLIER = 100  # tolerances of the typical size, by which no single element may be off


def difference(
    expected: Sequence[Array],
    actual: Sequence[Array],
    tolerance: float = TOLERANCE,
    titles: Sequence[str] = (),
) -> str | None:
    """How the first output that differs does so, or None if all agree."""
    for position, (want, got) in enumerate(zip(expected, actual, strict=True)):
        title = titles[position] if titles else f"output {position}"
        if (want.dtype, want.shape) != (got.dtype, got.shape):
            return f"{title} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        wrong, worst = _wrong(want, got, tolerance)
        if wrong:
            at = tuple(map(int, np.unravel_index(worst, want.shape)))
            return (
                f"{title} differs in {wrong} of {want.size} elements:"
                f" at {list(at)} it is {got[at]!s}, not {want[at]!s}"
            )
    return None


def relative_error(want: Array, got: Array) -> float:
    """The L2 norm of the error over that of `want`, in the places where both are finite.

    It is infinite if `got` has a NaN or an infinity that `want` does not have.
    """
    with np.errstate(all="ignore"):
        a, b = _as_vector(want), _as_vector(got)
        if (~np.isfinite(b) & (a != b) & ~np.isnan(a)).any():
            return math.inf
        size, error = map(np.linalg.norm, _sizes_and_errors(a, b))
        return float(error / size) if error else 0.0


def excess(position: int, want: Array, got: Array) -> str | None:
    """Why an approximation of the output at this position is refused, or None if it is not."""
    if (error := relative_error(want, got)) < APPROXIMATION_LIMIT:
        return None
    how = difference([want], [got], titles=[f"output {position}"])
    return f"{how}. The relative error is {error:.2g}, and must be below {APPROXIMATION_LIMIT}"


def _wrong(want: Array, got: Array, tolerance: float) -> tuple[int, int]:
    """How many elements count as wrong, and the flat position of the worst."""
    dtype = DType.of(want.dtype)
    if dtype.kind == "c":
        wrong, worst = _wrong(as_parts(want), as_parts(got), tolerance)
        return math.ceil(wrong / 2), worst // 2
    if dtype.kind != "f":
        unequal = np.ravel(want != got)
        return int(unequal.sum()), int(unequal.argmax()) if unequal.size else 0
    if dtype.accumulator is not dtype:  # a reordered sum may round the other way
        tolerance = max(tolerance, float(np.spacing(dtype.numpy.type(1))))
    with np.errstate(all="ignore"):
        a, b = _as_vector(want), _as_vector(got)
        finite = np.isfinite(a) & np.isfinite(b)
        if (unequal := ~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))).any():
            return int(unequal.sum()), int(unequal.argmax())
        size, error = _sizes_and_errors(a, b)
        typical = np.linalg.norm(size) / max(a.size, 1) ** 0.5
        if np.linalg.norm(error) <= tolerance * np.linalg.norm(size) and np.all(
            error <= _OUTLIER * tolerance * (size + typical)
        ):
            return 0, 0
        return max(1, int((error > tolerance * typical).sum())), int(error.argmax())


def _as_vector(array: Array) -> Array:
    return np.ravel(as_parts(array) if array.dtype.kind == "c" else array).astype(np.float64)


def _sizes_and_errors(a: Array, b: Array) -> tuple[Array, Array]:
    """`|a|` and `|a - b|` where both are finite, scaled so that their squares do not overflow."""
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    scale = max(np.abs(a).max(initial=0), np.finfo(np.float64).tiny)
    return np.abs(a / scale), np.abs(a / scale - b / scale)
