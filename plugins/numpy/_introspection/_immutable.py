"""Tell which Python values can never change, so that a trace may keep them as constants."""

import builtins
import enum
import math
import pathlib
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

_PLAIN = (bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType)
_PURE_BUILTINS = frozenset(
    "abs all any bool dict divmod enumerate float int isinstance len list map max min pow range"
    " reversed round slice sorted str sum tuple zip".split()
)
_READS_FILES = frozenset("load loadtxt genfromtxt fromfile fromregex memmap datetime64".split())
_BUILDERS = (
    "treadle._errors",
    "treadle.ir.",
    "treadle.ops.",
    "treadle.plugins.numpy._handwritten._custom",
)


def is_plain(value: object) -> bool:
    """Whether it is an immutable value that its type and `repr` describe."""
    if type(value) in (tuple, frozenset):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    if type(value) is slice:
        return is_plain((value.start, value.stop, value.step))
    return type(value) in _PLAIN or (
        issubclass(type(value), np.number | np.bool_ | np.dtype | pathlib.PurePath)
        and not isinstance(value, pathlib.Path)
    )


def key_spellings(keys: Iterable[Any]) -> list[object]:
    """What tells keys apart that are equal, as `1`, `1.0` and `True` are."""
    return [(type(key), repr(key)) if is_plain(key) else type(key) for key in keys]


def is_immutable(value: object) -> bool:
    """Whether a value, and whatever calling it returns, can never change."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_immutable, value))
    is_constant = type(value) in _PLAIN or isinstance(value, np.number | np.bool_ | np.dtype)
    if is_constant or _builds_ir(value):
        return True
    if isinstance(value, np.ufunc):
        return value.types != ["O" * value.nin + "->" + "O" * value.nout]  # not np.frompyfunc
    if not callable(value) or not isinstance(name := getattr(value, "__name__", None), str):
        return False
    if vars(builtins).get(name) is value:
        return name in _PURE_BUILTINS or name.endswith("Error")
    return vars(math).get(name) is value or (
        vars(np).get(name) is value and name not in _READS_FILES
    )


def _builds_ir(value: object) -> bool:
    """Whether it is one of Treadle's means to build IR, none of which reads any state."""
    if isinstance(value, enum.Enum):
        value = type(value)
    is_code = isinstance(value, type | types.FunctionType)
    return is_code and (value.__module__ or "").startswith(_BUILDERS)
