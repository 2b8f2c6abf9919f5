"""The kinds that a number may have on different paths, and the values that hold such a number.

A number of several kinds has a *tag* for its present one. Its first value is the number in the
promoted dtype, which is all that most uses need, so the rest is usually dropped. Further values
keep the kinds that this dtype would round. All work here is elementwise, so it serves lists too.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle import ops
from treadle.ir import DType, Value
from treadle.plugins.numpy._tracer._scalars._python_ints import limits, widened

Kind: TypeAlias = type | DType
"""One of Python's classes of numbers, or the dtype of one of NumPy's scalars."""
KINDS: tuple[Kind, ...] = (bool, int, float, complex, *DType)  # a tag is a position in this


def example_of(kind: Kind) -> Any:
    """What stands for it in NumPy's promotion."""
    return kind.numpy if isinstance(kind, DType) else kind()


def is_exact(kind: Kind) -> bool:
    return kind.kind in "biu" if isinstance(kind, DType) else kind in (bool, int)


def converted(value: Value, dtype: DType) -> Value:
    return ops.cast(ops.real(value) if value.dtype.kind == "c" != dtype.kind else value, dtype)


@attrs.frozen
class NumberType:
    kinds: frozenset[Kind]
    low: int = 0
    high: int = 0
    """Bounds for it where it is a Python int."""

    def join(self, other: NumberType) -> NumberType | None:
        """The type of either. None if no 64 bits hold their integers, or NumPy cannot promote."""
        low, high = min(self.low, other.low), max(self.high, other.high)
        joint = NumberType(self.kinds | other.kinds, low, high)
        try:
            promoted = joint.promoted
        except TypeError:
            return None
        exact = joint.only(is_exact)
        if promoted.kind == "O" or not -(2**63) <= low <= high < 2**64:
            return None
        return joint if len(exact.kinds) < 2 or exact._fits(exact.storage.numpy) else None

    def only(self, is_kept: Any) -> NumberType:
        kinds = frozenset(filter(is_kept, self.kinds))
        return NumberType(kinds, self.low, self.high) if int in kinds else NumberType(kinds)

    def with_room(self) -> NumberType:
        """Bounds that have moved are widened at once, so that they need not move again."""
        if int not in self.kinds or (len(self.kinds) > 1 and self.high - self.low <= 1):
            return self
        return NumberType(self.kinds, *widened(self.low, self.high))

    @functools.cached_property
    def promoted(self) -> np.dtype[Any]:
        return np.result_type(*map(example_of, self.kinds))

    def _fits(self, dtype: np.dtype[Any]) -> bool:
        if dtype.kind not in "biu":
            return False
        ends = [end for k in self.kinds if isinstance(k, DType) for end in limits(k.numpy)]
        least, greatest = limits(dtype)
        return all(least <= end <= greatest for end in (self.low, self.high, *ends))

    @functools.cached_property
    def storage(self) -> DType:
        """That of its first value."""
        if self.kinds <= {bool, int} and self.low >= 0 and self.high >= 2**63:
            return DType.UINT64
        is_narrow = all(map(is_exact, self.kinds)) and not self._fits(self.promoted)
        return DType.INT64 if is_narrow else DType.of(self.promoted)

    @functools.cached_property
    def _rounded(self) -> list[NumberType]:
        """The groups of kinds that each have a value of their own."""
        if all(map(is_exact, self.kinds)):
            return []
        is_wide = self.storage in (DType.FLOAT64, DType.COMPLEX128)
        groups = [self.only(is_exact), self.only(lambda k: k in (float, complex) and not is_wide)]
        return [group for group in groups if group.kinds]

    @property
    def dtypes(self) -> list[DType]:
        """Those of its values: the promoted number, the tag, and the kinds that it would round."""
        if len(self.kinds) == 1:
            return [self.storage]
        return [self.storage, DType.INT8, *(group.storage for group in self._rounded)]

    def tag(self, values: Sequence[Value]) -> Value:
        if len(self.kinds) > 1:
            return values[1]
        (kind,) = self.kinds
        return ops.broadcast_to(ops.constant(KINDS.index(kind), DType.INT8), values[0].shape)

    def holder(self, values: Sequence[Value], kind: Kind) -> Value:
        """The value that has the number exactly, where it is of this kind."""
        groups = enumerate(self._rounded if len(self.kinds) > 1 else (), 2)
        return values[next((k for k, group in groups if kind in group.kinds), 0)]

    def as_dtype(self, values: Sequence[Value], dtype: DType) -> Value:
        """The number, rounded only once."""
        result = converted(values[0], dtype)
        if dtype is not self.storage and len(self.kinds) > 1:
            for group, value in zip(self._rounded, values[2:], strict=True):
                result = ops.where(group.has(values[1]), converted(value, dtype), result)
        return result

    def has(self, tag: Value) -> Value:
        """Whether the tag is one of its kinds."""
        codes = sorted(map(KINDS.index, self.kinds))
        return functools.reduce(ops.bitwise_or, [ops.equal(tag, code) for code in codes])

    def convert(self, source: NumberType, values: Sequence[Value]) -> list[Value]:
        """The values of a number of another type, whose present kind is one of this one's."""
        if source.kinds == self.kinds and source.dtypes == self.dtypes:
            return list(values)
        if len(self.kinds) == 1:
            return [converted(source.holder(values, *self.kinds), self.storage)]
        result = [source.as_dtype(values, self.storage), source.tag(values)]
        for group in self._rounded:
            if shared := group.kinds & source.kinds:
                held = source.holder(values, min(shared, key=KINDS.index))
                result.append(converted(held, group.storage))
            else:
                result.append(ops.broadcast_to(ops.constant(0, group.storage), values[0].shape))
        return result
