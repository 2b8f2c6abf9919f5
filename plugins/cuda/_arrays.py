"""CuPy arrays, torch tensors and other DLPack producers on a GPU, as arguments and results."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.ir import DType
from treadle.plugins.cuda import _nvrtc
from treadle.runtime import Adapter, BorrowedArray, Device

_VECTOR_BYTES = 16  # the widest access of a kernel; no allocation is aligned less
_DLPACK_CUDA = (2, 13)  # device and managed memory

Devices = Callable[[], Sequence[Device]]


def typed(memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """The start of a CuPy array of bytes, as one of this shape and dtype."""
    return _nvrtc.cupy().ndarray(shape, dtype, memory.data)


class _OnGpu(Adapter):
    def __init__(self, devices: Devices) -> None:
        self._devices = devices

    def _borrow(
        self, owner: Any, ordinal: int, first: int, dtype: np.dtype[Any], strides: Sequence[int]
    ) -> BorrowedArray:
        cupy, device, shape = _nvrtc.cupy(), self._devices()[ordinal], tuple(owner.shape)
        if 0 in shape:
            start, memory = first, device.allocate(0)
        else:
            steps = [stride * (extent - 1) for stride, extent in zip(strides, shape, strict=True)]
            start = (first + sum(s for s in steps if s < 0)) // _VECTOR_BYTES * _VECTOR_BYTES
            nbytes = first + sum(s for s in steps if s > 0) + dtype.itemsize - start
            block = cupy.cuda.UnownedMemory(start, nbytes, owner, ordinal)
            memory = cupy.ndarray((nbytes,), np.uint8, cupy.cuda.MemoryPointer(block, 0))
        return BorrowedArray(
            device, shape, dtype, memory, strides=(*strides,), offset=first - start, address=start
        )


class CuPyArrays(_OnGpu):
    """Kernels start on CuPy's current stream, which is the caller's."""

    def adopt(self, array: Any) -> BorrowedArray | None:
        return self._borrow(array, array.device.id, array.data.ptr, array.dtype, array.strides)

    def wrap(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        return typed(memory, shape, dtype)

    def assign(self, array: Any, memory: Any) -> None:
        with array.device:
            array[...] = typed(memory, array.shape, array.dtype)


class DLPackArrays(CuPyArrays):
    """Results are of the library's own kind if it follows the array API, and else CuPy's."""

    def _shared(self, array: Any) -> Any:
        """The producer makes the current stream of the array's GPU wait for its own."""
        cupy = _nvrtc.cupy()
        with cupy.cuda.Device(array.__dlpack_device__()[1]):
            return cupy.from_dlpack(array)

    def adopt(self, array: Any) -> BorrowedArray | None:
        on_gpu = array.__dlpack_device__()[0] in _DLPACK_CUDA
        return super().adopt(self._shared(array)) if on_gpu else None

    def wrap(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        result = typed(memory, shape, dtype)
        if not hasattr(like, "__array_namespace__"):
            return result
        with result.device:
            return like.__array_namespace__().from_dlpack(result)

    def assign(self, array: Any, memory: Any) -> None:
        shared = self._shared(array)
        super().assign(shared, memory)
        with shared.device:  # the producer's own stream knows nothing of this write
            _nvrtc.cupy().cuda.get_current_stream().synchronize()


def _dtype(tensor: Any) -> np.dtype[Any]:
    return DType(str(tensor.dtype).removeprefix("torch.")).numpy


class CudaTensors(_OnGpu):
    """Kernels start on torch's current stream."""

    def adopt(self, array: Any) -> BorrowedArray | None:
        if not array.is_cuda or sys.modules["torch"].version.hip:
            return None
        dtype = _dtype(array)
        strides = [stride * dtype.itemsize for stride in array.stride()]
        return self._borrow(array, array.get_device(), array.data_ptr(), dtype, strides)

    @contextlib.contextmanager
    def ordered(self, arrays: Sequence[Any]) -> Iterator[None]:
        cuda, ordinal = _nvrtc.cupy().cuda, arrays[0].get_device()
        theirs = sys.modules["torch"].cuda.current_stream(ordinal)
        with cuda.Device(ordinal):
            if hasattr(cuda.Stream, "from_external") and hasattr(theirs, "__cuda_stream__"):
                stream = cuda.Stream.from_external(theirs)
            else:  # CuPy before 14, or an older torch
                stream = cuda.ExternalStream(theirs.cuda_stream, ordinal)
            with stream:
                yield

    def wrap(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        torch = sys.modules["torch"]
        wanted = getattr(torch, dtype.name)
        if 0 in shape:
            return torch.empty(shape, dtype=wanted, device=like.device)
        # As integers, since not every CuPy has bfloat16.
        bits = torch.from_dlpack(typed(memory, shape, np.dtype(f"i{dtype.itemsize}")))
        return bits.view(wanted)

    def assign(self, array: Any, memory: Any) -> None:
        dtype = _dtype(array)
        array.copy_(self.wrap(memory, tuple(array.shape), dtype, array))


def adapter_for(kind: type, devices: Devices) -> Adapter | None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and issubclass(kind, torch.Tensor):
        return CudaTensors(devices)
    if cupy and issubclass(kind, cupy.ndarray):
        return CuPyArrays(devices)
    return DLPackArrays(devices) if hasattr(kind, "__dlpack_device__") else None
