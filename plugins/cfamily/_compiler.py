"""Find a C or C++ compiler on the host, and build shared libraries with it."""

import functools
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import attrs

from treadle import BackendError
from treadle.pipeline import digest
from treadle.plugins.cfamily._watchdog import temporary_folder, watchdog

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLAGS = (
    *("-fPIC", "-Wno-psabi", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *(("-march=native", "-mprefer-vector-width=512") if _X86 else ("-mcpu=native",)),
)
# The variable that chooses a compiler, the usual names, and the Debian package.
_LANGUAGES = {
    "c": ("CC", ["cc", "gcc", "clang"], "gcc"),
    "c++": ("CXX", ["c++", "g++", "clang++"], "g++"),
}
# The lines of /proc/cpuinfo that a native build depends on: on x86, Arm, RISC-V and POWER.
_IDENTIFYING = (
    *("vendor_id", "cpu family", "model", "model name", "flags"),
    *("CPU implementer", "CPU part", "Features", "isa", "cpu"),
)


@functools.cache
def processor() -> dict[str, str]:
    """What the operating system says of the processor's model and features.

    If it says nothing, the host's name stands in, so that two machines never pass for one.
    """
    try:
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        pairs = (line.partition(":") for line in lines)
        fields = {key.strip(): value.strip() for key, _, value in pairs}
    except OSError:
        fields = {"model name": _brand()}
    known = {key: fields[key] for key in _IDENTIFYING if fields.get(key)}
    return known or {"host": platform.node()}


def _brand() -> str:
    command = ["sysctl", "-n", "machdep.cpu.brand_string"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def _c_library() -> str | None:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        return None


def _installed(program: str) -> tuple[str, int, int]:
    status = os.stat(program)
    return os.path.realpath(program), status.st_size, status.st_mtime_ns


@attrs.frozen
class HostCompiler:
    """A command that builds for the processor at hand, and contracts no arithmetic."""

    _command: tuple[str, ...]

    @classmethod
    def find(cls, language: str, *flags: str) -> "HostCompiler":
        """The compiler of `c` or `c++`. Flags in `CC` or `CXX` override the given ones."""
        variable, usual, package = _LANGUAGES[language]
        chosen = shlex.split(os.environ.get(variable, ""))
        end = next((k for k, word in enumerate(chosen) if word.startswith("-")), len(chosen))
        for name in chosen[:1] or usual:
            if path := shutil.which(name):
                return cls((path, *chosen[1:end], *_FLAGS, *flags, *chosen[end:], "-x", language))
        what = (
            f"{variable} names {chosen[0]!r}, which was not found"
            if chosen
            else f"no {language.upper()} compiler was found"
        )
        raise BackendError(
            f"{what}. Install GCC or Clang (apt-get install {package}; xcode-select --install),"
            f" or set {variable}."
        )

    @functools.cached_property
    def identity(self) -> str:
        """Changes with the compiler, the C library or the processor. It starts no compiler."""
        # In `ccache gcc`, the compiler is the second word.
        words = itertools.takewhile(lambda word: not word.startswith("-"), self._command)
        programs = [_installed(path) for word in words if (path := shutil.which(word))]
        return digest((self._command, programs, _c_library(), platform.machine(), processor()))

    def build(self, source: str) -> bytes:
        """A shared library, which may call the C library and its mathematics."""
        try:
            with temporary_folder() as folder:
                library = folder / "module.so"
                self.run("-shared", "-pthread", "-o", str(library), "-lm", source=source)
                return library.read_bytes()
        except OSError as error:
            raise BackendError(
                f"cannot build a library: {error}. TMPDIR must name a folder that has room."
            ) from None

    def run(self, *arguments: str, source: str) -> bytes:
        """What the compiler prints."""
        command = [*self._command, "-", *arguments]
        try:
            status, output, complaints = _run(command, source.encode())
        except OSError as error:
            raise BackendError(f"cannot start {self._command[0]}: {error.strerror}") from None
        if status:
            raise BackendError(
                f"{shlex.join(command)} failed:\n{complaints.decode(errors='replace')[:4000]}"
            )
        return output


def _run(command: list[str], given: bytes) -> tuple[int, bytes, bytes]:
    """The exit status, the output and the messages.

    It waits on no pipe, which a child that another thread forks would hold open. With `close_fds`,
    `subprocess` would make one of its own.
    """
    with (
        tempfile.TemporaryFile() as source,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as messages,
        watchdog() as watch,
    ):
        source.write(given)
        source.seek(0)
        process = subprocess.Popen(
            command, stdin=source, stdout=output, stderr=messages, close_fds=False
        )
        try:
            watch(process.pid)
            process.wait()
        finally:
            process.wait()  # after an interrupt: to kill it would orphan its own children
        output.seek(0)
        messages.seek(0)
        return process.returncode, output.read(), messages.read()
