"""One OpenCL device, through pyopencl."""

import contextlib
import ctypes
import functools
import os
import platform
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import pyopencl as cl

from treadle import BackendError
from treadle.ir import Array, DeviceClass, Kernel, NameSupply, Traits
from treadle.plugins.cfamily import emit_kernel
from treadle.plugins.opencl._dialect import OpenCLC, OpenCLOnCpu
from treadle.runtime import Call, Device, Source

_ENVIRONMENT = ("PYOPENCL_BUILD_OPTIONS", "POCL_EXTRA_BUILD_FLAGS", "POCL_LLVM_CPU_NAME")


def _release_freed_memory() -> None:
    """A driver compiles inside this process, and glibc holds on to what its threads have freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


@attrs.define
class _Function:
    """A kernel, and the sizes that it was last given: pyopencl is slow to set a scalar."""

    kernel: cl.Kernel
    sizes: tuple[int, ...] = ()

    def bind(self, buffers: Sequence[cl.Buffer], sizes: tuple[int, ...]) -> cl.Kernel:
        for position, buffer in enumerate(buffers):
            self.kernel.set_arg(position, buffer)
        if sizes != self.sizes:
            self.sizes = ()  # in case of an interrupt
            for position, size in enumerate(sizes, len(buffers)):
                self.kernel.set_arg(position, np.int64(size))
            self.sizes = sizes
        return self.kernel


class OpenCLDevice(Device):
    """All work goes through one in-order queue."""

    def __init__(self, handle: cl.Device) -> None:
        self.name, self._handle, self._pid = "opencl", handle, os.getpid()
        self.description = (
            f"{handle.name.strip()} ({handle.vendor.strip()}; {handle.platform.name})"
        )
        self.on_cpu = not handle.type & cl.device_type.GPU and bool(
            handle.type & cl.device_type.CPU
        )
        self.dialect = "cpu" if self.on_cpu else "portable"
        exact = handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
        self._lock = threading.Lock()  # a kernel object holds its arguments

    @functools.cached_property
    def traits(self) -> Traits:
        handle = self._handle
        width = max(16, min(64, 4 * handle.native_vector_width_float)) if self.on_cpu else 16
        return Traits(
            device_class=DeviceClass.CPU if self.on_cpu else DeviceClass.GPU,
            vector_bytes=width,
            vector_registers=32
            if width == 64 or platform.machine() in ("aarch64", "arm64")
            else 16,
            max_threads=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
            local_bytes=handle.local_mem_size,
            float64=bool(handle.double_fp_config),
        )

    @functools.cached_property
    def _queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(cl.Context([self._handle]))

    @contextlib.contextmanager
    def _driver(self, action: str) -> Iterator[cl.CommandQueue]:
        if os.getpid() != self._pid:
            raise BackendError("OpenCL cannot be used after a fork; start processes with 'spawn'")
        try:
            with self._lock:
                queue = self._queue
            yield queue
        except cl.Error as error:
            raise BackendError(f"{self.name} failed to {action}: {str(error)[:4000]}") from None

    def emit(self, kernel: Kernel, names: NameSupply) -> Source:
        return emit_kernel(kernel, names, OpenCLOnCpu() if self.on_cpu else OpenCLC())

    def toolchain(self) -> str:
        handle = self._handle
        versions = handle.platform.version, handle.version, handle.driver_version
        settings = (os.environ.get(name, "") for name in _ENVIRONMENT)
        return "\n".join((self.description, *versions, *self._options, *settings))

    def _program(self, program: cl.Program) -> cl.Program:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            program.build(self._options, cache_dir=False)  # type: ignore[arg-type]
        return program

    def build(self, source: str) -> bytes:
        with self._driver("build a module") as queue:
            binary = bytes(self._program(cl.Program(queue.context, source)).binaries[0])
        _release_freed_memory()
        return binary

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[_Function]:
        with self._driver("load a module") as queue:
            program = self._program(cl.Program(queue.context, [self._handle], [binary]))
            return [_Function(cl.Kernel(program, name)) for name in names]

    def allocate(self, nbytes: int) -> cl.Buffer:
        with self._driver(f"allocate {nbytes} bytes") as queue:
            return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def mirror(self, array: Array, *, filled: bool) -> cl.Buffer:
        if not array.nbytes or not (filled or self.on_cpu):
            return self.allocate(array.nbytes)
        access = cl.mem_flags.READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY
        sharing = cl.mem_flags.USE_HOST_PTR if self.on_cpu else cl.mem_flags.COPY_HOST_PTR
        with self._driver(f"allocate {array.nbytes} bytes") as queue:
            return cl.Buffer(queue.context, access | sharing, hostbuf=array)

    def launcher(self, calls: Sequence[Call], threads: int) -> Callable[[Sequence[Any]], None]:
        def launch(memory: Sequence[Any]) -> None:
            with self._driver("launch a kernel") as queue, self._lock:
                try:
                    for function, slots, sizes, groups, width in calls:
                        kernel = function.bind([memory[slot] for slot in slots], sizes)
                        cl.enqueue_nd_range_kernel(queue, kernel, (groups * width,), (width,))
                except BaseException:
                    queue.finish()  # what was queued may be using the caller's arrays
                    raise

        return launch

    def finish(self, results: Sequence[tuple[Any, Array]]) -> None:
        with self._driver("finish") as queue:
            try:
                # On shared memory a driver sees that source and target are one, and skips the copy.
                copies = [
                    cl.enqueue_copy(queue, a, m, is_blocking=False) for m, a in results if a.nbytes
                ]
            finally:
                queue.finish()
            del copies

    def download(self, memory: cl.Buffer, target: Array) -> None:
        with self._driver("copy an array") as queue:
            cl.enqueue_copy(queue, target, memory, is_blocking=True)
