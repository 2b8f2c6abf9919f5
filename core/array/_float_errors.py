"""Honour `np.errstate`, `np.seterr` and the warning filters where they make an error matter.

Kernels set no floating-point flags. So while an overflow or the like would raise, each operation
gets a late check on its result. The check is only a suspicion, since a NaN may have come in with
the data: in the exact trace that follows, NumPy runs the operation too, and raises if it should.
"""

from __future__ import annotations

import contextvars
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from treadle._errors import InputError
from treadle.array._blame import raise_as_numpy
from treadle.array._frames import is_handled
from treadle.array._guard import Guard
from treadle.array._nesting import leaves_of, map_leaves
from treadle.array._peeking import contents
from treadle.array._trace import StandIn, Trace
from treadle.ir import DType, Value

_WHY = "floating-point errors are set to raise, or to be reported"
_CANNOT_FAIL = frozenset(
    "absolute all amax amin any argmax argmin argsort array_split broadcast_arrays broadcast_to"
    " column_stack concatenate copy diag diagonal expand_dims flip hstack max maximum meshgrid min"
    " minimum moveaxis negative ones_like pad positive ravel repeat reshape roll sign sort split"
    " squeeze stack swapaxes take take_along_axis tile transpose tril triu vstack where"
    " zeros_like".split()
)
_DIVISIONS = ("floor_divide", "remainder", "divmod", "fmod", "reciprocal")
_GROWING = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


def _error_settings() -> contextvars.ContextVar[Any]:
    """The variable in which NumPy keeps them. To read it is far quicker than `np.geterr`."""
    (context := contextvars.Context()).run(np.seterr, all="ignore")
    (variable,) = context
    return variable


_SETTINGS = _error_settings()


def _warning_actions() -> Iterator[str]:
    """What the filters may do with one of NumPy's warnings, depending on its text and place."""
    for action, message, category, module, line in warnings.filters:
        if issubclass(RuntimeWarning, category):
            yield action
            if not (message or module or line):
                return
    yield "default"


def armed_errors(records_warnings: bool = False) -> frozenset[str]:
    """The kinds of error, such as "over", that would now do more than print a warning."""
    actions = set(_warning_actions())
    warnings_matter = "error" in actions or (records_warnings and actions != {"ignore"})
    harmless = ("ignore",) if warnings_matter else ("ignore", "warn")
    return frozenset(kind for kind, mode in np.geterr().items() if mode not in harmless)


def guard_error_settings(guard: Guard) -> None:
    """The caller's settings hold inside the function too."""

    def settings() -> object:
        return np.geterr(), armed_errors(), "error" in _warning_actions()

    read, filters = guard.constant(_SETTINGS.get), f"{guard.constant(warnings)}.filters"
    guard.require(
        f"{read}() is {guard.constant(_SETTINGS.get())}"
        f" and {filters} == {guard.constant(list(warnings.filters))}"
        f" or {guard.constant(settings)}() == {guard.constant(settings())}"
    )


def watched(
    trace: Trace,
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    build: Callable[[], Any],
) -> Any:
    """Trace one of the user's operations with `build`. `function` is what Python would call."""
    if trace._is_in_operation or not trace._is_open:
        return build()
    with trace._operation():
        can_fail = name not in _CANNOT_FAIL and name in trace._converters
        armed = armed_errors(trace._records_warnings) if can_fail else frozenset()
        # An underflow inside a sum of products, say, does not show in the result.
        is_hidden = "under" in armed and not _is_elementwise(name)
        if armed and (trace._guard.gap or is_hidden or trace._is_scheduled):
            _run_in_numpy(function, args, kwargs)
            with np.errstate(all="ignore"):
                return build()
        operands = [_as_it_is_now(arg) for arg in args] if armed else []
        try:
            result = build()
        except InputError as error:
            if is_handled():
                raise_as_numpy(error, function, args, kwargs)
            raise
        arrays = _arrays_in(result)
        for array in arrays if armed else ():
            if (holds := _is_ordinary(name, operands, array, armed)) is not None:
                problem = f"{name!r} may have met a floating-point error that is set to raise"
                trace._late.require(trace.value(holds), problem)
        if arrays and is_handled():
            for array in arrays:
                trace._late.keep(array._value)
        return result


def watched_cast(operand: StandIn, dtype: DType) -> Value:
    """A conversion that is no part of another operation, as in an assignment to an array."""
    from treadle.array._traced import TracedArray

    trace = operand._trace
    if not isinstance(operand, TracedArray) or np.can_cast(operand.dtype, dtype.numpy):
        return operand._as_value(dtype)

    def build() -> TracedArray:
        return TracedArray(trace, operand._as_value(dtype))

    converted: TracedArray = watched(trace, "astype", np.asarray, (operand, dtype.numpy), {}, build)
    return converted._value


def _is_elementwise(name: str) -> bool:
    ufunc = vars(np).get(name)
    return name == "astype" or (isinstance(ufunc, np.ufunc) and ufunc.signature is None)


def _arrays_in(result: Any) -> list[Any]:
    """The traced arrays in a result. A masked selection counts with all its elements."""
    from treadle.array._selection import Selection
    from treadle.array._traced import TracedArray

    leaves = (leaf._whole if type(leaf) is Selection else leaf for leaf in leaves_of(result))
    return [leaf for leaf in leaves if isinstance(leaf, TracedArray)]


def _as_it_is_now(operand: Any) -> Any:
    """The operation may write to its operand."""
    arrays = _arrays_in(operand) if isinstance(operand, StandIn) else []
    return arrays[0].copy() if arrays and not arrays[0]._scalar else operand


def _run_in_numpy(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> None:
    def real(leaf: Any) -> Any:
        return leaf.copy() if type(leaf) is np.ndarray else contents(leaf, _WHY)

    args, kwargs = map_leaves(real, (tuple(args), dict(kwargs)))
    function(*args, **kwargs)


def _is_ordinary_float(name: str, operands: list[Any], result: Any, armed: frozenset[str]) -> Any:
    ordinary = np.isfinite(result)
    if "under" in armed and name not in ("add", "subtract"):  # those are exact near zero
        limits = ml_dtypes.finfo(result.dtype)  # type: ignore[no-untyped-call]
        ordinary &= abs(result) >= limits.smallest_normal
    if not _is_elementwise(name):
        return ordinary
    # A NaN, an infinity or a zero that only passes through an operation is no error.
    for operand in operands[:1] if name == "astype" else operands:
        ordinary |= np.isnan(result) & np.isnan(operand)
        ordinary |= np.isinf(result) & np.isinf(operand)
        if "under" in armed:
            ordinary |= (result == 0) & np.equal(operand, 0)
    return ordinary


def _fits_comparison(operands: list[Any]) -> Any:
    """A Python float is converted to the dtype of the array that it is compared with."""
    numbers = [operand for operand in operands if operand.__class__ is float]
    arrays = [array for array in _arrays_in(operands) if array.dtype in (np.float16, np.float32)]
    if not (numbers and arrays):
        return None
    size = abs(numbers[0])
    fits = (size <= float(np.finfo(arrays[0].dtype).max)) | np.equal(size, np.inf)
    return fits if isinstance(fits, StandIn) or not fits else None


def _is_ordinary(name: str, operands: list[Any], result: Any, armed: frozenset[str]) -> Any:
    """Where the result shows that NumPy would have reported nothing, or None if it never would."""
    if result.dtype.kind not in "biu":
        return _is_ordinary_float(name, operands, result, armed)
    if result.dtype.kind == "b":
        return _fits_comparison(operands)
    if name in _DIVISIONS:
        return None if type(operands[-1]) is int and operands[-1] else np.not_equal(operands[-1], 0)
    if name == "astype" and operands[0].dtype.kind not in "biu":
        estimate = operands[0].astype(np.float32)
    elif name in _GROWING and result._scalar:  # NumPy lets only arrays wrap in silence
        estimate = _GROWING[name](*operands, dtype=np.float32, casting="unsafe")
    else:
        return None
    ends, margin = np.iinfo(result.dtype), 1 - 2**-20  # for the rounding of the estimate
    return (estimate >= ends.min * margin) & (estimate <= ends.max * margin)
