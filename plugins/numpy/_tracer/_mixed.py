"""An integer that is Python's on one path through the function, and NumPy's on another.

After `best = 0; if x[i] > best: best = x[i]`, `best + 1` wraps around only if it came from `x`. So
the program holds a *tag* for the kind beside the number. Most uses need no tag, and it is dropped.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import DType, Op, Value
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._array_items import PythonNumber, python_int, whole_of
from treadle.plugins.numpy._tracer._base import Trace, Tracer
from treadle.plugins.numpy._tracer._python_ints import Whole, limits

Kind: TypeAlias = type | DType
"""One of Python's classes of numbers, or the dtype of one of NumPy's scalars."""
KINDS: tuple[Kind, ...] = (bool, int, *DType)  # a tag is a position in this
_INT64 = limits(np.dtype(np.int64))


def kind_of(number: Any) -> Kind:
    kind: type = number.__class__
    return DType.of(kind) if issubclass(kind, np.generic) else kind


def _example(kind: Kind) -> Any:
    return kind.numpy if isinstance(kind, DType) else kind()


def _is_exact(kind: Kind) -> bool:
    return kind.kind in "biu" if isinstance(kind, DType) else kind in (bool, int)


@attrs.frozen
class NumberType:
    """The kinds that a number may have, and bounds for it where it is a Python int."""

    kinds: frozenset[Kind]
    low: int = 0
    high: int = 0

    @classmethod
    def of(cls, trace: Trace, number: Any) -> NumberType:
        if type(number) is MixedNumber:
            return number._type
        if (kind := kind_of(number)) is not int:
            return cls(frozenset([kind]), 0, int(kind is bool))
        whole = whole_of(trace, number)
        return cls(frozenset([int]), whole.low, whole.high)

    def join(self, other: NumberType) -> NumberType | None:
        """The type of either. Where one is a float, both become the float that NumPy would give."""
        kinds = self.kinds | other.kinds
        if not all(map(_is_exact, kinds)):
            dtype = DType.of(np.result_type(*map(_example, kinds)))
            is_numpys = any(isinstance(kind, DType) for kind in kinds)
            return NumberType(frozenset([dtype if is_numpys else type(dtype.numpy.type().item())]))
        if bool in kinds and not kinds <= {bool, DType.BOOL}:
            kinds = kinds - {bool} | {int}
        joint = NumberType(kinds, min(self.low, other.low), max(self.high, other.high))
        if len(kinds) > 1 and not Whole(None, *joint._span(), None).fits(joint.storage.numpy):
            return None
        return joint if -(2**63) <= joint.low <= joint.high < 2**64 else None

    @property
    def promoted(self) -> np.dtype[Any]:
        return np.result_type(*map(_example, self.kinds))

    def _span(self) -> tuple[int, int]:
        ends = [end for k in self.kinds if isinstance(k, DType) for end in limits(k.numpy)]
        return min(self.low, *ends), max(self.high, *ends)

    @property
    def storage(self) -> DType:
        """A dtype that holds it, whichever kind it is."""
        if self.kinds == {int}:
            return DType.UINT64 if self.low >= 0 and self.high > _INT64[1] else DType.INT64
        promoted = self.promoted
        if len(self.kinds) == 1:
            return DType.of(promoted)
        fits = promoted.kind != "f" and Whole(None, *self._span(), None).fits(promoted)
        return DType.of(promoted) if fits else DType.INT64

    def values(self, trace: Trace, number: Any) -> list[Value]:
        """A number of this type or a narrower one, in its storage, and then any tag."""
        storage, is_mixed = self.storage, type(number) is MixedNumber
        with trace._operation():
            if is_mixed or number.__class__ is not int or storage.kind not in "iu":
                value = number._value if is_mixed else trace.value(number, storage.numpy)
            else:
                whole = whole_of(trace, number)
                whole = whole.signed(trace) if storage is DType.INT64 else whole
                value = trace.value(whole.exact, whole.dtype)
        if len(self.kinds) == 1:
            return [ops.cast(value, storage)]
        if is_mixed:
            tag = number._tag if bool in self.kinds else ops.elementwise(Op.MAX, number._tag, 1)
        else:
            kind = kind_of(number)
            tag = ops.constant(KINDS.index(kind if kind in self.kinds else int), DType.INT8)
        return [ops.cast(value, storage), tag]

    def number(self, trace: Trace, values: Sequence[Value]) -> TracedArray:
        """The inverse of `values`."""
        value = ops.cast(values[0], self.storage)
        if len(self.kinds) > 1:
            mixed = MixedNumber(trace, value, scalar=True)
            vars(mixed).update(_type=self, _tag=values[1])
            return mixed
        if self.kinds == {int}:
            high = min(self.high, limits(value.dtype.numpy)[1])
            return python_int(trace, Whole.of_value(trace, value, (self.low, high)))
        is_numpys = isinstance(next(iter(self.kinds)), DType)
        return (TracedArray if is_numpys else PythonNumber)(trace, value, scalar=True)


def select(trace: Trace, condition: Value, then: Any, otherwise: Any) -> Any:
    """One of two numbers. None if no type holds both."""
    joint = NumberType.of(trace, then).join(NumberType.of(trace, otherwise))
    if joint is None:
        return None
    pairs = zip(joint.values(trace, then), joint.values(trace, otherwise), strict=True)
    return joint.number(trace, [a if a is b else ops.where(condition, a, b) for a, b in pairs])


class MixedNumber(TracedArray):
    """NumPy's functions take it as the promoted kind. Python's operators follow its tag."""

    _type: NumberType
    _tag: Value

    def _promotes_as(self) -> Any:
        return self._type.promoted

    def _example(self) -> Any:
        raise UnsupportedError(
            "whether this number is Python's or NumPy's depends on the data. Convert it with int()."
        )

    def _is(self, kind: Kind) -> Value:
        return ops.equal(self._tag, KINDS.index(kind))

    def _as(self, kind: Kind) -> TracedArray:
        alone = attrs.evolve(self._type, kinds=frozenset([kind]))
        return alone.number(self._trace, [self._value])

    def _as_value(self, dtype: DType) -> Value:
        if int not in self._type.kinds or dtype.kind not in "iu":
            return super()._as_value(dtype)
        if Whole(None, self._type.low, self._type.high, None).fits(dtype.numpy):
            return super()._as_value(dtype)
        as_int = ops.cast(ops.where(self._is(int), self._value, 0), self._value.dtype)
        checked = self._type_of_int().number(self._trace, [as_int])._as_value(dtype)
        return ops.where(self._is(int), checked, super()._as_value(dtype))

    def _type_of_int(self) -> NumberType:
        return attrs.evolve(self._type, kinds=frozenset([int]))

    def _peek(self, why: str) -> Any:
        return as_tagged(super()._peek(why), self._trace._peek(self._tag, why))

    def _concrete(self) -> Any:
        return as_tagged(super()._concrete(), self._trace._evaluate(self._tag))

    def _is_known(self) -> bool:
        return super()._is_known() and self._trace._is_known(self._tag)

    def _by_kind(self, function: Any, others: tuple[Any, ...]) -> Any:
        """Compute with each kind in turn. Where the tag is another, its checks cannot fail."""
        result = None
        for kind in sorted(self._type.kinds, key=KINDS.index):
            with self._trace._checks.only_where(self._is(kind)):
                same = [self._as(kind) if other is self else other for other in others]
                one = function(self._as(kind), *same)
            result = one if result is None else select(self._trace, self._is(kind), one, result)
            if result is None:
                self._example()
        return result


def as_tagged(number: Any, tag: Any) -> Any:
    kind = KINDS[int(tag)]
    return kind.numpy.type(number) if isinstance(kind, DType) else kind(number)


def _operator(name: str, *, swapped: bool = False) -> Any:
    plain = getattr(operator, f"__{name}__")
    inherited = getattr(TracedArray, f"__r{name}__" if swapped else f"__{name}__")

    def function(*operands: Any) -> Any:
        return plain(*operands[:: -1 if swapped else 1])

    def method(self: MixedNumber, *others: Any) -> Any:
        trace = self._trace
        is_typed = bool(others) and isinstance(others[0], np.ndarray | np.generic)
        if is_typed and type(others[0]) is not MixedNumber:
            dtype = trace.dtype(others[0])
            results = {np.result_type(_example(kind), dtype) for kind in self._type.kinds}
            if len(results) == 1 or (others[0].ndim and dtype.kind not in "biu"):
                return inherited(self, *others)
            if others[0].ndim:
                self._example()
        elif others and not isinstance(others[0], int | float | complex | Tracer):
            return inherited(self, *others)
        return self._by_kind(function, others)

    return method


def _comparison(name: str) -> Any:
    def method(self: MixedNumber, other: Any) -> Any:
        stored = (
            TracedArray(x._trace, x._value, scalar=True) if type(x) is MixedNumber else x
            for x in (self, other)
        )
        return getattr(operator, name)(*stored)

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    setattr(MixedNumber, f"__{_name}__", _operator(_name))
    setattr(MixedNumber, f"__i{_name}__", _operator(_name))
    setattr(MixedNumber, f"__r{_name}__", _operator(_name, swapped=True))
for _name in "neg abs invert".split():
    setattr(MixedNumber, f"__{_name}__", _operator(_name))
for _name in "eq ne lt le gt ge".split():
    setattr(MixedNumber, f"__{_name}__", _comparison(_name))
