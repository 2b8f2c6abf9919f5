"""Ufuncs of `scipy.special`. They arrive by name, so SciPy is never imported."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import ops
from treadle.ir import Op
from treadle.ops import elementwise
from treadle.plugins.numpy._functions._operands import Converters, array_of
from treadle.plugins.numpy._tracer._base import Trace


def _applied(trace: Trace, op: Op, x: Any) -> Any:
    return array_of(trace, elementwise(op, trace.value(x)))


def _logit(_: Trace, x: Any) -> Any:
    centred = 2 * (x - 0.5)  # the quotient is near 1 there, and its logarithm would cancel
    near = np.log1p(centred) - np.log1p(-centred)
    return np.where((x < 0.3) | (x > 0.65), np.log(x / (1 - x)), near)


def _times(logarithm: np.ufunc) -> Callable[..., Any]:
    return lambda _, x, y: np.where((x == 0) & ~np.isnan(y), 0, x * logarithm(y))


def _shared(name: str) -> Callable[..., Any]:
    return lambda trace, x: array_of(trace, ops.special(name, trace.value(x)))


_SHARED = "erfcx erfinv erfcinv log_ndtr ndtri gammaln psi i0e i1 i1e j0 j1 k0 k0e k1 k1e y0 y1"
_FORMULAS: Converters = {
    **{name: _shared(name) for name in _SHARED.split()},
    "special.i0": _shared("i0"),
    "erf": lambda trace, x: _applied(trace, Op.ERF, x),
    "erfc": lambda trace, x: _applied(trace, Op.ERFC, x),
    "ndtr": lambda trace, x: 0.5 * _applied(trace, Op.ERFC, x * -math.sqrt(0.5)),
    "expit": lambda trace, x: array_of(trace, ops.sigmoid(trace.value(x))),
    "log_expit": lambda trace, x: -array_of(trace, ops.softplus(trace.value(-x))),
    "logit": _logit,
    "xlogy": _times(np.log),
    "xlog1py": _times(np.log1p),
}


def _converter(formula: Callable[..., Any]) -> Callable[..., Any]:
    def convert(trace: Trace, *operands: Any) -> Any:
        dtypes = [trace.dtype(operand) for operand in operands]
        arrays = [dtype for dtype in dtypes if not isinstance(dtype, type)]
        single = arrays and all(d.kind not in "biu" and d.itemsize <= 4 for d in arrays)
        dtype = np.float32 if single else np.float64
        return trace.value(formula(trace, *(array_of(trace, x, dtype) for x in operands)))

    return convert


CONVERTERS: Converters = {name: _converter(formula) for name, formula in _FORMULAS.items()}
