"""The C library that runs programs: the thread pool, a call from Python, and the plan's driver."""

import ctypes
import platform
from pathlib import Path

import numpy as np

from treadle import BackendError
from treadle.ir import Array
from treadle.pipeline import digest
from treadle.plugins.cfamily import HostCompiler, open_library
from treadle.runtime import cached

# In NumPy's stable ABI an array's first field is its address. Asking Python for it takes 1 us.
DATA_FIELD = object.__basicsize__

_FILES = ("pool.c", "call.c", "driver.c")
_opened: list[ctypes.CDLL] = []


def address_of(host: Array) -> int:
    return ctypes.c_size_t.from_address(id(host) + DATA_FIELD).value


def runtime_library(toolchain: HostCompiler) -> ctypes.CDLL:
    """The process has one, and so one pool, whichever toolchain builds it first.

    A lock would spare a second thread the build, but a forked child could find it held.
    """
    if not _opened:
        probe = np.empty(1)
        if platform.python_implementation() != "CPython" or address_of(probe) != probe.ctypes.data:
            raise BackendError("the cpu backend needs CPython's layout of NumPy arrays")
        source = "\n".join(Path(__file__).with_name(name).read_text() for name in _FILES)
        binary = cached(digest((source, toolchain.identity)), lambda: toolchain.build(source))
        _opened.append(open_library(binary))
    return _opened[0]
