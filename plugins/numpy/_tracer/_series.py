"""The tracer for a pandas Series that is an argument.

Only its values are traced. It offers what has pandas' meaning without a look at the labels, and
refuses the rest. pandas itself, run on a tiny example, says which dtype each result has.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from treadle import UnsupportedError
from treadle.ir import Array, DType, Value
from treadle.plugins.numpy._nesting import leaves_of, map_leaves
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Known, Tracer
from treadle.plugins.numpy._tracer._deferred import Deferred

_INSTEAD = "Call .to_numpy() on it and use NumPy, or do this outside the function."
_SKIPPING_NAN: dict[str, Callable[..., Any]] = {
    "sum": np.nansum,
    "prod": np.nanprod,
    "min": np.nanmin,
    "max": np.nanmax,
    "mean": np.nanmean,
    "median": np.nanmedian,
    "var": np.nanvar,
    "std": np.nanstd,
}
# NumPy's functions that call the Series' method of the same name, and those that take its values.
_DELEGATING = frozenset("all any clip cumsum max mean min prod round std sum var".split())
_CONVERTING = frozenset(
    "allclose append array_equal atleast_1d average column_stack concatenate convolve copy corrcoef"
    " correlate count_nonzero cov diff dot einsum full_like gradient hstack inner interp isclose"
    " isin median nan_to_num nanmax nanmean nanmedian nanmin nanpercentile nanquantile nanstd"
    " nansum nanvar ndim norm ones_like outer percentile polyval quantile ravel select shape size"
    " sort stack trapezoid vdot vstack where zeros_like".split()
)


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"{what} cannot be compiled for a pandas Series. {_INSTEAD}")


class TracedSeries(Tracer, NDArrayOperatorsMixin):
    """`_argument` is the place, among the call's leaves, of a Series that has the same index."""

    def __init__(self, values: TracedArray, argument: int, name: Callable[[Known], Any]) -> None:
        memory = values._memory.view(values._value)
        assert memory is not None
        memory.refusal = "a write to the values of a Series cannot be compiled; write to a copy"
        self._trace, self._argument, self._name = values._trace, argument, name
        self._values = TracedArray(values._trace, memory)

    @classmethod
    def of_argument(cls, values: TracedArray, position: int) -> TracedSeries:
        return cls(values, position, lambda known: known[position].name)

    def _with(self, values: Any) -> TracedSeries:
        return TracedSeries(values, self._argument, self._name)

    def _labelled(self) -> Callable[[Array, Known], Any]:
        """What makes the real Series from the values that a call has computed."""
        kind, position, name = self.__class__, self._argument, self._name
        return lambda values, known: kind(values, known[position].index, name=name(known))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return sys.modules["pandas"].Series

    def _example(self) -> Any:
        return self.__class__(np.ones(2, self._values.dtype))

    def _is_known(self) -> bool:
        return False

    def _promotes_as(self) -> Any:
        return self._values.dtype

    def _as_value(self, dtype: DType) -> Value:
        return self._values._as_value(dtype)

    def _peek(self, why: str) -> Any:
        return self._labelled()(self._values._peek(why), dict(enumerate(self._trace._arguments)))

    def _concrete(self) -> Any:
        return self._values._concrete()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self._values.__array__(dtype, copy)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "shape", "size", "ndim"):
            return getattr(self._values, name)
        if name in _SKIPPING_NAN:
            return functools.partial(self._reduce, name)
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"the attribute {name!r}")  # it may be a label

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            _refuse(f"setting {name!r}")
        vars(self)[name] = value

    def __getitem__(self, key: Any, *_: Any) -> NoReturn:
        _refuse("indexing by label")

    __setitem__ = __contains__ = __getitem__

    def __bool__(self) -> NoReturn:
        _refuse("a branch")

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return (element.item() for element in self._values)

    @property
    def values(self) -> TracedArray:
        return self._values

    def to_numpy(self, dtype: Any = None, copy: bool = False, **options: Any) -> Any:
        _require_no(options, "to_numpy")
        return self._values.astype(dtype or self._values.dtype, copy=copy)

    def copy(self) -> TracedSeries:
        return self._with(self._values)

    def abs(self) -> Any:
        return abs(self)

    def isna(self) -> TracedSeries:
        return self._with(self._values != self._values)

    def notna(self) -> TracedSeries:
        return self._with(self._values == self._values)

    def count(self) -> Any:
        return self.notna()._values.sum()

    def any(self) -> Any:
        return (self.notna()._values & (self._values != 0)).any()

    def all(self) -> Any:
        return self._values.all()

    def astype(self, dtype: Any) -> TracedSeries:
        target = self._example().astype(dtype).dtype
        if not isinstance(target, np.dtype) or (target.kind in "iu" and self.dtype.kind == "f"):
            _refuse(f"astype({target})")  # pandas raises an error for a NaN
        return self._with(self._values.astype(target))

    def fillna(self, value: Any) -> TracedSeries:
        if np.ndim(value) or not isinstance(value, int | float | np.number):
            _refuse("fillna with anything but a number")
        filled = np.where(self.isna()._values, value, self._values)
        return self._with(filled.astype(self.dtype) if self.dtype.kind == "f" else self._values)

    def clip(self, lower: Any = None, upper: Any = None) -> TracedSeries:
        limits = [limit for limit in (lower, upper) if limit is not None]
        are_plain = all(type(limit) in (int, float) and limit == limit for limit in limits)
        if not are_plain or limits != sorted(limits) or self.dtype.kind != "f":
            _refuse("clip, except of floats by constants,")
        return self._with(self._values.clip(lower, upper))

    def round(self, decimals: int = 0) -> TracedSeries:
        return self._with(self._values if self.dtype.kind == "b" else self._values.round(decimals))

    def cumsum(self) -> TracedSeries:
        totals = np.nancumsum(self._values).astype(self._example().cumsum().dtype)
        if self.dtype.kind == "f":
            totals = np.where(self.isna()._values, self._values, totals)
        return self._with(totals)

    def dot(self, other: Any) -> Any:
        return self @ other

    def _reduce(self, name: str, *args: Any, skipna: bool = True, **options: Any) -> Any:
        spread = {"ddof": options.pop("ddof", 1)} if name in ("var", "std") else {}
        _require_no(options, name)
        if args:
            _refuse(f"{name} with an axis")
        function = _SKIPPING_NAN[name] if skipna and self.dtype.kind == "f" else getattr(np, name)
        kind = type(getattr(self._example(), name)())
        with self._trace._operation():  # pandas hides NumPy's warnings
            result = function(self._values, **spread)
            if spread:  # NumPy would divide by zero
                result = np.where(self.count() > spread["ddof"], result, np.nan)[()]
            return result.astype(kind) if issubclass(kind, np.generic) else result.item()


def _require_no(options: Mapping[str, Any], function: str) -> None:
    if options:
        _refuse(f"{function} with {next(iter(options))}")


def has_series(*trees: Any) -> bool:
    return any(type(leaf) is TracedSeries for leaf in leaves_of(trees))


def values_of(operand: Any) -> Any:
    return operand._values if type(operand) is TracedSeries else operand


def apply_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """One of NumPy's functions, with a Series among its arguments."""
    name = function.__name__
    if name in _DELEGATING and type(args[0]) is TracedSeries and not has_series(args[1:], kwargs):
        options = {"ddof": 0, **kwargs} if name in ("var", "std") else dict(kwargs)
        if name not in _SKIPPING_NAN:
            _require_no(options, name)
        return getattr(args[0], name)(*args[1:], **options)
    if name not in _CONVERTING:
        _refuse(f"NumPy's {name!r}")
    args, kwargs = map_leaves(values_of, (tuple(args), dict(kwargs)))
    return function(*args, **kwargs)


def apply_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], kwargs: Any) -> Any:
    """An operator or a ufunc, with a Series among its operands."""
    if method != "__call__" or ufunc.nout > 1 or kwargs.keys() - {"out"}:
        _refuse(f"this use of {ufunc.__name__!r}")
    if has_series(kwargs):
        _refuse("a change in place")
    first, *others = (arg for arg in args if type(arg) is TracedSeries)
    for other in others:
        _require_aligned(first, other)
    values = [values_of(arg) for arg in args]
    if kwargs or ufunc is np.matmul:
        return ufunc(*values, **kwargs)
    if ufunc.signature or any(np.ndim(value) > 1 for value in values):
        _refuse(f"{ufunc.__name__!r} with a matrix")
    expected = ufunc(*map(_example_of, args)).dtype
    result = ufunc(*values)
    is_safe_divisor = type(args[-1]) is int and args[-1] != 0
    if ufunc in (np.floor_divide, np.remainder) and expected.kind != "f" and not is_safe_divisor:
        _refuse("a division of integers, which gives floats if a divisor is zero,")
    if result.dtype != expected or result.shape != first.shape:
        _refuse(f"{ufunc.__name__!r}, which pandas makes {expected} and NumPy {result.dtype},")
    name = Deferred(_shared_name, [first._name, others[0]._name]) if others else first._name
    return TracedSeries(result, first._argument, name)


def _example_of(operand: Any) -> Any:
    if type(operand) is TracedSeries:
        return operand._example()
    if isinstance(operand, np.ndarray | list | tuple):
        return np.ones([2] * np.ndim(operand), np.result_type(np.copy(operand)))
    kind: Any = operand.__class__
    return kind(1) if isinstance(operand, Tracer) else operand


def _shared_name(first: Any, second: Any) -> Any:
    return first if first is second or operator.eq(first, second) is True else None


def _require_aligned(first: TracedSeries, second: TracedSeries) -> None:
    """pandas pairs elements by their labels, which is by position only if the labels agree."""
    i, j, trace = first._argument, second._argument, first._trace
    if i == j:
        return
    if not trace._arguments[i].index.equals(trace._arguments[j].index):
        raise UnsupportedError(
            "two Series have different indexes, and pandas would align them. Call a.align(b)"
            " outside the function, or .to_numpy() to pair them by position."
        )
    trace._guard.require(f"leaves[{i}].index.equals(leaves[{j}].index)")
