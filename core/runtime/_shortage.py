"""Say how much memory was wanted when there was not enough."""

import functools
import math
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from treadle._errors import BackendError

P = ParamSpec("P")
T = TypeVar("T")

MOST_BYTES = 1 << 62  # no machine has more, and sizes past it overflow on their way to a device


def shortage(place: str, nbytes: int) -> BackendError:
    power = min(max(nbytes.bit_length() - 1, 10) // 10, 6)
    rounded = f"{nbytes / 1024**power:.4g} {'KMGTPE'[power - 1]}iB"
    return BackendError(f"out of memory: {place} cannot allocate {nbytes} bytes ({rounded})")


def host_shortage(error: MemoryError) -> BackendError:
    """NumPy's errors tell of the array that was wanted. Python's own tell nothing."""
    shape, dtype = getattr(error, "shape", None), getattr(error, "dtype", None)
    if shape is None or dtype is None:
        return BackendError(f"out of memory: {str(error) or 'Python cannot allocate an object'}")
    return shortage("the host", math.prod(shape) * dtype.itemsize)


def reports_shortage(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def reporting(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except MemoryError as error:
            raise host_shortage(error) from error

    return reporting
