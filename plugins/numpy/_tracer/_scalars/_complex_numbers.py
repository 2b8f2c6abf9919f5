"""`complex(a, b)` and the functions of `cmath`, on traced numbers."""

import cmath
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import ops
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace, Tracer, peeked
from treadle.plugins.numpy._tracer._deferred import Deferred
from treadle.plugins.numpy._tracer._floats import (
    RuntimeBool,
    RuntimeComplex,
    RuntimeFloat,
    fallible,
    on_host,
)
from treadle.plugins.numpy._tracer._scalars._array_items import checked_number, to_python

_WHY = "Python needs the value of a number from an array"
_SAME_NAME = "sqrt exp log10 sin cos tan sinh cosh tanh isnan isinf isfinite"
_FORMULAS: dict[Any, Callable[..., Any]] = {
    **{getattr(cmath, name): getattr(np, name) for name in _SAME_NAME.split()},
    **{
        getattr(cmath, f"a{n}"): getattr(np, f"arc{n}")
        for n in "sin cos tan sinh cosh tanh".split()
    },
    cmath.log: lambda z, *base: np.log(z) / np.log(*base) if base else np.log(z),
    cmath.phase: np.angle,
}
_RESULTS: dict[Any, type[RuntimeFloat]] = {
    cmath.phase: RuntimeFloat,
    **dict.fromkeys((cmath.isnan, cmath.isinf, cmath.isfinite), RuntimeBool),
}
CMATH = (*_FORMULAS, cmath.polar, cmath.rect)
"""The functions that `call_cmath` takes."""


def make_complex(trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """Python's `complex`."""
    if not any(isinstance(part, Tracer) for part in (*args, *kwargs.values())):
        return complex(*args, **kwargs)
    return _from_parts(trace, *args, **kwargs)


def _from_parts(trace: Trace, real: Any = 0.0, imag: Any = 0.0) -> Any:
    parts = [_as_python(part) for part in (real, imag)]
    if not any(isinstance(part, Tracer) for part in parts):
        return complex(*parts)
    if all(computed := [on_host(part) for part in parts]):
        return RuntimeComplex(trace, Deferred(complex, [part for part in computed if part]))
    real, imag = parts
    if imag.__class__ is complex:
        return real + imag * 1j
    if real.__class__ is complex:
        return real if type(imag) is float and imag == 0 else real + imag * 1j
    value = ops.complex(trace.value(real, float), trace.value(imag, float))
    return checked_number(trace, value, [])


def _as_python(number: Any) -> Any:
    """One of NumPy's numbers, traced or not, as one of Python's."""
    if type(number) is TracedArray:
        return to_python(number, complex if number.dtype.kind == "c" else float)
    return number.item() if type(number) is np.ndarray or isinstance(number, np.generic) else number


def call_cmath(trace: Trace, function: Any, /, *args: Any) -> Any:
    """Where Python would raise an error for a finite operand, the program has a run-time check."""
    numbers = [_as_python(arg) for arg in args]
    if not any(isinstance(number, Tracer) for number in numbers):
        return function(*numbers)
    function(*(number.__class__(2) for number in numbers))  # Python's own error for a bad call
    if function is cmath.polar:
        z = make_complex(trace, *numbers)
        return abs(z), call_cmath(trace, cmath.phase, z)
    if all(computed := [on_host(number) for number in numbers]):
        compute = Deferred(function, [part for part in computed if part])
        return fallible(_RESULTS.get(function, RuntimeComplex)(trace, compute))
    if trace._is_exact:
        return function(*(peeked(number, _WHY) for number in numbers))
    with trace._operation():
        operands: list[Any] = [TracedArray(trace, trace.value(x, complex), True) for x in numbers]
        result = (
            _rect(trace, *operands) if function is cmath.rect else _FORMULAS[function](*operands)
        )
        if function in _RESULTS:
            return checked_number(trace, result._value, [])
        holds = np.isfinite(result)
        for operand in operands:
            holds = holds | np.isnan(operand)
    problem = f"cmath.{function.__name__} overflows, or is not defined for its operand"
    return checked_number(trace, result._value, [(holds, problem, ValueError)])


def _rect(trace: Trace, radius: Any, angle: Any) -> TracedArray:
    parts = (trace.value(radius.real * wave(angle.real)) for wave in (np.cos, np.sin))
    return TracedArray(trace, ops.complex(*parts), scalar=True)
