"""Check in the compiled program for the floating-point errors that are set to raise.

Kernels set no floating-point flags, so the program looks at results. A failed check is only a
suspicion: in the exact trace that follows, NumPy runs the operation too, and raises if it should.

A NaN or an infinity spreads, so in `(a + b) * c` it is enough to see that the product is finite.
Such *sparse* checks cost little, but they also fail on a NaN that came in with the data. A
function that has met one gets a check on each operation, which lets such a NaN pass.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.ir import Value
from treadle.plugins.numpy._nesting import leaves_of
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace, Tracer
from treadle.plugins.numpy._tracer._runtime_checks import Operation

NOT_FINITE = "is not finite, and floating-point errors are set to raise"


CANNOT_FAIL = frozenset(
    "absolute all amax amin any append argmax argmin argsort array_equal array_split atleast_1d"
    " atleast_2d atleast_3d broadcast_arrays broadcast_to choose column_stack concatenate copy"
    " count_nonzero delete diag diagonal dsplit dstack expand_dims flip fliplr flipud hsplit hstack"
    " imag iscomplexobj isin isneginf isposinf lib.stride_tricks.sliding_window_view"
    " matrix_transpose max maximum maximum.accumulate maximum.reduce meshgrid min minimum"
    " minimum.accumulate minimum.reduce moveaxis ndim negative ones_like pad positive ravel real"
    " repeat reshape result_type roll rot90 select shape sign size sort split squeeze stack"
    " swapaxes take take_along_axis tile transpose tril triu unstack vsplit vstack where"
    " zeros_like argpartition argwhere block compress diagflat digitize extract flatnonzero insert"
    " intersect1d ix_ lexsort nonzero packbits partition ravel_multi_index resize rollaxis"
    " searchsorted setdiff1d setxor1d sort_complex trim_zeros union1d unique unique_all"
    " unique_counts unique_inverse unique_values unpackbits unravel_index".split()
)
_SUMS = frozenset(
    "add.accumulate add.at add.reduce cumsum diff nansum ptp subtract.at sum trace".split()
)
# They multiply at most two operands, so operands of moderate size rule out an error.
_PRODUCTS = frozenset(
    "allclose around convolve correlate cross dot einsum inner isclose kron linalg.norm matmul mean"
    " median nanmean nanstd nanvar outer round std tensordot trapezoid var vdot vecdot".split()
)
_CANNOT_UNDERFLOW = _SUMS | frozenset(
    "add arccos ceil clip cos fabs floor floor_divide fmax fmin fmod heaviside log log10 log2"
    " remainder rint sqrt subtract trunc".split()
)
# A NaN or an infinity in any operand of these leaves one in the result.
_SPREADING = frozenset("add cos log mean multiply sin sqrt square subtract sum".split())
_DIVISIONS = ("floor_divide", "remainder", "divmod", "fmod", "reciprocal")
_GROWING = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


def can_check(name: str, enabled: frozenset[str], args: Sequence[Any], kwargs: Any) -> bool:
    """An underflow inside a product of many factors, say, shows in no operand and no result."""
    if "under" not in enabled:
        return True
    if name == "linalg.norm":  # another order may be any power
        return len(args) == 1 and kwargs.get("ord") is None
    return is_elementwise(name) or name in _SUMS | _PRODUCTS


def add_float_checks(trace: Trace, operations: Sequence[Operation], *, sparse: bool) -> None:
    covered = {value for operation in operations for value in _spread_by(operation)}
    for operation in operations:
        name, conditions = operation.name, list[tuple[Any, str]]()
        suspicion = f"{name!r} may have met a floating-point error that is set to raise"
        if not operation.gives_floats:
            conditions.append((_is_ordinary_integer(operation), suspicion))
        elif not sparse:
            conditions.append((_is_ordinary_float(operation), suspicion))
        elif operation.result._value not in covered:
            conditions.append((np.isfinite(operation.result), f"a result {NOT_FINITE}"))
        if "under" in operation.enabled and name not in _CANNOT_UNDERFLOW:
            conditions.append((_has_no_underflow(operation), suspicion))
        for holds, problem in conditions:
            if holds is not None:
                counted = holds if operation.mask is None else holds | ~operation.mask
                trace._checks.require(trace.value(counted), problem, place=operation.place)


def _spread_by(operation: Operation) -> list[Value]:
    """The operands that must be finite if the result is."""
    name, operands = operation.name, operation.operands
    if not operation.gives_floats or operation.mask is not None:
        return []
    if name == "divide" or (name == "power" and type(operands[1]) is int and operands[1] > 0):
        operands = operands[:1]
    elif name not in _SPREADING:
        return []
    result = operation.result._value
    values = [array._value for array in _floats(operands) if array._value is not result]
    # To broadcast an operand to another shape may leave no element of it.
    return [value for value in values if value.shape == result.shape or not is_elementwise(name)]


def is_elementwise(name: str) -> bool:
    ufunc = vars(np).get(name)
    return name in ("astype", "clip", "copyto") or (
        isinstance(ufunc, np.ufunc) and ufunc.signature is None
    )


def _floats(operands: list[Any]) -> list[Any]:
    """The traced arrays of floats among them."""
    return [
        x for x in leaves_of(operands) if isinstance(x, TracedArray) and x.dtype.kind not in "biu"
    ]


def _numbers(operation: Operation) -> list[Any]:
    """The operands of an elementwise operation, without a dtype or a bound that is None."""
    given = operation.operands[:1] if operation.name == "astype" else operation.operands
    return [operand for operand in given if not isinstance(operand, str | None)]


def _limits(array: Any) -> Any:
    import ml_dtypes  # here, since importing it would slow down every start

    return ml_dtypes.finfo(array.dtype)  # type: ignore[no-untyped-call]


def _throughout(conditions: list[Any]) -> Any:
    return functools.reduce(operator.and_, [holds.all() for holds in conditions], np.True_)


def _is_ordinary_float(operation: Operation) -> Any:
    """A NaN or an infinity that only passes through an operation is no error."""
    result = operation.result
    ordinary = np.isfinite(result)
    if is_elementwise(operation.name):
        for operand in _numbers(operation):
            ordinary |= np.isnan(result) & np.isnan(operand)
            ordinary |= np.isinf(result) & np.isinf(operand)
    elif operation.name in _SUMS | _PRODUCTS and not operation.name.startswith("nan"):
        arrays = _floats(operation.operands)
        has_nan = ~_throughout([~np.isnan(array) for array in arrays])
        is_moderate = _throughout([~(abs(x) > float(_limits(x).max) ** 0.25) for x in arrays])
        ordinary = ordinary.all() | (has_nan & is_moderate)
    return ordinary


def _has_no_underflow(operation: Operation) -> Any:
    result = operation.result
    if not is_elementwise(operation.name):
        arrays = _floats(operation.operands)
        return _throughout(
            [~(abs(x) < float(_limits(x).smallest_normal) ** 0.25) | (x == 0) for x in arrays]
        )
    if not operation.gives_floats:
        return None
    ordinary = ~(abs(result) < _limits(result).smallest_normal)
    for operand in _numbers(operation):  # as in `0 * x` and `exp(-inf)`, which are exact
        ordinary |= (result == 0) & (np.equal(operand, 0) | np.isinf(operand))
    return ordinary


def _fits_comparison(operands: list[Any]) -> Any:
    """A Python float is converted to the dtype of the array that it is compared with."""
    numbers = [operand for operand in operands if operand.__class__ is float]
    arrays = [array for array in _floats(operands) if array.dtype in (np.float16, np.float32)]
    if not (numbers and arrays):
        return None
    size = abs(numbers[0])
    fits = (size <= float(np.finfo(arrays[0].dtype).max)) | np.equal(size, np.inf)
    return fits if isinstance(fits, Tracer) or not fits else None


def _is_ordinary_integer(operation: Operation) -> Any:
    """Where integers or booleans show that NumPy reports nothing, or None if it never would."""
    name, operands, result = operation.name, operation.operands, operation.result
    if name in ("isclose", "allclose"):  # they subtract
        arrays = _floats(operands)
        return _throughout([~np.isfinite(x) | (abs(x) < _limits(x).max / 2) for x in arrays])
    if result.dtype.kind == "b":
        return _fits_comparison(operands)
    if name in _DIVISIONS:
        return None if type(operands[-1]) is int and operands[-1] else np.not_equal(operands[-1], 0)
    if name in ("neg", "abs"):  # of a scalar. Only the least one fails, or `-` of an unsigned one
        is_least = operands[0] == np.iinfo(result.dtype).min
        return ~is_least if result.dtype.kind == "i" else is_least | (name == "abs")
    if name in ("astype", "copyto") and _floats(operands[:1]):
        estimate = operands[0].astype(np.float32)
    elif name in _GROWING and result._scalar:  # NumPy lets only arrays wrap in silence
        estimate = _GROWING[name](*operands, dtype=np.float32, casting="unsafe")
    else:
        return None
    ends, margin = np.iinfo(result.dtype), 1 - 2**-20  # for the rounding of the estimate
    return (estimate >= ends.min * margin) & (estimate <= ends.max * margin)
