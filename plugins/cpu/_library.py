"""The C library that runs programs: the thread pool, calls, signals, and the plan's driver."""

import ctypes
import errno
import os
import platform
import threading
from pathlib import Path
from typing import NoReturn

import numpy as np

from treadle import BackendError
from treadle.ir import Array
from treadle.pipeline import digest
from treadle.plugins.cfamily import HostCompiler, open_library
from treadle.runtime import cached

# In NumPy's stable ABI an array's first field is its address. Asking Python for it takes 1 us.
DATA_FIELD = object.__basicsize__

_FILES = ("pool.c", "call.c", "signals.c", "driver.c")
_INTERRUPTED = -1
# In the order of `struct python`.
_PYTHON = "PyGILState_Ensure PyGILState_Release PyErr_CheckSignals PyErr_Fetch PyErr_Restore"
_opened: list[ctypes.CDLL] = []
_word_at = ctypes.c_size_t.from_address


def address_of(host: Array) -> int:
    return _word_at(id(host) + DATA_FIELD).value


def is_library_open() -> bool:
    return bool(_opened)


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
        library = open_library(binary)
        functions = [ctypes.cast(ctypes.pythonapi[n], ctypes.c_void_p) for n in _PYTHON.split()]
        main_thread = ctypes.c_void_p(threading.main_thread().ident)
        library.treadle_watch_signals((ctypes.c_void_p * len(functions))(*functions), main_thread)
        _opened.append(library)
    return _opened[0]


def raise_stop(error: int, threads: int) -> NoReturn:
    """Raise the reason why the library has stopped a call: a signal handler's, or an errno."""
    if error == _INTERRUPTED:
        ctypes.PYFUNCTYPE(None)(("treadle_raise", _opened[0]))()
    if error == errno.ECANCELED:
        raise BackendError("a signal handler forked during this call, so the child cannot end it")
    raise BackendError(f"cannot start {threads} threads: {os.strerror(error)}")
