"""Choose the C compiler's flags, and learn what it targets."""

import functools

from treadle.ir import DeviceClass, Traits
from treadle.pipeline import digest
from treadle.plugins.cfamily import HostCompiler
from treadle.runtime import cached


def find_compiler() -> HostCompiler:
    return HostCompiler.find("c", "-O2", "-std=gnu11", "-w")


@functools.cache
def target_traits(compiler: HostCompiler) -> Traits:
    macros = cached(
        digest(("macros", compiler.identity)), lambda: compiler.run("-dM", "-E", source="")
    )
    width = 64 if b"__AVX512F__" in macros else 32 if b"__AVX2__" in macros else 16
    return Traits(
        device_class=DeviceClass.CPU,
        vector_bytes=width,
        vector_registers=32 if width == 64 or b"__aarch64__" in macros else 16,
        max_threads=1024,
        local_bytes=64 * 1024,
    )
