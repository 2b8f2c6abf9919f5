"""Compile a program with Numba, from its own source wherever no other version is given."""

import hashlib
import inspect
import types
from collections.abc import Callable

import numba

from . import numba_adapted, numba_prange

_VERSIONS = vars(numba_adapted) | vars(numba_prange)


def compiled(function: Callable, *, parallel: bool) -> Callable:
    """The function, and the helpers that it calls. In serial code `prange` is `range`."""
    function = _VERSIONS.get(function.__name__, function)
    helpers = {
        name: compiled(helper, parallel=parallel)
        for name in function.__code__.co_names
        if inspect.isfunction(helper := function.__globals__.get(name))
    }
    copy = types.FunctionType(function.__code__, function.__globals__ | helpers)
    # Numba's cache goes by name, and overlooks both the options and edits to helpers.
    parts = [parallel, inspect.getsource(function), *(h.__qualname__ for h in helpers.values())]
    copy.__qualname__ += "_" + hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    return numba.njit(copy, parallel=parallel, cache=True)
