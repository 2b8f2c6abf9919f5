"""A public library for backends that generate C, OpenCL C or CUDA C++: the emitter, host builds."""

from treadle.plugins.cfamily._compiler import HostCompiler, processor
from treadle.plugins.cfamily._dialect import Dialect, partial_access, short_name
from treadle.plugins.cfamily._emitter import emit_kernel
from treadle.plugins.cfamily._loader import Pointer, load_symbols, open_library
from treadle.plugins.cfamily._polling import POLL_STEPS
from treadle.plugins.cfamily._threads import serialise_threads

__all__ = [
    "POLL_STEPS",
    "Dialect",
    "HostCompiler",
    "Pointer",
    "emit_kernel",
    "load_symbols",
    "open_library",
    "partial_access",
    "processor",
    "serialise_threads",
    "short_name",
]
