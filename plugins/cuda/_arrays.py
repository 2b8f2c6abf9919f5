"""CuPy arrays, torch tensors and other DLPack producers on a GPU, as arguments and results."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from treadle.ir import DType
from treadle.plugins.cuda import _nvrtc
from treadle.plugins.cuda._dlpack import is_writeable
from treadle.plugins.cuda._spread import spread
from treadle.runtime import Adapter, BorrowedArray, Device

_VECTOR_BYTES = 16  # the widest access of a kernel; no allocation is aligned less
_DLPACK_CUDA = (2, 13)  # device and managed memory

FindGpu = Callable[[int], Device]  # by CUDA's number for it


def typed(memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """The start of a CuPy array of bytes, as one of this shape and dtype."""
    return _nvrtc.cupy().ndarray(shape, dtype, memory.data)


class _OnGpu(Adapter):
    def __init__(self, find_gpu: FindGpu) -> None:
        self._find_gpu = find_gpu

    def _borrow(
        self, owner: Any, ordinal: int, first: int, dtype: np.dtype[Any], strides: Sequence[int]
    ) -> tuple[BorrowedArray, Any]:
        """The array, and its memory."""
        cupy, device, shape = _nvrtc.cupy(), self._find_gpu(ordinal), tuple(owner.shape)
        if 0 in shape:
            start, memory = first, device.allocate(0)
        else:
            steps = [stride * (extent - 1) for stride, extent in zip(strides, shape, strict=True)]
            start = (first + sum(s for s in steps if s < 0)) // _VECTOR_BYTES * _VECTOR_BYTES
            nbytes = first + sum(s for s in steps if s > 0) + dtype.itemsize - start
            block = cupy.cuda.UnownedMemory(start, nbytes, owner, ordinal)
            memory = cupy.ndarray((nbytes,), np.uint8, cupy.cuda.MemoryPointer(block, 0))
        borrowed = BorrowedArray(
            device, shape, dtype, memory, strides=(*strides,), offset=first - start, address=start
        )
        return borrowed, memory


class CuPyArrays(_OnGpu):
    """Kernels start on CuPy's current stream, which is the caller's."""

    def _borrow_array(self, array: Any) -> tuple[BorrowedArray, Any]:
        return self._borrow(array, array.device.id, array.data.ptr, array.dtype, array.strides)

    def adopt(self, array: Any) -> BorrowedArray | None:
        return self._borrow_array(array)[0]

    def wrap(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        return typed(memory, shape, dtype)

    def assign(self, array: Any, memory: Any) -> None:
        target, storage = self._borrow_array(array)
        if target.size:
            spread(memory, storage, target)


class DLPackArrays(CuPyArrays):
    """Results are of the library's own kind if it follows the array API, and else CuPy's."""

    def _shared(self, array: Any) -> Any:
        """The producer makes the current stream of the array's GPU wait for its own."""
        cupy = _nvrtc.cupy()
        with cupy.cuda.Device(array.__dlpack_device__()[1]):
            return cupy.from_dlpack(array)

    def adopt(self, array: Any) -> BorrowedArray | None:
        if array.__dlpack_device__()[0] not in _DLPACK_CUDA:
            return None
        borrowed, _ = self._borrow_array(self._shared(array))
        return attrs.evolve(borrowed, writeable=is_writeable(array))

    def wrap(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        result = typed(memory, shape, dtype)
        if not hasattr(like, "__array_namespace__"):
            return result
        with result.device:
            return like.__array_namespace__().from_dlpack(result)

    def assign(self, array: Any, memory: Any) -> None:
        super().assign(self._shared(array), memory)


def _dtype(tensor: Any) -> np.dtype[Any]:
    return DType(str(tensor.dtype).removeprefix("torch.")).numpy


@functools.cache
def _torch_memory() -> type:
    """The class can be made only once CuPy has been imported."""

    class TorchMemory(_nvrtc.cupy().cuda.UnownedMemory):  # type: ignore[misc]
        def __init__(self, storage: Any, ordinal: int) -> None:
            super().__init__(storage.data_ptr(), storage.nbytes(), storage, ordinal)
            self.storage = storage

    return TorchMemory


def _allocate_in_torch(device: Any, ordinal: int, nbytes: int) -> Any:
    """An allocator for CuPy that takes its memory from torch's."""
    torch = sys.modules["torch"]
    try:
        storage = torch.UntypedStorage(nbytes, device=device)
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None
    return _nvrtc.cupy().cuda.MemoryPointer(_torch_memory()(storage, ordinal), 0)


class CudaTensors(_OnGpu):
    """Kernels start on torch's current stream, and a call takes its memory from torch.

    `Tensor.record_stream` does nothing for memory that torch did not allocate, so a result in
    CuPy's pool could be reused while another stream still reads it.
    """

    def adopt(self, array: Any) -> BorrowedArray | None:
        if not array.is_cuda or sys.modules["torch"].version.hip:
            return None
        dtype = _dtype(array)
        strides = [stride * dtype.itemsize for stride in array.stride()]
        return self._borrow(array, array.get_device(), array.data_ptr(), dtype, strides)[0]

    @contextlib.contextmanager
    def ordered(self, arrays: Sequence[Any]) -> Iterator[None]:
        cuda, ordinal = _nvrtc.cupy().cuda, arrays[0].get_device()
        stream = sys.modules["torch"].cuda.current_stream(ordinal)
        allocator = functools.partial(_allocate_in_torch, arrays[0].device, ordinal)
        with (
            cuda.Device(ordinal),
            cuda.Stream.from_external(stream),
            cuda.using_allocator(allocator),
        ):
            yield

    def wrap(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        torch, storage = sys.modules["torch"], memory.data.mem.storage
        result = torch.empty(0, dtype=getattr(torch, dtype.name), device=storage.device)
        return result.set_(storage, 0, shape)

    def assign(self, array: Any, memory: Any) -> None:
        dtype = _dtype(array)
        array.copy_(self.wrap(memory, tuple(array.shape), dtype, array))

    def note_write(self, array: Any) -> None:
        if not array.is_inference():  # which has no version
            sys.modules["torch"].autograd.graph.increment_version(array)


def adapter_for(kind: type, find_gpu: FindGpu) -> Adapter | None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and issubclass(kind, torch.Tensor):
        return CudaTensors(find_gpu)
    if cupy and issubclass(kind, cupy.ndarray):
        return CuPyArrays(find_gpu)
    return DLPackArrays(find_gpu) if hasattr(kind, "__dlpack_device__") else None
