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
        if armed and (trace._guard.gap or is_hidden):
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


def _is_elementwise(name: str) -> bool:
    ufunc = vars(np).get(name)
    return isinstance(ufunc, np.ufunc) and ufunc.signature is None


def _arrays_in(result: Any) -> list[Any]:
    """The traced arrays in a result. A masked selection counts with all its elements."""
    from treadle.array._selection import Selection
    from treadle.array._traced import TracedArray

    leaves = (leaf._whole if type(leaf) is Selection else leaf for leaf in leaves_of(result))
    return [leaf for leaf in leaves if isinstance(leaf, TracedArray)]


def _as_it_is_now(operand: Any) -> Any:
    """The operation may write to its operand."""
    arrays = _arrays_in(operand) if isinstance(operand, StandIn) else []
    return arrays[0].copy() if arrays else operand


def _run_in_numpy(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> None:
    def real(leaf: Any) -> Any:
        return leaf.copy() if type(leaf) is np.ndarray else contents(leaf, _WHY)

    args, kwargs = map_leaves(real, (tuple(args), dict(kwargs)))
    function(*args, **kwargs)


def _is_ordinary(name: str, operands: list[Any], result: Any, armed: frozenset[str]) -> Any:
    """Where the result shows that NumPy would have reported nothing, or None if it never would."""
    if result.dtype.kind not in "biu":
        finite = np.isfinite(result)
        if "under" not in armed:
            return finite
        limits = ml_dtypes.finfo(result.dtype)  # type: ignore[no-untyped-call]
        return finite & (abs(result) >= limits.smallest_normal)
    if result.dtype.kind == "b":
        return None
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
