"""NumPy's functions for the parts of complex numbers."""

from typing import Any

import numpy as np

from treadle import ops
from treadle.ir import DType
from treadle.plugins.numpy._functions._operands import Converters, array_of
from treadle.plugins.numpy._tracer._base import Trace, Tracer


def _traced(trace: Trace, operand: Any) -> Any:
    return operand if isinstance(operand, Tracer) else array_of(trace, operand)


def _real(trace: Trace, val: Any) -> Any:
    return _traced(trace, val).real


def _imag(trace: Trace, val: Any) -> Any:
    if np.dtype(kind := trace.dtype(val)).kind == "c":
        return _traced(trace, val).imag
    return kind() if isinstance(kind, type) else ops.imag(trace.value(val))


def _angle(trace: Trace, z: Any, deg: bool = False) -> Any:
    z = array_of(trace, z)
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / np.pi) if deg else radians


CONVERTERS: Converters = {
    "real": _real,
    "imag": _imag,
    "angle": _angle,
    "isreal": lambda trace, x: ops.equal(ops.imag(trace.value(x)), 0),
    "iscomplex": lambda trace, x: ops.cast(ops.imag(trace.value(x)), DType.BOOL),
    "iscomplexobj": lambda trace, x: np.dtype(trace.dtype(x)).kind == "c",
    "isrealobj": lambda trace, x: np.dtype(trace.dtype(x)).kind != "c",
}
