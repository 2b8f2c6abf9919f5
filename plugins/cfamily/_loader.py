"""Bring a shared library into this process."""

import _ctypes
import ctypes
import hashlib
import weakref
from collections.abc import Sequence

import attrs

from treadle import BackendError
from treadle.plugins.cfamily._watchdog import temporary_folder


@attrs.frozen
class Pointer:
    """An address in a library, which stays open while this lives."""

    address: int
    _library: ctypes.CDLL


def open_library(binary: bytes) -> ctypes.CDLL:
    """A library that stays for the life of the process."""
    # The loader knows libraries by path, so the name must say which one this is.
    name = f"treadle-{hashlib.sha256(binary).hexdigest()[:16]}.so"
    try:
        with temporary_folder() as folder:
            (folder / name).write_bytes(binary)
            return ctypes.CDLL(str(folder / name))
    except OSError as error:
        raise BackendError(
            f"cannot load compiled code: {error}."
            " TMPDIR must name a folder that has room and allows execution."
        ) from None


def load_symbols(binary: bytes, names: Sequence[str]) -> list[Pointer]:
    """Where the names lie in a library, which is closed when the last of these pointers goes."""
    library = open_library(binary)
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return [Pointer(_ctypes.dlsym(library._handle, name), library) for name in names]
