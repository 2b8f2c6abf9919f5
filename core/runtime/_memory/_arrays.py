"""Arrays that stay in a device's memory between calls."""

import math
from typing import Any, TypeAlias

import attrs
import numpy as np
import numpy.typing as npt

from treadle._errors import InputError, UnsupportedError
from treadle.ir import Array
from treadle.runtime._device import Device
from treadle.runtime._shortage import reports_shortage


class _NoDLPackError(UnsupportedError, BufferError):
    """The protocol asks for a `BufferError`."""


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

    @property
    def _is_plain(self) -> bool:
        """Whether kernels can take its memory as it is."""
        return True

    def _exposed(self) -> Any:
        if (array := self.device.expose(self._memory, self.shape, self.dtype)) is None:
            raise _NoDLPackError(f"{self.device.name} does not speak DLPack; use treadle.to_numpy")
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return self._exposed().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._exposed().__dlpack_device__()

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


@attrs.frozen(eq=False, repr=False)
class BorrowedArray(DeviceArray):
    """Another library's array, for the length of a call. Its memory is aligned for vectors."""

    strides: tuple[int, ...] = attrs.field(kw_only=True)
    """In bytes, as in NumPy."""
    offset: int = attrs.field(kw_only=True)
    """The bytes from the start of its memory to its first element."""
    address: int = attrs.field(kw_only=True)
    """Where its memory starts, in any numbering that shows which arrays overlap."""
    writeable: bool = attrs.field(default=True, kw_only=True)
    """Whether its library allows a function to write to it."""

    @property
    def _is_plain(self) -> bool:
        dense = self.dtype.itemsize
        for extent, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if extent != 1 and stride != dense:
                return not self.size
            dense *= extent
        return not dense or (not self.offset and self.dtype.isnative)

    @property
    def _reach(self) -> tuple[int, int]:
        """The bytes that it spans, counted from its first element. It must not be empty."""
        steps = [s * (n - 1) for s, n in zip(self.strides, self.shape, strict=True)]
        return sum(s for s in steps if s < 0), sum(s for s in steps if s > 0) + self.dtype.itemsize


Argument: TypeAlias = Array | DeviceArray


@reports_shortage
def to_numpy(array: Argument) -> Array:
    """A new NumPy array with the contents of a device's. One on the host is returned as it is."""
    if isinstance(array, np.ndarray):
        return array
    if not isinstance(array, DeviceArray):
        raise InputError(
            f"to_numpy takes one array, NumPy's or an output kept on the device, not a"
            f" {type(array).__name__!r}. Another library's array has a method of its own for this."
        )
    if array.device.runs_graphs:
        return np.array(array._memory)
    if isinstance(array, BorrowedArray) and not array._is_plain:
        storage = np.empty(array.offset + array._reach[1], np.uint8)
        array.device.download(array._memory, storage)
        return np.ndarray(array.shape, array.dtype, storage, array.offset, array.strides).copy()
    result = np.empty(array.shape, array.dtype)
    if result.size:
        array.device.download(array._memory, result.reshape(-1).view(np.uint8))
    return result
