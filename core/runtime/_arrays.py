"""Arrays that stay in a device's memory between calls."""

import math
from typing import Any, TypeAlias

import attrs
import numpy as np
import numpy.typing as npt

from treadle._errors import InputError
from treadle.ir import Array
from treadle.runtime._device import Device


@attrs.frozen(eq=False, repr=False)
class DeviceArray:
    """An output that was kept on its device. It is contiguous, and nothing changes it."""

    device: Device
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    _memory: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"an array on {self.device.name} reaches NumPy only as a copy")
        return np.asarray(to_numpy(self), dtype)

    def __reduce__(self) -> Any:
        raise InputError(f"an array on {self.device.name} cannot be pickled; use treadle.to_numpy")

    def __deepcopy__(self, memo: object = None) -> "DeviceArray":
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<{self.dtype}{self.shape} on {self.device.name}>"


Argument: TypeAlias = Array | DeviceArray


def to_numpy(array: Argument) -> Array:
    """A new NumPy array with the contents of a device's. One on the host is returned as it is."""
    if isinstance(array, np.ndarray):
        return array
    if not isinstance(array, DeviceArray):
        raise InputError(f"to_numpy takes one array, not a {type(array).__name__}")
    if array.device.runs_graphs:
        return np.array(array._memory)
    result = np.empty(array.shape, array.dtype)
    if result.size:
        array.device.download(array._memory, result.reshape(-1).view(np.uint8))
    return result
