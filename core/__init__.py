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

__all__ = [
    "BackendError",
    "IRError",
    "InputError",
    "ModelError",
    "PipelineError",
    "RaceError",
    "ScheduleError",
    "TreadleError",
    "UnsupportedError",
]
