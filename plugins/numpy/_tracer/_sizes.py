"""The tracer for an int that is a size: a dynamic extent, a count, or a loop's counter."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import InputError, UnsupportedError, ops
from treadle.ir import (
    DType,
    Index,
    Mask,
    Value,
    evaluate_index,
    holds,
    is_equal,
    is_less,
    is_run_time,
    maximum,
    specialise,
    specialise_if_long,
    terms,
)
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._tracer._base import (
    Known,
    Trace,
    Tracer,
)
from treadle.plugins.numpy._tracer._floats import (
    DIVISIONS,
    NEED_VALUE,
    HostNumber,
    RuntimeBool,
    define_arithmetic,
    float_operator,
    is_other_number,
    use_concrete_value,
)

_SAFE_SCALE = 1 << 20  # times any extent that fits in memory, this is far from overflow
SIZE_COMPARISONS: dict[str, Callable[[Index, Index], bool]] = {
    "eq": is_equal,
    "ne": lambda a, b: not is_equal(a, b),
    "lt": is_less,
    "gt": lambda a, b: is_less(b, a),
    "le": lambda a, b: not is_less(b, a),
    "ge": lambda a, b: not is_less(a, b),
}
"""Each one adds a guard, if the answer depends on a size."""
_ON_INDICES = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)


def as_index(extent: Any) -> Index:
    """An integer of the user's, traced or not, as an index."""
    return extent._as_index() if isinstance(extent, Tracer) else operator.index(extent)


def not_below_zero(length: Index) -> Index:
    """The number of items in a range of this length, which may be negative."""
    return length if holds(length) else maximum(length, 0)


def from_index(trace: Trace, index: Index) -> Any:
    return index if isinstance(index, int | np.integer) else SymbolicInt(trace, index)


def _int_operator(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: SymbolicInt, other: Any) -> Any:
        if _has_run_time_size(self, other):
            return _on_run_time_sizes(function, self, other, swapped)
        if type(other) is RuntimeBool:  # the result is an int
            other = other._concrete()
        if type(other) not in (int, bool, SymbolicInt) or function is operator.truediv:
            return float_operator(function, swapped)(self, other)
        left, right = map(as_index, (other, self) if swapped else (self, other))
        if function in (operator.floordiv, operator.mod) and not is_less(0, right):
            left, right = specialise(left), specialise(right)
        if not _fits(result := function(left, right)):
            result = function(specialise(left), specialise(right))
        return from_index(self._trace, specialise_if_long(result))

    return method


def _has_run_time_size(*operands: Any) -> bool:
    return any(type(x) is SymbolicInt and not x._is_known() for x in operands)


def _on_run_time_sizes(function: Any, number: SymbolicInt, other: Any, swapped: bool) -> Any:
    """A result that is linear in the counters stays an index, whose range can then be proved."""
    trace, order = number._trace, -1 if swapped else 1
    if type(other) in (int, bool, SymbolicInt) and function in _ON_INDICES:
        left, right = (number._index, as_index(other))[::order]
        if function not in DIVISIONS or (not is_run_time(right) and is_less(0, right)):
            result = function(left, right)
            if all(
                sum(map(is_run_time, atoms)) < 2 and abs(c) <= _SAFE_SCALE ** (1 if atoms else 2)
                for atoms, c in terms(result)
            ):
                return from_index(trace, result)
    return function(*(trace._to_data(number), other)[::order])


def _compare_run_time_sizes(name: str, number: SymbolicInt, other: Any) -> Any:
    """A bool if that can be proved, and otherwise a traced one, which knows what it implies."""
    in_data = getattr(operator, name)(number._trace._to_data(number), other)
    if type(other) not in (int, bool, SymbolicInt):
        return in_data
    gap = number._index - as_index(other)
    if name in ("eq", "ne"):
        if holds(gap - 1) or holds(-1 - gap):
            return name == "ne"
        apart = (gap - 1,) if holds(gap) else (-1 - gap,) if holds(-gap) else ()
        implied: tuple[Mask, Mask] = (apart, ()) if name == "eq" else ((), apart)
    else:
        margin = {"ge": gap, "gt": gap - 1, "le": -gap, "lt": -1 - gap}[name]
        if holds(margin) or holds(-1 - margin):
            return holds(margin)
        implied = (-1 - margin,), (margin,)
    vars(in_data)["_implies"] = implied
    return in_data


def _fits(index: Index) -> bool:
    """Whether a kernel's 64 bits hold it, as a Python int holds anything. It may add a guard."""
    if all(len(atoms) < 2 and abs(scale) <= _SAFE_SCALE for atoms, scale in terms(index)):
        return True
    return is_less(index, 2**62) and is_less(-(2**62), index)


def _int_comparison(name: str) -> Any:
    symbolic, plain = SIZE_COMPARISONS[name], getattr(operator, name)

    def method(self: SymbolicInt, other: Any) -> Any:
        if _has_run_time_size(self, other):
            return _compare_run_time_sizes(name, self, other)
        if isinstance(other, Tracer) and not isinstance(other, HostNumber):
            return NotImplemented
        if isinstance(other, int | np.integer | SymbolicInt):
            answer = symbolic(self._index, as_index(other))
            return np.bool_(answer) if isinstance(other, np.integer) else answer
        is_number = isinstance(other, float) or is_other_number(other)
        return plain(int(self), other) if is_number else NotImplemented

    return method


class SymbolicInt(HostNumber):
    """A dynamic extent. Comparing it adds a guard; using it as a plain int specialises on it.

    A loop's counter and an extent that the data decides are not known, so with them the program
    does the comparing and the computing.
    """

    __class__ = int  # type: ignore[assignment]

    def __init__(self, trace: Trace, index: Index) -> None:
        self._trace, self._index = trace, index

    def _as_value(self, dtype: DType) -> Value:
        if dtype.kind in "iu" and dtype is not DType.INT64:
            if not self._is_known():
                converted: Value = self._trace._to_data(self)._as_value(dtype)
                return converted
            limits = np.iinfo(dtype.numpy)
            if is_less(self._index, limits.min) or is_less(min(limits.max, 2**62), self._index):
                raise InputError(f"{int(self)} does not fit in {dtype}")
        return ops.cast(ops.size_value(self._index), dtype)

    def _is_known(self) -> bool:
        return not is_run_time(self._index)

    def _as_index(self) -> Index:
        return self._index

    def _on_host(self) -> Callable[[Known], Any] | None:
        return functools.partial(evaluate_index, self._index) if self._is_known() else None

    def _concrete(self) -> int:
        if not self._is_known():
            raise UnsupportedError(_advice.RUN_TIME_SIZE)
        return specialise(self._index)

    def _peek(self, why: str) -> Any:
        return super()._peek(why) if self._is_known() else self._trace._to_data(self)._peek(why)

    __index__ = __int__ = _concrete

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __hash__(self) -> int:
        return hash(int(self))

    def _for_text(self) -> Any:
        return self._concrete() if self._is_known() else super()._for_text()

    def _describe(self) -> str:
        return ops.describe_extent(self._index)

    def __neg__(self) -> Any:
        return from_index(self._trace, -self._index)

    def __abs__(self) -> Any:
        if not self._is_known():
            return from_index(self._trace, maximum(self._index, -self._index))
        return -self if is_less(self._index, 0) else self


define_arithmetic(SymbolicInt, "add sub mul truediv floordiv mod", _int_operator)
for _name in SIZE_COMPARISONS:
    setattr(SymbolicInt, f"__{_name}__", _int_comparison(_name))
use_concrete_value(
    SymbolicInt,
    f"{NEED_VALUE} invert and rand or ror xor rxor lshift rlshift rshift rrshift pow rpow",
)
