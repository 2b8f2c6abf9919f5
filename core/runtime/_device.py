"""What a backend must provide."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import numpy as np

from treadle._errors import BackendError
from treadle.ir import Array, Kernel, NameSupply, Traits
from treadle.runtime._export import Export, Exported
from treadle.runtime._memory._adapter import Adapter

if TYPE_CHECKING:
    from treadle.runtime._running._arena import Arena, Driver


@attrs.frozen
class Source:
    """One kernel in a device's language. Kernels of one module share equal `support` pieces."""

    name: str
    text: str
    support: tuple[str, ...] = ()


@attrs.define  # not frozen, which is slower to make: a decoder makes new ones in every call
class Call:
    """One launch with its sizes filled in. It has at least one group.

    A kernel that `takes_error_word` gets that word, one int64, as its last buffer.
    """

    function: Any
    slots: tuple[int, ...]
    sizes: tuple[int, ...]
    groups: int
    threads: int


class Device:
    """Something that runs kernels. Its functions and its memory are opaque to the core."""

    name: str
    """What selects it as a `backend`, such as `opencl:0`. With `@` and more after that, it is the
    same hardware in a context of the caller's."""
    description: str
    emit_options: object = None
    """Plain data for whatever `emit` depends on beside the kernel and the traits. It is hashed."""
    default_pipeline = "default"
    runs_graphs = False
    """Whether it evaluates the graph itself, so that nothing is scheduled."""
    runs_ir = False
    """Whether its functions are the kernels themselves, so that nothing is built."""
    emulated = False
    """Whether it only imitates the hardware of its traits, so that `gpu` never chooses it."""
    survives_fork = False
    """Whether it works in a forked child, where `verify` can then let a kernel crash."""
    shares_host_memory = False
    """Whether `mirror` copies nothing, so that a strided host array is best read in place."""
    runs_on_arrays = False
    """Whether its memory is NumPy arrays, so that a call needs neither `mirror` nor `finish`."""
    builds_in_parallel = True
    """Whether several calls of `build` work at once, so that it pays to split a program up."""
    exports_host_calls = False
    """Whether its `exporter` can call the `symbol` of a host call."""

    @property
    def traits(self) -> Traits:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<device {self.name}: {self.description}>"

    def require_hardware(self) -> None:
        """Raise `BackendError` if code can be generated for this device, but not run."""

    def emit(self, kernel: Kernel, names: NameSupply) -> Source:
        """The kernel's source. Its parameters are the buffers, the error word, then the sizes."""
        raise NotImplementedError

    def toolchain(self) -> str:
        """All that decides a binary beside its source: compiler or driver, flags and target."""
        raise NotImplementedError

    def build(self, source: str) -> bytes:
        """Compile a module. Several threads may call this at once."""
        raise NotImplementedError

    def pending_build(self) -> Callable[[], object] | None:
        """What the first launch would have to build, such as a runtime library, if anything.

        Another thread may do that while a program's kernels are scheduled.
        """
        return None

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[Any]:
        """The named functions of a module."""
        raise NotImplementedError

    def allocate(self, nbytes: int) -> Any:
        """Memory with any contents, aligned for every vector. `nbytes` may be zero.

        If there is too little, this and `mirror` raise `MemoryError`.
        """
        raise NotImplementedError

    def mirror(self, array: Array, *, filled: bool) -> Any:
        """Memory for a contiguous host array, shared if possible. `filled` wants its contents."""
        raise NotImplementedError

    def launcher(self, calls: Sequence[Call], threads: int) -> Callable[[Sequence[Any]], None]:
        """A function that starts the calls in order, given the memory of each slot.

        `threads` is how many host threads it may use. Several threads may call it at once.
        """
        raise NotImplementedError

    def bind(
        self, calls: Sequence[Call], threads: int, memory: Sequence[Any], *, slots: Sequence[int]
    ) -> Callable[[Sequence[Any]], None]:
        """A launcher that is given only the memory of `slots`, and takes the rest from `memory`.

        One thread calls it at a time, and it must not keep what it is given.
        """
        launch, current = self.launcher(calls, threads), list(memory)

        def bound(given: Sequence[Any]) -> None:
            try:
                for slot, one in zip(slots, given, strict=True):
                    current[slot] = one
                launch(current)
            finally:
                for slot in slots:
                    current[slot] = None

        return bound

    def driver(self, arena: "Arena") -> "Driver | None":
        """What carries out a plan that has loops, branches or run-time sizes, in an arena.

        With None, Python walks the plan and starts each kernel through `launcher`. On a device that
        `runs_on_arrays`, a driver must start no kernel after one that has failed.
        """
        return None

    def finish(self, results: Sequence[tuple[Any, Array]]) -> None:
        """Wait for all launches, and bring each memory's contents to the array it mirrors."""
        raise NotImplementedError

    def download(self, memory: Any, target: Array) -> None:
        """Copy the start of memory from `allocate` to a flat host array of one or more bytes."""
        raise BackendError(f"{self.name} cannot copy an array that it keeps to the host")

    def exporter(self) -> Callable[[Export], Exported]:
        """What writes a program for this device as files that need no Python."""
        raise BackendError(f"{self.name} cannot export a program. Use --backend cpu.")

    def exporting_for(self, traits: Traits) -> "Device":
        """The device that writes the source of an export for a processor with these traits."""
        return self

    def expose(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """Memory from `allocate` as an array that speaks DLPack, or None if there is none."""
        if not (self.runs_on_arrays or self.runs_graphs):
            return None
        array = np.ndarray(shape, dtype, memory)
        array.flags.writeable = False
        return array


class Backend:
    """A family of devices."""

    name: ClassVar[str]

    def devices(self) -> Sequence[Device]:
        """The devices that can run here, the best first. If none, `BackendError` gives the fix."""
        raise NotImplementedError

    def adapter(self, kind: type) -> Adapter | None:
        """What brings arrays of this type to its devices. It must import nothing to say no."""
        return None

    def device(self, selector: str | None) -> Device:
        """The device for what follows the colon in `backend`: a number or part of a description."""
        devices = self.devices()
        for number, device in enumerate(devices):
            described = (
                selector
                and not selector.isdigit()
                and selector.lower() in device.description.lower()
            )
            if described or selector in (None, str(number)):
                return device
        listed = "".join(f"\n  {device.name}  {device.description}" for device in devices)
        raise BackendError(f"backend {self.name!r} has no device {selector!r}. It has:{listed}")
