"""The `c99` backend: ISO C with no extensions, built by the host's compiler, on one thread."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from treadle.ir import Array, DeviceClass, DType, Kernel, NameSupply, Space, Traits, kernel_sizes
from treadle.pipeline import hook
from treadle.plugins import cfamily
from treadle.runtime import Backend, Call, Device, Source

TREADLE_API = 1

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_longlong)


class IsoC(cfamily.Dialect):
    """C99 has no vectors, so one is a struct and the emitter works on it lane by lane."""

    restrict = "restrict"
    vector_arithmetic = False
    narrow_indices = False
    group_id = "group"

    def frame(self, kernel: Kernel, name: str, parameters: Sequence[str], body: str) -> str:
        pointers = sum("*" in parameter for parameter in parameters)
        unpacked = "".join(
            f"  {parameter} = {f'buffers[{k}]' if k < pointers else f'sizes[{k - pointers}]'};\n"
            for k, parameter in enumerate(parameters)
        )
        return (
            f"void {name}(void* const* buffers, const long long* sizes, long long groups) {{\n"
            f"{unpacked}  for (long long group = 0; group < groups; group++) {{\n{body}\n  }}\n}}"
        )

    def array(self, space: Space, element: str, name: str, size: int) -> str:
        return f"{element} {name}[{size}];"

    def math(self, name: str, dtype: DType) -> str:
        self.need("#include <math.h>")
        return super().math(name, dtype)

    def atomic_add(self, dtype: DType, space: Space, pointer: str, value: str) -> str:
        unsigned = "(unsigned)" * (dtype.kind == "i")  # so that an overflow wraps
        return f"*({pointer}) += {unsigned}{value}"

    def vector(self, dtype: DType, lanes: int) -> str:
        name = cfamily.short_name(dtype, lanes)
        self.need(f"typedef struct {{ {self.scalar(dtype)} lane[{lanes}]; }} {name};")
        return name

    def assemble(self, dtype: DType, scalars: Sequence[str]) -> str:
        return f"({self.vector(dtype, len(scalars))}){{{{{', '.join(scalars)}}}}}"

    def lane(self, vector: str, number: int) -> str:
        return f"{vector}.lane[{number}]"

    def load(self, dtype: DType, lanes: int, space: Space, pointer: str) -> str:
        return self.assemble(dtype, [f"({pointer})[{k}]" for k in range(lanes)])

    def store(self, dtype: DType, lanes: int, space: Space, pointer: str, value: str) -> str:
        return ", ".join(f"({pointer})[{k}] = {self.lane(value, k)}" for k in range(lanes))


class C99Device(Device):
    """Its memory is NumPy arrays."""

    name = "c99"
    description = "ISO C99 on one thread of the host"
    survives_fork = True
    traits = Traits(device_class=DeviceClass.CPU, vector_bytes=4, max_threads=1024)

    def __init__(self) -> None:
        self.compiler = cfamily.HostCompiler.find("c", "-O1", "-std=c99", "-pedantic-errors")

    def emit(self, kernel: Kernel, names: NameSupply) -> Source:
        serial = cfamily.serialise_threads(kernel)
        return cfamily.emit_kernel(serial, names, IsoC(), sizes=kernel_sizes(kernel))

    def toolchain(self) -> str:
        return self.compiler.identity

    def build(self, source: str) -> bytes:
        return self.compiler.build(source)

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[cfamily.Pointer]:
        return cfamily.load_symbols(binary, names)

    def launcher(self, calls: Sequence[Call], threads: int) -> Callable[[Sequence[Array]], None]:
        def launch(memory: Sequence[Array]) -> None:
            for call in calls:
                buffers = np.array([memory[slot].ctypes.data for slot in call.slots], np.uintp)
                sizes = np.array(call.sizes, np.int64)
                _ENTRY(call.function.address)(buffers.ctypes.data, sizes.ctypes.data, call.groups)

        return launch

    def allocate(self, nbytes: int) -> Array:
        return np.empty(nbytes, np.uint8)

    def mirror(self, array: Array, *, filled: bool) -> Array:
        return array

    def finish(self, results: Sequence[tuple[Array, Array]]) -> None:
        """Launches return when they are done, and write the caller's arrays directly."""

    def download(self, memory: Array, target: Array) -> None:
        ctypes.memmove(target.ctypes.data, memory.ctypes.data, target.nbytes)


class C99(Backend):
    """ISO C99 with no extensions, on one thread."""

    name = "c99"

    def devices(self) -> Sequence[Device]:
        return [C99Device()]


@hook
def treadle_backends() -> list[Backend]:
    return [C99()]
