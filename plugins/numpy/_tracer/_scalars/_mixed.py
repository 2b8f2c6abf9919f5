"""A number whose type depends on the path that the data has taken through the function.

After `best = 0; if x[i] > best: best = x[i]`, `best + 1` wraps around only if it came from `x`,
and `1 / best` raises an error only if it did not. `_number_types.py` says how it is held.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Value
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._scalars._array_items import PythonNumber, python_int, whole_of
from treadle.plugins.numpy._tracer._scalars._number_types import (
    KINDS,
    Kind,
    NumberType,
    example_of,
    is_exact,
)
from treadle.plugins.numpy._tracer._scalars._python_ints import Whole, limits

_TWINS: dict[Kind, Kind] = {float: DType.FLOAT64, complex: DType.COMPLEX128}
"""Python's kinds whose values are those of one of NumPy's."""
_COMPARISONS = "eq ne lt le gt ge".split()


def type_of(trace: Trace, number: Any) -> NumberType:
    if type(number) is MixedNumber:
        return number._type
    if issubclass(kind := number.__class__, np.generic):
        return NumberType(frozenset([DType.of(kind)]))
    if kind is not int:
        return NumberType(frozenset([kind]), 0, int(kind is bool))
    whole = whole_of(trace, number)
    return NumberType(frozenset([int]), whole.low, whole.high)


def values_of(trace: Trace, number: Any, type_: NumberType) -> list[Value]:
    """A number as the values of a type that covers it."""
    if type(number) is MixedNumber:
        return type_.convert(number._type, number._values)
    own = type_of(trace, number)
    with trace._operation():
        if number.__class__ is not int:
            return type_.convert(own, [trace.value(number, own.storage.numpy)])
        whole = whole_of(trace, number)
        whole = whole if type_.only(is_exact).storage is DType.UINT64 else whole.signed(trace)
        return type_.convert(own, [trace.value(whole.exact, whole.dtype)])


def number_of(trace: Trace, type_: NumberType, values: Sequence[Value]) -> TracedArray:
    """The inverse of `values_of`."""
    if len(type_.kinds) > 1:
        mixed = MixedNumber(trace, values[0], scalar=True)
        vars(mixed).update(_type=type_, _values=values)
        return mixed
    if type_.kinds == {int}:
        high = min(type_.high, limits(values[0].dtype.numpy)[1])
        return python_int(trace, Whole.of_value(trace, values[0], (type_.low, high)))
    is_numpys = isinstance(next(iter(type_.kinds)), DType)
    return (TracedArray if is_numpys else PythonNumber)(trace, values[0], scalar=True)


def select(trace: Trace, condition: Value, then: Any, otherwise: Any) -> Any:
    """One of two numbers."""
    if (joint := type_of(trace, then).join(type_of(trace, otherwise))) is None:
        raise UnsupportedError("the data chooses between integers that no one dtype can hold")
    pairs = zip(values_of(trace, then, joint), values_of(trace, otherwise, joint), strict=True)
    return number_of(trace, joint, [a if a is b else ops.where(condition, a, b) for a, b in pairs])


class MixedNumber(TracedArray):
    _type: NumberType
    _values: Sequence[Value]

    def _promotes_as(self) -> Any:
        return self._type.promoted

    def _example(self) -> Any:
        raise UnsupportedError(
            "the type of this number depends on the data. Convert it with int() or float() first."
        )

    def _as(self, type_: NumberType) -> TracedArray:
        """Given that it is now of one of these kinds."""
        return number_of(self._trace, type_, type_.convert(self._type, self._values))

    def _each_kind(self) -> dict[int, TracedArray]:
        """By the tag."""
        codes = sorted(map(KINDS.index, self._type.kinds))
        return {k: self._as(self._type.only({KINDS[k]}.__contains__)) for k in codes}

    def _assuming(self, is_usual: Callable[[Kind], bool], problem: str) -> TracedArray:
        """Python has to finish a call in which it is of another kind."""
        if not (usual := self._type.only(is_usual)).kinds or usual == self._type:
            return self
        self._trace._checks.require(usual.has(self._values[1]), problem)
        return self._as(usual)

    def _as_position(self) -> TracedArray:
        return self._assuming(
            lambda kind: is_exact(kind) and kind not in (bool, DType.BOOL), "an index is no int"
        )

    def _as_index(self) -> Index:
        return TracedArray._as_index(self._assuming(is_exact, "a size is no int"))

    def _as_value(self, dtype: DType) -> Value:
        type_ = self._type
        value = type_.as_dtype(self._values, dtype)
        ints = type_.only({int}.__contains__)
        if not ints.kinds or dtype.kind not in "iu":
            return value
        if Whole(None, type_.low, type_.high, None).fits(dtype.numpy):
            return value
        with self._trace._checks.only_where(is_int := ints.has(self._values[1])):
            return ops.where(is_int, self._as(ints)._as_value(dtype), value)

    def _peek(self, why: str) -> Any:
        return self._each_kind()[int(self._trace._peek(self._values[1], why))]._peek(why)

    def _concrete(self) -> Any:
        return self._each_kind()[int(self._trace._evaluate(self._values[1]))]._concrete()

    def _is_known(self) -> bool:
        return all(map(self._trace._is_known, self._values))

    def _part(self, part: Callable[[Value], Value]) -> Any:
        return self._by_kind(operator.attrgetter("real" if part is ops.real else "imag"))

    def _by_kind(self, function: Callable[..., Any], *others: Any) -> Any:
        """Compute with each kind in turn. Where the tag is another, its checks cannot fail."""
        result = None
        for code, number in self._each_kind().items():
            with self._trace._checks.only_where(is_it := ops.equal(self._values[1], code)):
                one = function(number, *(number if other is self else other for other in others))
            result = one if result is None else select(self._trace, is_it, one, result)
        return result

    def _beside(self, other: Any) -> Any:
        """What to take it as beside one of NumPy's operands. None if each kind needs its turn."""
        if type(other) is MixedNumber or not isinstance(other, np.ndarray | np.generic):
            return None
        dtype = self._trace.dtype(other)
        results = {kind: np.result_type(example_of(kind), dtype) for kind in self._type.kinds}
        if len({*results.values()}) == 1:
            return self
        if not other.ndim:
            return None
        widest = np.result_type(self._type.promoted, dtype)
        return self._assuming(lambda kind: results[kind] == widest, "an array has another dtype")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        others = [arg for arg in args if arg is not self]
        is_plain = method == "__call__" and not kwargs and ufunc.nout == 1
        if not is_plain or self._trace._is_in_operation or _twin_kind(self._type):
            return super().__array_ufunc__(ufunc, method, *args, **kwargs)
        if len(others) == 1 and (taken := self._beside(others[0])) is not None:
            operands = (taken if arg is self else arg for arg in args)
            return super().__array_ufunc__(ufunc, method, *operands)
        if any(map(np.ndim, others)):
            return super().__array_ufunc__(ufunc, method, *args)
        return self._by_kind(lambda _, *operands: ufunc(*operands), *args)


def _twin_kind(type_: NumberType) -> Kind | None:
    """`float`, say, if it is Python's float or NumPy's of 64 bits."""
    return next((k for k in (float, complex) if type_.kinds == {k, _TWINS[k]}), None)


def _as_pythons(number: Any, other: Any) -> tuple[Any, Value | None] | None:
    """The number as Python's, and whether it really is, if that changes no value beside `other`."""
    if type(number) is not MixedNumber:
        return (number, None) if number.__class__ in (bool, int, float, complex) else None
    type_, trace = number._type, number._trace
    becomes_float = other.__class__ is float and type_.kinds - {bool, int, float} == {DType.FLOAT64}
    if not (becomes_float or _twin_kind(type_)):
        return None
    pythons = type_.only(lambda kind: not isinstance(kind, DType))
    return PythonNumber(trace, number._value, scalar=True), pythons.has(number._values[1])


def _on_twins(trace: Trace, function: Any, operands: Sequence[Any]) -> Any:
    """Compute once, as Python does. The result is NumPy's, and cannot fail, if an operand is."""
    found = [_as_pythons(x, y) for x, y in zip(operands, operands[::-1], strict=True)]
    if not all(found):
        return None
    flags = [pair[1] for pair in found if pair and pair[1]]
    with trace._checks.only_where(is_pythons := ops.bitwise_and(flags[0], flags[-1])):
        result = function(*(pair[0] for pair in found if pair))
    return select(trace, is_pythons, result, TracedArray(trace, result._value, scalar=True))


def _operator(name: str, *, swapped: bool = False) -> Any:
    plain = getattr(operator, f"__{name}__")
    inherited = getattr(TracedArray, f"__r{name}__" if swapped else f"__{name}__")

    def function(*operands: Any) -> Any:
        return plain(*operands[:: -1 if swapped else 1])

    def method(self: MixedNumber, *others: Any) -> Any:
        if others and not isinstance(others[0], int | float | complex | np.generic | np.ndarray):
            return inherited(self, *others)
        is_typed = any(isinstance(x, np.ndarray | np.generic) for x in others)
        is_whole = all(map(is_exact, self._type.kinds)) and MixedNumber not in map(type, others)
        if name in _COMPARISONS and is_typed and is_whole:  # NumPy compares an int of any size
            return plain(TracedArray(self._trace, self._value, scalar=True), *others)
        if others and (taken := self._beside(others[0])) is not None:
            return inherited(taken, *others) if taken is self else function(taken, *others)
        result = _on_twins(self._trace, function, (self, *others))
        return self._by_kind(function, *others) if result is None else result

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    setattr(MixedNumber, f"__{_name}__", _operator(_name))
    setattr(MixedNumber, f"__i{_name}__", _operator(_name))
    setattr(MixedNumber, f"__r{_name}__", _operator(_name, swapped=True))
for _name in (*_COMPARISONS, "neg", "abs", "invert"):
    setattr(MixedNumber, f"__{_name}__", _operator(_name))
