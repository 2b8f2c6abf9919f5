"""Whether two runs of one program agree, allowing for reordered sums."""

from collections.abc import Sequence

import numpy as np

from treadle.ir import Array, DType

TOLERANCE = 1e-4  # relative L2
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


def _wrong(want: Array, got: Array, tolerance: float) -> tuple[int, int]:
    """How many elements count as wrong, and the flat position of the worst."""
    dtype = DType.of(want.dtype)
    if dtype.kind != "f":
        unequal = np.ravel(want != got)
        return int(unequal.sum()), int(unequal.argmax()) if unequal.size else 0
    if dtype.accumulator is not dtype:  # a reordered sum may round the other way
        tolerance = max(tolerance, float(np.spacing(dtype.numpy.type(1))))
    with np.errstate(all="ignore"):
        a, b = np.ravel(want).astype(np.float64), np.ravel(got).astype(np.float64)
        finite = np.isfinite(a) & np.isfinite(b)
        if (unequal := ~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))).any():
            return int(unequal.sum()), int(unequal.argmax())
        a, b = np.where(finite, a, 0), np.where(finite, b, 0)
        scale = max(
            np.abs(a).max(initial=0), np.finfo(np.float64).tiny
        )  # squares must not overflow
        size, error = np.abs(a / scale), np.abs(a / scale - b / scale)
        typical = np.linalg.norm(size) / max(a.size, 1) ** 0.5
        if np.linalg.norm(error) <= tolerance * np.linalg.norm(size) and np.all(
            error <= _OUTLIER * tolerance * (size + typical)
        ):
            return 0, 0
        return max(1, int((error > tolerance * typical).sum())), int(error.argmax())
