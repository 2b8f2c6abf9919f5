"""Set kernels' arguments and queue them, with as little work on the host as can be."""

import threading
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import pyopencl as cl

from treadle import BackendError
from treadle.runtime import Call


@attrs.define
class Function:
    """A kernel, and the sizes that it was last given: pyopencl is slow to set a scalar."""

    program: cl.Program
    name: str
    _kernel: cl.Kernel = attrs.field(init=False)
    _sizes: tuple[int, ...] = ()
    _lock: threading.Lock = attrs.Factory(threading.Lock)  # a kernel object holds its arguments

    @_kernel.default
    def fresh(self) -> cl.Kernel:
        return cl.Kernel(self.program, self.name)

    def thread_limit(self, device: cl.Device) -> int:
        """How large a group of this kernel may be, which depends on the registers that it uses."""
        return self._kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)

    def check_threads(self, device: cl.Device) -> None:
        """Refuse a kernel that was written for larger groups than the driver can start."""
        required = cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE
        shape: Any = self._kernel.get_work_group_info(required, device)
        threads = shape[0]
        if threads > (limit := self.thread_limit(device)):
            raise BackendError(
                f"{self.name} has {threads} threads in a group, but on {device.name.strip()} the"
                f" driver allows this kernel only {limit}. Give it a schedule with smaller groups"
                " ('treadle tune' tries some), or choose another device."
            )

    def enqueue(self, queue: cl.CommandQueue, call: Call, memory: Sequence[Any]) -> None:
        kernel, sizes, width = self._kernel, call.sizes, call.threads
        with self._lock:
            for position, slot in enumerate(call.slots):
                kernel.set_arg(position, memory[slot])
            if sizes != self._sizes:
                self._sizes = ()  # in case of an interrupt
                _set_sizes(kernel, call)
                self._sizes = sizes
            cl.enqueue_nd_range_kernel(queue, kernel, (call.groups * width,), (width,))

    def enqueue_over(self, queue: cl.CommandQueue, items: int, buffers: Sequence[Any]) -> None:
        """Start a kernel that has no sizes, in work-groups of the driver's choice."""
        with self._lock:
            for position, buffer in enumerate(buffers):
                self._kernel.set_arg(position, buffer)
            cl.enqueue_nd_range_kernel(queue, self._kernel, (items,), None)


def _set_sizes(kernel: cl.Kernel, call: Call) -> None:
    for position, size in enumerate(call.sizes, len(call.slots)):
        kernel.set_arg(position, np.int64(size))


class Preset:
    """Launches with a kernel object each, on which only the memory of `slots` is left to set."""

    def __init__(self, calls: Sequence[Call], memory: Sequence[Any], slots: Sequence[int]) -> None:
        places = {slot: place for place, slot in enumerate(slots)}
        self._open: list[tuple[cl.Kernel, int, int]] = []
        self._launches: list[tuple[cl.Kernel, tuple[int], tuple[int]]] = []
        self._memory = tuple(memory)  # a kernel does not keep its arguments alive
        for call in calls:
            kernel = call.function.fresh()
            for position, slot in enumerate(call.slots):
                if slot in places:
                    self._open.append((kernel, position, places[slot]))
                else:
                    kernel.set_arg(position, memory[slot])
            _set_sizes(kernel, call)
            self._launches.append((kernel, (call.groups * call.threads,), (call.threads,)))

    def enqueue(self, queue: cl.CommandQueue, given: Sequence[Any]) -> None:
        for kernel, position, place in self._open:
            kernel.set_arg(position, given[place])
        enqueue = cl.enqueue_nd_range_kernel
        for kernel, items, width in self._launches:
            enqueue(queue, kernel, items, width)
