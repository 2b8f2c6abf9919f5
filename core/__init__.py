"""Treadle: a tensor compiler for CUDA, OpenCL and the host CPU."""

import typing

from treadle import _lazy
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
from treadle._load import load
from treadle._model import Model
from treadle.runtime._compiled import compile
from treadle.runtime._memory._arrays import DeviceArray, to_numpy
from treadle.runtime._selection import devices

if typing.TYPE_CHECKING:
    from .plugins.numpy._handwritten._custom import intrinsic, kernel, op, reduce, scan
    from .plugins.numpy._handwritten._host_call import host_call
    from .plugins.numpy._jit import jit
else:
    __getattr__ = _lazy.lazy_names(
        __name__,
        {
            "host_call": "treadle.plugins.numpy._handwritten._host_call",
            "jit": "treadle.plugins.numpy._jit",
            **dict.fromkeys(
                ["intrinsic", "kernel", "op", "reduce", "scan"],
                "treadle.plugins.numpy._handwritten._custom",
            ),
        },
    )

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
    "compile",
    "devices",
    "host_call",
    "intrinsic",
    "jit",
    "kernel",
    "load",
    "op",
    "reduce",
    "scan",
    "to_numpy",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
