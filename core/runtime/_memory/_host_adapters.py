"""Arrays in host memory that are not NumPy's: torch tensors, and whatever speaks DLPack."""

import ctypes
import sys
from typing import Any

import numpy as np

from treadle._errors import InputError, UnsupportedError
from treadle.ir import Array, DType
from treadle.runtime._memory._adapter import Adapter

_DLPACK_HOST = (1, 3)  # ordinary and pinned memory


class _Window(ctypes.Array[ctypes.c_char]):
    """Memory from some address on. `Tensor.numpy` would forbid resizing the tensor for ever."""

    __slots__ = ("owner",)
    _type_, _length_ = ctypes.c_char, sys.maxsize
    owner: object


class Tensors(Adapter):
    """It refuses what no backend can take, and leaves tensors on a device to that device's."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._plain = torch, (torch.Tensor, torch.nn.Parameter)
        self._dtypes = {getattr(torch, d.value): d for d in DType if hasattr(torch, d.value)}

    def adopt(self, array: Any) -> Array | None:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise InputError(
                "requires grad, which the results would lose. Call .detach(), run under"
                ' torch.no_grad(), or train with torch.compile(backend="treadle")'
            )
        if (element := self._dtypes.get(array.dtype)) is None:
            raise UnsupportedError(f"has the dtype {array.dtype}, which is not supported")
        if type(array) not in self._plain and (
            type(array).__torch_dispatch__ is not self._torch.Tensor.__torch_dispatch__
        ):
            raise UnsupportedError(f"is a {type(array).__name__}; pass a plain tensor")
        if array.is_neg():
            raise UnsupportedError("is negated lazily; call .resolve_neg()")
        if array.is_conj():
            raise UnsupportedError("is conjugated lazily; call .resolve_conj()")
        address, shape, dtype = array.data_ptr(), array.shape, element.numpy
        if not array.is_cpu:
            return None
        if not address:
            if array.numel():
                raise InputError("has no storage")
            return np.empty(shape, dtype)
        window: Any = _Window.from_address(address)
        window.owner = array
        if array.is_contiguous():
            return np.ndarray(shape, dtype, window)
        return np.ndarray(shape, dtype, window, 0, [s * dtype.itemsize for s in array.stride()])

    def wrap(self, memory: Array, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        if dtype.kind == "V":  # bfloat16
            return self._torch.from_numpy(memory.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(memory)

    def assign(self, array: Any, memory: Array) -> None:
        array.copy_(self.wrap(memory, memory.shape, memory.dtype, array))  # so that autograd knows

    def note_write(self, array: Any) -> None:
        if not array.is_inference():  # which has no version
            self._torch.autograd.graph.increment_version(array)


class OnHost(Adapter):
    """Results are of the library's own kind if it follows the array API, and else NumPy's."""

    def adopt(self, array: Any) -> Array | None:
        return np.from_dlpack(array) if array.__dlpack_device__()[0] in _DLPACK_HOST else None

    def wrap(self, memory: Array, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        standard = hasattr(like, "__array_namespace__")
        return like.__array_namespace__().from_dlpack(memory) if standard else memory

    def assign(self, array: Any, memory: Array) -> None:
        np.copyto(np.from_dlpack(array), memory)
