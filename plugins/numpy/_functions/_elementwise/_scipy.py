"""SciPy's functions that have a formula here. They go by name, so SciPy is never imported.

Their own source asks which array library it has, and could be followed only in every call.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

_FOURIER_MODULES = ("scipy.fft._basic", "scipy.fft._helper")


def _softmax(x: Any, axis: Any = None) -> Any:
    x = np.copy(x)
    shifted = np.exp(x - x.max(axis, keepdims=True))
    return shifted / shifted.sum(axis, keepdims=True)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    x = np.copy(x)
    top = x.max(axis, keepdims=True)
    shifted = x - np.where(np.isfinite(top), top, 0)
    with np.errstate(divide="ignore"):
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = np.atleast_1d(a if a.dtype.kind == "f" else a.astype(np.float64))
    with np.errstate(all="ignore"):
        top = a.max(axis, keepdims=True)
        # The largest terms are counted apart, so that `log1p` keeps the others' small sum.
        ties = (a == top).sum(axis, keepdims=True).astype(a.dtype)
        rest = np.where(a == top, 0, np.exp(a - top)).sum(axis, keepdims=True)
        total = np.log1p(rest / ties) + np.log(ties) + top
    return total if keepdims else total.squeeze(axis)[()]


_FORMULAS: dict[str, Callable[..., Any]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
}


def formula_for(function: Any) -> Callable[..., Any] | None:
    is_special = str(getattr(function, "__module__", "")).startswith("scipy.special.")
    return _FORMULAS.get(function.__name__) if is_special else None


def numpy_transform_for(function: Any) -> Callable[..., Any] | None:
    """The function of `numpy.fft` that has the name and the meaning of this one of `scipy.fft`."""
    is_function = inspect.isfunction(function) or type(function).__module__ == "uarray"
    is_scipys = is_function and getattr(function, "__module__", None) in _FOURIER_MODULES
    return getattr(np.fft, function.__name__, None) if is_scipys else None


def without_hints(
    *args: Any, overwrite_x: bool = False, workers: Any = None, **kwargs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a function of `scipy.fft`, as NumPy's takes them."""
    return (kwargs.pop("x"),) if "x" in kwargs else args[:4], kwargs
