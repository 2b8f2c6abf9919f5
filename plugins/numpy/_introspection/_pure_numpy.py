"""The parts of NumPy that are known to depend on their arguments alone.

A trace may run one of these once and keep the result. Anything else in NumPy, such as
`np.matlib.randn` or a function that a later release adds, is run again in every call.
"""

import types
from typing import Any

import numpy as np

_PACKAGES = tuple(
    f"numpy.{name}."
    for name in (
        "char dtypes exceptions fft lib.array_utils lib.mixins lib.scimath lib.stride_tricks linalg"
        " ma.core ma.extras polynomial strings".split()
    )
)
# The functions of `numpy` that dispatch on arrays compute on them, except for these.
_FILES_AND_PRINTING = frozenset(
    "array2string array_repr array_str save savetxt savez savez_compressed".split()
)
_OTHERS = frozenset(
    "arange array asanyarray asarray asarray_chkfinite ascontiguousarray asfortranarray asmatrix"
    " bartlett base_repr binary_repr blackman broadcast broadcast_shapes diag_indices dtype empty"
    " errstate eye finfo flatiter format_float_positional format_float_scientific from_dlpack"
    " frombuffer fromfunction fromiter frompyfunc fromstring full hamming hanning identity iinfo"
    " indices isdtype isfortran isscalar issubdtype iterable kaiser mask_indices matrix"
    " mintypecode ndarray ndenumerate ndindex nditer ones poly1d promote_types require row_stack"
    " tri tril_indices triu_indices ufunc vectorize zeros".split()
)
_CONSTANTS = (np.c_, np.index_exp, np.mgrid, np.ogrid, np.r_, np.s_)


def is_pure_numpy(value: Any, module: str, name: str) -> bool:
    """`module` and `name` are the value's own."""
    if isinstance(value, np.finfo | np.iinfo) or any(value is known for known in _CONSTANTS):
        return True
    if isinstance(getattr(value, "__self__", None), np.ufunc):  # such as `np.add.reduce`
        return True
    if isinstance(value, type) and issubclass(value, np.generic):
        return value is not np.datetime64  # it can read the clock
    dispatches = hasattr(value, "_implementation")
    if not (dispatches or isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)):
        return False
    if vars(np).get(name) is value:
        return name in _OTHERS or (dispatches and name not in _FILES_AND_PRINTING)
    return f"{module}.".startswith(_PACKAGES) or (dispatches and module.startswith("numpy.lib."))
