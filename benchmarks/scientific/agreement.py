"""Whether an engine's outputs are NumPy's, by one tolerance for each dtype."""

from collections.abc import Sequence

import numpy as np

# The most that any element may be off, as a share of the largest element of its array. The inputs
# are well conditioned, so rounding stays far below these. Integers and booleans must be equal.
TOLERANCES = {"float32": 1e-4, "float64": 1e-9, "complex128": 1e-9}


def agreement(
    got: Sequence[np.ndarray], expected: Sequence[np.ndarray], *, same_dtypes: bool = True
) -> float:
    """The largest error of any output. Raises a ValueError that names the first one to be wrong."""
    if len(got) != len(expected):
        raise ValueError(f"it has {len(got)} outputs where NumPy has {len(expected)}")
    errors = [0.0]
    for number, (x, y) in enumerate(zip(got, expected, strict=True)):
        if x.shape != y.shape or (same_dtypes and x.dtype != y.dtype):
            types = f"{x.dtype}{list(x.shape)} where NumPy's is {y.dtype}{list(y.shape)}"
            raise ValueError(f"output {number} is {types}")
        if np.array_equal(x, y):
            continue
        if y.dtype.name not in TOLERANCES:
            raise ValueError(f"output {number} differs from NumPy's in {np.sum(x != y)} places")
        with np.errstate(all="ignore"):
            errors.append(float(np.abs(x - y).max() / np.abs(y).max()))
        if not errors[-1] <= TOLERANCES[y.dtype.name]:  # a NaN fails too
            raise ValueError(f"output {number} is {errors[-1]:.1e} away from NumPy's")
    return max(errors)
