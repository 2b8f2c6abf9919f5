"""pyopencl's arrays as arguments and results, in their own context and on their own queue."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from treadle import InputError
from treadle.plugins.opencl._device import OpenCLDevice
from treadle.runtime import Adapter, BorrowedArray


def _address(memory: Any) -> int:
    """Buffers have no addresses, so each gets a range of its own, which its sub-buffers share."""
    if not isinstance(memory, cl.MemoryObjectHolder):
        return int(memory.svm_ptr)
    whole: Any = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or memory
    return int((whole.int_ptr << 64) + memory.get_info(cl.mem_info.OFFSET))


class PyOpenCLArrays(Adapter):
    def __init__(self, devices: Callable[[], Sequence[OpenCLDevice]]) -> None:
        self._devices = devices

    def _device(self, array: Any) -> OpenCLDevice:
        if array.queue is not None:
            handle = array.queue.device
        elif array.context is not None and len(array.context.devices) == 1:
            (handle,) = array.context.devices
        else:
            raise InputError("has no queue to say which device it is on; call .with_queue(queue)")
        for device in self._devices():
            if device.handle == handle:
                return device.within(array.context)
        raise InputError(f"is on {handle.name.strip()}, which is not among treadle.devices()")

    def adopt(self, array: Any) -> BorrowedArray:
        device = self._device(array)
        memory = array.base_data if array.size else device.allocate(0)
        return BorrowedArray(
            device,
            tuple(map(int, array.shape)),
            array.dtype,
            memory,
            strides=tuple(map(int, array.strides)),
            offset=int(array.offset),
            address=_address(memory),
        )

    def ordered(self, arrays: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
        queues = list(dict.fromkeys(a.queue for a in arrays if a.queue is not None))
        events = [event for array in arrays for event in array.events]
        return self._device(arrays[0]).after(queues, events)

    def wrap(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        place = like.context if like.queue is None else like.queue
        return cl.array.Array(place, shape, dtype, allocator=like.allocator, data=memory)

    def assign(self, array: Any, memory: Any) -> None:
        if array.size:
            self._device(array).spread(memory, array)
