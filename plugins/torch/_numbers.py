"""Python's integers and bools in an fx graph, as indices and as conditions on them."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from treadle import ops
from treadle.ir import (
    DType,
    Index,
    Mask,
    Op,
    Value,
    holds,
    is_less,
    is_run_time,
    maximum,
    minimum,
    require,
    specialise,
)


@attrs.frozen
class Truth:
    """A bool that sizes decide. It is true if every index of the mask is zero or more."""

    mask: Mask

    @property
    def margin(self) -> Index:
        """One index that is zero or more just where this is true."""
        return functools.reduce(minimum, self.mask)


def as_value(number: Any) -> Value:
    """A tensor as it is, and a Python number as a tensor of rank 0."""
    if isinstance(number, Value):
        return number
    if isinstance(number, Truth):
        return ops.less_equal(0, ops.size_value(number.margin))
    if isinstance(number, bool | float):
        return ops.constant(number, DType.BOOL if isinstance(number, bool) else DType.FLOAT64)
    return ops.cast(ops.size_value(number), DType.INT64)


def as_index(number: Value, *, signed: bool) -> Index:
    """An integer from the data. A size is never negative, so a signed one takes two."""
    number = ops.cast(number, DType.INT64)
    if not signed:
        return ops.run_time_size(number, "item")
    above, below = (ops.elementwise(Op.MAX, n, 0) for n in (number, ops.subtract(0, number)))
    return ops.run_time_size(above, "above") - ops.run_time_size(below, "below")


def asserted(condition: Truth | Value | bool, message: str) -> list[Value]:
    """Fail the call unless a condition holds. The test is made only if the result is used."""
    if not isinstance(condition, Truth):
        flag = as_value(condition)
        return [ops.check(flag, flag, message, error=RuntimeError)]
    unproved = tuple(index for index in condition.mask if not holds(index))
    require(unproved, message, error=RuntimeError)
    return [as_value(Truth(unproved))] if unproved else []


def _signed(divide: Callable[[Any, Any], Any], sign: int) -> Callable[[Index, Index], Index]:
    """A division of indices for any divisor. `sign` is its result's when both change theirs."""

    def divided(a: Index, b: Index) -> Any:
        if is_less(b, 0):
            return divide(-a, -b) * sign
        if is_run_time(b):
            require((b - 1,), "integer division or modulo by zero", error=ZeroDivisionError)
        return divide(a, b)

    return divided


def _negated(a: Any) -> Truth | Value:
    return Truth((-1 - a.margin,)) if isinstance(a, Truth) else ops.equal(as_value(a), False)


def _both(a: Any, b: Any) -> Truth | Value:
    if isinstance(a, Truth) and isinstance(b, Truth):
        return Truth(a.mask + b.mask)
    return ops.bitwise_and(as_value(a), as_value(b))


# What an fx graph computes from integers in Python, by the function's name.
ARITHMETIC: Mapping[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (operator.add, operator.sub, operator.mul, operator.neg)},
    "floordiv": _signed(operator.floordiv, 1),
    "mod": _signed(operator.mod, -1),
    "sym_max": maximum,
    "sym_min": minimum,
    "sym_sum": sum,
    "ge": lambda a, b: Truth((a - b,)),
    "gt": lambda a, b: Truth((a - b - 1,)),
    "le": lambda a, b: Truth((b - a,)),
    "lt": lambda a, b: Truth((b - a - 1,)),
    "eq": lambda a, b: Truth((a - b, b - a)),
    "ne": lambda a, b: _negated(Truth((a - b, b - a))),
}
# What it computes from bools.
LOGIC: Mapping[str, Callable[..., Any]] = {
    "sym_not": _negated,
    "and_": _both,
    "or_": lambda a, b: _negated(_both(_negated(a), _negated(b))),
}
PYTHON: Mapping[str, Callable[..., Any]] = {
    **ARITHMETIC,
    **LOGIC,
    "getitem": lambda results, position: results[specialise(position)],
}
