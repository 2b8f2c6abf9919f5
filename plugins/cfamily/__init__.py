"""The C-family emitter: a public library for backends that generate C, OpenCL C or CUDA C++."""

from treadle.plugins.cfamily._dialect import Dialect, partial_access, short_name
from treadle.plugins.cfamily._emitter import emit_kernel

__all__ = ["Dialect", "emit_kernel", "partial_access", "short_name"]
