"""Find the C compiler, learn what it targets, and build with it."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import attrs

from treadle import BackendError
from treadle.ir import DeviceClass, Traits
from treadle.pipeline import digest
from treadle.runtime import cached

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLAGS = (
    *("-O2", "-std=gnu11", "-fPIC", "-w", "-Wno-psabi"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *(("-march=native", "-mprefer-vector-width=512") if _X86 else ("-mcpu=native",)),
)


@functools.cache
def processor() -> dict[str, str]:
    """What the operating system says of the processor's model and features."""
    try:
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        brand = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return {"model name": subprocess.run(brand, capture_output=True, text=True).stdout.strip()}
    fields = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)
    }
    return {
        key: fields[key] for key in ("model name", "flags", "CPU part", "Features") if key in fields
    }


@attrs.frozen
class Toolchain:
    """A compiler command. Flags in `CC` override the default ones."""

    command: tuple[str, ...]

    @classmethod
    def find(cls) -> "Toolchain":
        chosen = shlex.split(os.environ.get("CC", ""))
        for name in chosen[:1] or ["cc", "gcc", "clang"]:
            if path := shutil.which(name):
                return cls((path, *chosen[1:]))
        what = (
            f"CC names {chosen[0]!r}, which was not found" if chosen else "no C compiler was found"
        )
        raise BackendError(
            f"{what}. Install GCC or Clang (apt-get install gcc; xcode-select --install),"
            " or set CC."
        )

    @functools.cached_property
    def identity(self) -> str:
        """Changes with the compiler or the processor. Working it out starts no compiler."""
        status = os.stat(self.command[0])
        compiler = os.path.realpath(self.command[0]), status.st_size, status.st_mtime_ns
        return digest((self.command, compiler, _FLAGS, platform.machine(), processor()))

    @functools.cached_property
    def traits(self) -> Traits:
        macros = cached(
            digest(("macros", self.identity)), lambda: self._run("-dM", "-E", source="")
        )
        width = 64 if b"__AVX512F__" in macros else 32 if b"__AVX2__" in macros else 16
        return Traits(
            device_class=DeviceClass.CPU,
            vector_bytes=width,
            vector_registers=32 if width == 64 or b"__aarch64__" in macros else 16,
            max_threads=1024,
            local_bytes=64 * 1024,
        )

    def build(self, source: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
            library = Path(folder, "module.so")
            self._run("-shared", "-pthread", "-o", str(library), "-lm", source=source)
            return library.read_bytes()

    def _run(self, *arguments: str, source: str) -> bytes:
        flags = next(
            (k for k, word in enumerate(self.command) if word[0] == "-"), len(self.command)
        )
        command = [
            *self.command[:flags],
            *_FLAGS,
            *self.command[flags:],
            "-x",
            "c",
            "-",
            *arguments,
        ]
        try:
            done = subprocess.run(command, input=source.encode(), capture_output=True)
        except OSError as error:
            raise BackendError(f"cannot start {self.command[0]}: {error.strerror}") from None
        if done.returncode:
            raise BackendError(
                f"{shlex.join(command)} failed:\n{done.stderr.decode(errors='replace')[:4000]}"
            )
        return done.stdout
