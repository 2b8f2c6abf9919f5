"""Python's unbounded ints in 64 bits. A result is checked only if its bounds do not prove it fits.

Addition, multiplication, left shifts and bitwise ops keep their low 64 bits right even when they
overflow. So `(h * 31 + c) & MASK` takes those bits, and needs none of the checks on the way.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from treadle import ops
from treadle.ir import DType, Index, Value, holds
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace

TOO_LARGE = "a Python int needs more than 64 bits"
LARGEST = 9.2e18  # under 2**63 by more than the error of an estimate in float32
_LEAST, _GREATEST = -(2**63), 2**63 - 1
_TALLY = 2**62 + 1
"""The bound of an int that starts below `_TALLY_START` and takes only small steps.

It holds after any further such step, since Python would need years to get there.
"""
_TALLY_START, _SMALL_STEP = 2**61, 2**8
_KEEP_LOW_BITS = (
    *(operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.invert),
    *(operator.and_, operator.or_, operator.xor),
)


@attrs.frozen(eq=False)
class Whole:
    """An int between two bounds. Its parts are plain ints, or traced scalars of NumPy's."""

    exact: Any
    """In int64, or in uint64 if only that holds its bounds. To use it is to run its checks."""
    low: int
    high: int
    bits: Any
    """The low 64 bits as an int64, which depend on no check for overflow."""
    is_checked: bool = False
    """Whether `exact` depends on one."""

    @classmethod
    def of_constant(cls, number: int) -> Whole:
        return cls(number, number, number, (number - _LEAST) % 2**64 + _LEAST)

    @classmethod
    def of_value(cls, trace: Trace, value: Value, bounds: tuple[int, int] | None = None) -> Whole:
        low, high = bounds or limits(value.dtype.numpy)
        exact, bits = (ops.cast(value, dtype) for dtype in (_holder(high), DType.INT64))
        return cls(_scalar(trace, exact), low, high, _scalar(trace, bits))

    @classmethod
    def of_index(cls, trace: Trace, index: Index) -> Whole:
        low = next((-n for n in (0, 2**31) if holds(index + n)), _LEAST)
        high = next((n - 1 for n in (2**7, 2**15, 2**31) if holds(n - 1 - index)), _GREATEST)
        return cls.of_value(trace, ops.size_value(index), (low, high))

    @property
    def dtype(self) -> np.dtype[Any]:
        return _holder(self.high).numpy

    def fits(self, dtype: np.dtype[Any]) -> bool:
        least, greatest = limits(dtype)
        return least <= self.low and self.high <= greatest

    def signed(self, trace: Trace) -> Whole:
        """The same number in int64, which is checked."""
        if self.low >= _LEAST and self.high <= _GREATEST:
            return self
        fits = (self.exact >= _LEAST) & (self.exact <= _GREATEST)
        return _limited(trace, self.exact, fits, self.low, self.high, self.bits)


def limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def widened(low: int, high: int) -> tuple[int, int]:
    """The least of a few wide bounds that cover these, for an int that a loop carries."""
    if all(abs(end) <= _TALLY_START or abs(end) == _TALLY for end in (low, high)):
        return 0 if low >= 0 else -_TALLY, _TALLY
    return (0, _GREATEST if high <= _GREATEST else 2**64 - 1) if low >= 0 else (_LEAST, _GREATEST)


def _holder(high: int) -> DType:
    return DType.INT64 if high <= _GREATEST else DType.UINT64


def _scalar(trace: Trace, value: Value) -> Any:
    return TracedArray(trace, value, scalar=True)


def _traced(trace: Trace, number: Any, dtype: DType = DType.INT64) -> Any:
    """The number's low bits, in a dtype of 64."""
    if type(number) is int:
        return _scalar(trace, ops.constant(np.uint64(number % 2**64).astype(dtype.numpy)))
    return _scalar(trace, ops.cast(number._value, dtype))


def _limited(trace: Trace, result: Any, fits: Any, low: int, high: int, bits: Any) -> Whole:
    value = trace._checks.limited(_traced(trace, result)._value, trace.value(fits), TOO_LARGE)
    low, high = (min(max(end, _LEAST), _GREATEST) for end in (low, high))
    return Whole(_scalar(trace, value), low, high, bits, is_checked=True)


def apply(trace: Trace, function: Callable[..., Any], operands: Sequence[Whole]) -> Whole:
    """An operator on one or two ints whose result is an int."""
    left, right = operands[0], operands[-1]
    if right.low == right.high and right.low > 0 and right.low.bit_count() == 1:
        if function is operator.mod and right.low <= 2**64:
            function, right = operator.and_, Whole.of_constant(right.low - 1)
        elif function is operator.floordiv:
            function, right = operator.rshift, Whole.of_constant(right.low.bit_length() - 1)
    if function is operator.and_ and any(x.fits(DType.UINT64.numpy) for x in (left, right)):
        mask, other = sorted((left, right), key=lambda x: (x.low < 0, x.is_checked, x.high))
        bits = _traced(trace, mask.exact) & _traced(trace, other.bits)
        masked = Whole.of_value(trace, bits._value, (0, mask.high))
        return attrs.evolve(masked, is_checked=mask.is_checked)
    if function is operator.mul and left.low == left.high:
        left, right = right, left
    if function in _RULED_OUT:
        right = _in_domain(trace, function, right)
    return _compute(trace, function, [left, right][: len(operands)])


_RULED_OUT: dict[object, tuple[str, type[Exception]]] = {
    operator.floordiv: ("division by zero", ZeroDivisionError),
    operator.mod: ("division by zero", ZeroDivisionError),
    operator.lshift: ("negative shift count", ValueError),
    operator.rshift: ("negative shift count", ValueError),
    operator.pow: ("an int to a negative power is a float", ValueError),
}


def _in_domain(trace: Trace, function: Any, right: Whole) -> Whole:
    """The right operand, checked for the values that Python refuses."""
    divides = function in (operator.floordiv, operator.mod)
    if right.low > 0 or (right.high < 0 if divides else right.low == 0):
        return right
    number = _traced(trace, right.exact, _holder(right.high))
    allowed = number != 0 if divides else number >= 0
    usable = number if divides else np.maximum(number, 0)  # NumPy's own check would fail first
    value = trace._checks.checked(usable._value, allowed._value, *_RULED_OUT[function])
    low = right.low if divides else 0
    return Whole.of_value(trace, value, (low, max(low, right.high)))


def _compute(trace: Trace, function: Any, operands: Sequence[Whole]) -> Whole:
    low, high = _bounds(function, operands[0], operands[-1])
    keeps_low_bits = function in (*_KEEP_LOW_BITS, operator.lshift)
    is_unsigned = all(x.low >= 0 for x in operands) and any(x.high > _GREATEST for x in operands)
    # An int of which little is known is far more likely to be small than to need the top bit.
    may_be_unsigned = is_unsigned or all(x.high < 2**62 for x in operands)
    fits = (low >= _LEAST and high <= _GREATEST) or (may_be_unsigned and low >= 0 and high < 2**64)

    def on(parts: Sequence[Any], dtype: DType = DType.INT64) -> Any:
        first, *rest = parts
        is_short = function is operator.pow and type(rest[0]) is int  # it is multiplied out
        rest = rest if is_short else [_traced(trace, part, dtype) for part in rest]
        return function(_traced(trace, first, dtype), *rest)

    bits = None
    if function is operator.lshift:
        bits = on([operands[0].bits, operands[1].exact])
    elif keeps_low_bits:
        bits = on([x.bits for x in operands])
    if fits and (keeps_low_bits or is_unsigned) and all(x.high < 2**64 for x in operands):
        result = on([x.exact for x in operands], DType.INT64 if keeps_low_bits else DType.UINT64)
    else:
        operands = [x.signed(trace) for x in operands]
        result = on([x.exact for x in operands])
        if not _LEAST <= low <= high <= _GREATEST:
            is_right = _has_not_wrapped(trace, function, operands, result)
            whole = _limited(trace, result, is_right, low, high, bits)
            return whole if bits is not None else attrs.evolve(whole, bits=whole.exact)
    whole = Whole.of_value(trace, result._value, (low, high))
    is_checked = any(operand.is_checked for operand in operands)
    return attrs.evolve(whole, bits=whole.bits if bits is None else bits, is_checked=is_checked)


def _bounds(function: Any, left: Whole, right: Whole) -> tuple[int, int]:
    """Those of Python's result. Beyond 64 bits they need only say so."""
    reach = max(abs(left.low), abs(left.high))
    match function:
        case operator.add:
            return _stepped(left.low, right.low), _stepped(left.high, right.high)
        case operator.sub:
            return _stepped(left.low, -right.high), _stepped(left.high, -right.low)
        case operator.neg | operator.pos | operator.invert:
            ends = [function(left.low), function(left.high)]
        case operator.abs:
            ends = [0, reach]
        case operator.and_ | operator.or_ | operator.xor:
            edges = (left.low, left.high, right.low, right.high)
            span = 1 << max(max(end, ~end) for end in edges).bit_length()
            ends = [0 if min(edges) >= 0 else -span, span - 1]
        case operator.mod:
            ends = [min(right.low + 1, 0), max(right.high - 1, 0)]
        case operator.floordiv if right.low < 0:
            ends = [-reach, reach]
        case operator.floordiv:
            ends = [x // max(y, 1) for x in (left.low, left.high) for y in (right.low, right.high)]
        case operator.pow:
            top = max(reach, 1) ** min(right.high, 65)
            ends = [0 if left.low >= 0 else -top, top]
        case _:
            most = 2**65 if function is operator.mul else 65
            rights = (min(right.low, most), min(right.high, most))
            ends = [function(*pair) for pair in itertools.product((left.low, left.high), rights)]
    return min(ends), max(ends)


def _stepped(bound: int, step: int) -> int:
    small, large = sorted((bound, step), key=abs)
    return large if abs(large) == _TALLY and abs(small) <= _SMALL_STEP else bound + step


def _has_not_wrapped(trace: Trace, function: Any, operands: Sequence[Whole], result: Any) -> Any:
    x, y = (_traced(trace, operand.exact) for operand in (operands[0], operands[-1]))
    known = operands[-1].exact if type(operands[-1].exact) is int else None
    match function:
        case operator.add | operator.sub if known is not None:
            return result >= x if function(0, known) >= 0 else result < x
        case operator.add:
            return (x ^ result) & (y ^ result) >= 0
        case operator.sub:
            return (x ^ y) & (x ^ result) >= 0
        case operator.mul if known:
            return (x <= _GREATEST // abs(known)) & (x >= -(_GREATEST // abs(known)))
        case operator.mul | operator.pow:  # in float32, which every device has
            return abs(function(x.astype(np.float32), y.astype(np.float32))) < LARGEST
        case operator.lshift:
            return result >> y == x
        case operator.floordiv:
            return (x != _LEAST) | (y != -1)
        case operator.neg | operator.abs:
            return x != _LEAST
    return np.True_  # only an operand was too large
