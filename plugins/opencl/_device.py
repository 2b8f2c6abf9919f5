"""One OpenCL device, through pyopencl."""

import contextlib
import ctypes
import functools
import itertools
import os
import platform
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import pyopencl as cl

from treadle import BackendError
from treadle.ir import Array, DeviceClass, DType, Kernel, NameSupply, Traits
from treadle.pipeline import digest
from treadle.plugins.cfamily import emit_kernel, processor
from treadle.plugins.opencl._arithmetic import Arithmetic
from treadle.plugins.opencl._dialect import OpenCLC, OpenCLOnCpu
from treadle.plugins.opencl._launch import Function, Preset
from treadle.plugins.opencl._linker import require_linker
from treadle.runtime import Call, Device, Source, cached

_POCL = "Portable Computing Language"
_FORKED = "OpenCL cannot be used after a fork; start processes with 'spawn'"
_PROBE = "__kernel void probe(__global int* x) { x[0] = 1; }"
_ANSWER_SECONDS = 3.0
_ENVIRONMENT = ("PYOPENCL_BUILD_OPTIONS", "POCL_EXTRA_BUILD_FLAGS", "POCL_LLVM_CPU_NAME")
# On PoCL a kernel object takes 300 us to make and saves 1.3 us a launch. A program without sizes
# pays that once, while it warms up; one with sizes would pay it again for each of their values.
_CALLS_BEFORE_PRESET, _WITH_SIZES = 3, 200
_SHORTAGES = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
# OpenCL's own copies take neither negative strides nor more than two of them.
_SPREAD = """
__kernel void spread(__global const uchar* from, __global uchar* to, __global const long* layout) {
  long item = get_global_id(0), rest = item, place = layout[0], width = layout[1];
  for (long axis = layout[3]; axis--; rest /= layout[4 + 2 * axis])
    place += rest % layout[4 + 2 * axis] * layout[5 + 2 * axis];
  for (long k = 0; k < width; k++)
    to[place + (layout[2] ? width - 1 - k : k)] = from[item * width + k];
}
"""


@contextlib.contextmanager
def _quiet_compiler() -> Iterator[None]:
    """Builds overlap, and `catch_warnings` in one thread would undo the filters of another."""
    filters: Any = warnings.filters
    filters.insert(0, own := ("ignore", None, cl.CompilerWarning, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the program has reset them
            filters.remove(own)


def _release_freed_memory() -> None:
    """A driver compiles inside this process, and glibc holds on to what its threads have freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


class _Current(threading.local):
    queue: cl.CommandQueue | None = None


class OpenCLDevice(Device):
    """A device in one context. Work goes to the caller's queue if there is one, or to its own."""

    def __init__(self, handle: cl.Device) -> None:
        self.name, self.handle, self._pid = "opencl", handle, os.getpid()
        device, vendor = handle.name.strip(), handle.vendor.strip()
        self.description = f"{device} ({vendor}; {handle.platform.name})"
        is_gpu = handle.type & cl.device_type.GPU
        self.on_cpu = not is_gpu and bool(handle.type & cl.device_type.CPU)
        self._arithmetic = Arithmetic.of(handle)
        self.emit_options = "cpu" if self.on_cpu else "portable", attrs.astuple(self._arithmetic)
        self._options = ["-w"]
        if self._arithmetic.divides_exactly:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._max_threads = min(handle.max_work_group_size, handle.max_work_item_sizes[0])
        if self.on_cpu:
            # PoCL's own cache goes by LLVM's name for the processor, and one name may cover
            # processors with other features. Options are part of its key, and of ours.
            self._options.append(f"-DTR_PROCESSOR_{digest(processor())[:16]}")
        self.shares_host_memory = self.on_cpu
        # PoCL compiles each kernel at its first launch, one at a time, into a cache of its own.
        # Asked for a binary, it compiles them all again in a slower form that it never launches.
        self._keeps_binaries = handle.platform.name == _POCL
        self.builds_in_parallel = not self._keeps_binaries
        self._lock, self._current = threading.Lock(), _Current()
        self._context: cl.Context | None = None
        self._builder: OpenCLDevice | None = None
        self._by_context = weakref.WeakValueDictionary[int, OpenCLDevice]()
        self._numbers = itertools.count(1)

    def within(self, context: cl.Context) -> "OpenCLDevice":
        """This device in a caller's context, which lives no longer than its programs."""
        self.require_hardware()
        with self._lock:
            if (device := self._by_context.get(context.int_ptr)) is None:
                device = self._by_context[context.int_ptr] = OpenCLDevice(self.handle)
                device.name = f"{self.name}@{next(self._numbers)}"
                device._context, device._builder, device._pid = context, self, self._pid
                device._max_threads = self._max_threads
            return device

    def find_within(self, name: str) -> "OpenCLDevice | None":
        """The device of this name among those that `within` has made."""
        self.require_hardware()
        with self._lock:
            return next((d for d in self._by_context.values() if d.name == name), None)

    @functools.cached_property
    def traits(self) -> Traits:
        handle = self.handle
        width = max(16, min(64, 4 * handle.native_vector_width_float)) if self.on_cpu else 16
        has_32_registers = width == 64 or platform.machine() in ("aarch64", "arm64")
        return Traits(
            device_class=DeviceClass.CPU if self.on_cpu else DeviceClass.GPU,
            vector_bytes=width,
            vector_registers=32 if has_32_registers else 16,
            max_threads=self._max_threads,
            local_bytes=handle.local_mem_size,
            lacks=() if handle.double_fp_config else (DType.FLOAT64,),
        )

    @functools.cached_property
    def _own_queue(self) -> cl.CommandQueue:
        # Intel's driver disowns a context that only a queue holds.
        self._context = self._context or cl.Context([self.handle])
        return cl.CommandQueue(self._context, self.handle)

    def require_hardware(self) -> None:
        if os.getpid() != self._pid:
            raise BackendError(_FORKED)

    def probe(self) -> None:
        """Raise `BackendError` if the device does not work, and learn how large a group may be."""
        self._require_linker()
        # Some drivers list a device on which every build fails.
        binary = cached(digest((_PROBE, self.toolchain())), lambda: self.build(_PROBE))
        if not self.on_cpu:
            # A GPU's driver may allow each kernel fewer threads than it allows the device.
            with self._driver("describe a kernel"):
                (function,) = self.load(binary, ["probe"])
                self._max_threads = min(self._max_threads, function.thread_limit(self.handle))

    def _require_linker(self) -> None:
        if self.on_cpu and self.handle.platform.name == _POCL:
            require_linker(self.handle.platform.version, self.handle.name)

    def check_for_threads(self) -> None:
        """A driver that a parent process started takes commands, and has no thread to do them."""
        with self._driver("answer") as queue:
            event = cl.enqueue_fill_buffer(queue, self.allocate(4), np.zeros(1, np.int32), 0, 4)
            queue.flush()
            deadline = time.monotonic() + _ANSWER_SECONDS
            while event.command_execution_status > cl.command_execution_status.COMPLETE:
                if time.monotonic() > deadline:
                    self._pid = 0
                    return
                time.sleep(0.001)

    def _queue(self) -> cl.CommandQueue:
        if os.getpid() != self._pid:
            raise BackendError(_FORKED)
        if (queue := self._current.queue) is None:
            with self._lock:
                queue = self._current.queue = self._own_queue
        return queue

    def _failure(self, action: str, error: cl.Error) -> BackendError:
        return BackendError(f"{self.name} failed to {action}: {str(error)[:4000]}")

    def _shortage_or_failure(self, action: str, error: cl.Error) -> Exception:
        """The runtime knows what to free on a `MemoryError`, and how much the call wanted."""
        failure = self._failure(action, error)
        return MemoryError(str(failure)) if getattr(error, "code", 0) in _SHORTAGES else failure

    @contextlib.contextmanager
    def _driver(self, action: str) -> Iterator[cl.CommandQueue]:
        """Too slow for the steps of every call, which catch errors themselves."""
        try:
            yield self._queue()
        except cl.Error as error:
            raise self._failure(action, error) from None

    @contextlib.contextmanager
    def after(
        self, queues: Sequence[cl.CommandQueue], events: Sequence[cl.Event]
    ) -> Iterator[None]:
        """Send this thread's work to the first of the queues that keeps order, after all theirs."""
        unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        with self._driver("wait for the arguments") as before:
            chosen = next((queue for queue in queues if not queue.properties & unordered), before)
            awaited = list(events)
            for other in queues:
                if other != chosen:
                    awaited.append(cl.enqueue_marker(other))
                    other.flush()
            if awaited:
                cl.enqueue_barrier(chosen, wait_for=awaited)
        self._current.queue = chosen
        try:
            yield
        finally:
            self._current.queue = before

    def emit(self, kernel: Kernel, names: NameSupply) -> Source:
        kernel = self._arithmetic.exact(kernel, f"{self.name}, {self.description},")
        return emit_kernel(kernel, names, OpenCLOnCpu() if self.on_cpu else OpenCLC())

    def toolchain(self) -> str:
        handle = self.handle
        versions = handle.platform.version, handle.version, handle.driver_version
        settings = (os.environ.get(name, "") for name in _ENVIRONMENT)
        form = "source" if self._keeps_binaries else "binary"
        return "\n".join((self.description, *versions, *self._options, *settings, form))

    def _program(self, program: cl.Program) -> cl.Program:
        with _quiet_compiler():
            program.build(self._options, [self.handle], cache_dir=False)  # type: ignore[arg-type]
        return program

    def build(self, source: str) -> bytes:
        if self._builder:  # whose context has no other device
            return self._builder.build(source)
        with self._driver("build a module") as queue:
            program = self._program(cl.Program(queue.context, source))
            binary = source.encode() if self._keeps_binaries else bytes(program.binaries[0])
        _release_freed_memory()
        return binary

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[Function]:
        with self._driver("load a module") as queue:
            self._require_linker()  # PATH may have changed since the probe
            parts = (binary.decode(),) if self._keeps_binaries else ([self.handle], [binary])
            program = self._program(cl.Program(queue.context, *parts))
            functions = [Function(program, name) for name in names]
            for function in functions:
                function.check_threads(self.handle)
            return functions

    def _buffer(self, flags: int, nbytes: int, array: Array | None) -> cl.Buffer:
        try:
            return cl.Buffer(self._queue().context, flags, nbytes, array)
        except cl.Error as error:
            raise self._shortage_or_failure(f"allocate {nbytes} bytes", error) from None

    def allocate(self, nbytes: int) -> cl.Buffer:
        # Left to itself, PoCL allocates at the first launch, and aborts the process if it cannot.
        now = cl.mem_flags.ALLOC_HOST_PTR if self.on_cpu else 0
        return self._buffer(cl.mem_flags.READ_WRITE | now, max(nbytes, 1), None)

    def mirror(self, array: Array, *, filled: bool) -> cl.Buffer:
        if not array.nbytes or not (filled or self.on_cpu):
            return self.allocate(array.nbytes)
        access = cl.mem_flags.READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY
        sharing = cl.mem_flags.USE_HOST_PTR if self.on_cpu else cl.mem_flags.COPY_HOST_PTR
        return self._buffer(access | sharing, array.nbytes, array)

    def _start(self, enqueue: Callable[[cl.CommandQueue, Any], None], memory: Any) -> None:
        try:
            queue = self._queue()
            try:
                enqueue(queue, memory)
            except BaseException:
                queue.finish()  # what was queued may be using the caller's arrays
                raise
        except cl.Error as error:
            raise self._shortage_or_failure("launch a kernel", error) from None

    def launcher(self, calls: Sequence[Call], threads: int) -> Callable[[Sequence[Any]], None]:
        def enqueue(queue: cl.CommandQueue, memory: Sequence[Any]) -> None:
            for call in calls:
                call.function.enqueue(queue, call, memory)

        return functools.partial(self._start, enqueue)

    def bind(
        self, calls: Sequence[Call], threads: int, memory: Sequence[Any], *, slots: Sequence[int]
    ) -> Callable[[Sequence[Any]], None]:
        launch, uses, fixed = super().bind(calls, threads, memory, slots=slots), 0, tuple(memory)
        due = _WITH_SIZES if any(call.sizes for call in calls) else _CALLS_BEFORE_PRESET

        def bound(given: Sequence[Any]) -> None:
            nonlocal launch, uses
            if uses == due:
                with self._driver("make a kernel"):
                    launch = functools.partial(self._start, Preset(calls, fixed, slots).enqueue)
            uses += 1
            launch(given)

        return bound

    def finish(self, results: Sequence[tuple[Any, Array]]) -> None:
        try:
            queue = self._queue()
            try:
                # On shared memory a driver sees that source and target are one, and skips the copy.
                copies = [
                    cl.enqueue_copy(queue, a, m, is_blocking=False) for m, a in results if a.nbytes
                ]
            finally:
                queue.finish()
            del copies
        except cl.Error as error:
            raise self._failure("finish", error) from None

    def download(self, memory: cl.Buffer, target: Array) -> None:
        with self._driver("copy an array") as queue:
            if isinstance(memory, cl.MemoryObjectHolder):
                cl.enqueue_copy(queue, target, memory, is_blocking=True)
            else:  # shared virtual memory, which is otherwise copied whole
                cl.enqueue_copy(queue, target, memory, is_blocking=True, byte_count=target.nbytes)

    @functools.cached_property
    def _spread(self) -> Function:
        binary = cached(digest((_SPREAD, self.toolchain())), lambda: self.build(_SPREAD))
        return self.load(binary, ["spread"])[0]

    def spread(self, memory: cl.Buffer, array: Any) -> None:
        """Copy contiguous elements to their places in a pyopencl array, and wait for that."""
        swapped, target = not array.dtype.isnative, array.base_data
        with self._driver("write to an array") as queue:
            if array.flags.c_contiguous and not swapped and isinstance(target, cl.Buffer):
                cl.enqueue_copy(
                    queue, target, memory, byte_count=array.nbytes, dst_offset=array.offset
                )
            else:
                axes = itertools.chain(*zip(array.shape, array.strides, strict=True))
                words = [array.offset, array.dtype.itemsize, swapped, array.ndim, *axes]
                layout = self.mirror(np.array(words, np.int64), filled=True)
                self._spread.enqueue_over(queue, array.size, (memory, target, layout))
            queue.finish()
