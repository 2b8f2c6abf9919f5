"""Tell plain arrays from subclasses and other libraries' objects, whose operators are their own."""

import sys
from typing import Any

import numpy as np

from treadle.runtime import AdaptedArrays

_ARRAY_RULES = frozenset(vars(np.ndarray)).difference(
    "__array_finalize__ __array_priority__ __copy__ __deepcopy__ __doc__ __format__ __hash__"
    " __module__ __new__ __reduce__ __reduce_ex__ __repr__ __setstate__ __str__".split()
)
_OVERRIDES = ("__array_ufunc__", "__array_function__", "__array_priority__", "__array_wrap__")
_PLAIN = frozenset([np.ndarray, np.memmap, bool, int, float, complex, list, tuple])


class Proxy:
    """The base of the proxies for modules, classes and objects."""

    __slots__ = ()


def has_own_rules(operand: Any) -> bool:
    """Whether NumPy would let it decide what an operator means, as a matrix or a data frame."""
    kind = operand.__class__
    if kind in _PLAIN or issubclass(kind, np.generic):
        return False
    if issubclass(kind, np.ndarray):
        added = [base for base in kind.__mro__ if base not in np.memmap.__mro__]
        return any(not _ARRAY_RULES.isdisjoint(vars(base)) for base in added)
    return any(hasattr(kind, name) for name in _OVERRIDES) and not AdaptedArrays.is_foreign(kind)


def is_subclass_array(operand: Any) -> bool:
    return type(operand) is not np.ndarray and issubclass(type(operand), np.ndarray)


def is_series(operand: Any) -> bool:
    """Whether it is a pandas Series of NumPy's numbers. pandas is never imported for this."""
    series = getattr(sys.modules.get("pandas"), "Series", None)
    return (
        type(operand) is series
        and isinstance(operand.dtype, np.dtype)
        and operand.dtype.kind in "biuf"
    )


def is_proxy(operand: Any) -> bool:
    """Whether it is the trace's proxy for an object of the user's, whose methods take tracers."""
    return issubclass(type(operand), Proxy)


def unwrapped(operand: Any) -> Any:
    """The array that an object of the user's stands for by its `__array__`, or else the operand."""
    if is_proxy(operand) and hasattr(type(operand), "__array__") and not has_own_rules(operand):
        return type(operand).__array__(operand)
    return operand
