"""Treadle: a tensor compiler for CUDA, OpenCL and the host CPU."""

from treadle._errors import (
    BackendError,
    InputError,
    IRError,
    ModelError,
    PipelineError,
    RaceError,
    ScheduleError,
    TreadleError,
    UnsupportedError,
)
from treadle._model import Model, load
from treadle.array._custom import intrinsic, kernel, op, reduce, scan
from treadle.array._jit import jit
from treadle.runtime._arrays import DeviceArray, to_numpy
from treadle.runtime._selection import devices

__version__ = "0.2.0.dev0"

__all__ = [
    "BackendError",
    "DeviceArray",
    "IRError",
    "InputError",
    "Model",
    "ModelError",
    "PipelineError",
    "RaceError",
    "ScheduleError",
    "TreadleError",
    "UnsupportedError",
    "devices",
    "intrinsic",
    "jit",
    "kernel",
    "load",
    "op",
    "reduce",
    "scan",
    "to_numpy",
]
