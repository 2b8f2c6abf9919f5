"""What converters share: their table, and ATen's rules for promotion, numbers and axes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Op, Value, specialise

Operand: TypeAlias = Value | Index | float
F = TypeVar("F", bound=Callable[..., Any])

_NUMBERS: dict[type, DType] = {bool: DType.BOOL, float: DType.FLOAT32}


class Table:
    """A decorator that files a converter under overloads: `relu` is `aten.relu.default`."""

    def __init__(self) -> None:
        self.table: dict[str, Callable[..., Any]] = {}

    def __call__(self, names: str, namespace: str = "aten") -> Callable[[F], F]:
        def file(function: F) -> F:
            for name in names.split():
                self.table[f"{namespace}.{name}{'' if '.' in name else '.default'}"] = function
            return function

        return file


def typed(operand: Operand, dtype: DType) -> Value:
    """A tensor, a number or a size in this dtype. An integer that does not fit wraps."""
    if isinstance(operand, Value):
        return ops.cast(operand, dtype)
    if not isinstance(operand, int | float | complex):
        return ops.cast(ops.size_value(operand), dtype)
    with np.errstate(all="ignore"):
        return ops.constant(np.asarray(operand).astype(dtype.numpy))


def limits_of(dtype: DType) -> tuple[float, float]:
    """The range of the numbers that torch converts to this dtype. -1 is all ones if unsigned."""
    low, high = ops.finite_range(dtype)
    return low or -high, high


def fitted(operand: Operand, dtype: DType) -> Value:
    """Like `typed`, for the ops in which torch refuses a number that an integer cannot hold."""
    if isinstance(operand, int | float) and dtype.kind in "iu":
        low, high = limits_of(dtype)
        if not low <= operand <= high:
            raise UnsupportedError(f"{operand} does not fit {dtype}")
    return typed(operand, dtype)


def widened(operand: Operand, dtype: DType) -> Value:
    """An operand of an op that gives `dtype`, in what torch computes in: never a 16-bit float."""
    if isinstance(operand, Value) and operand.shape:
        operand = ops.cast(operand, dtype)
    return typed(operand, dtype.accumulator)


def require(value: Value, condition: Value, message: str) -> Value:
    """`value`, or eager torch's error if `condition` is false anywhere.

    One verdict serves all elements, so that the error stays if only a slice of `value` is used.
    """
    if condition.shape:
        condition = ops.reduce(ops.Fold(Op.AND), condition, range(len(condition.shape)))
    return ops.check(value, condition, message, error=RuntimeError)


def _category(dtype: DType) -> int:
    return {"b": 0, "f": 2}.get(dtype.kind, 1)


def _joined(a: DType, b: DType) -> DType:
    if _category(a) != _category(b):
        return max(a, b, key=_category)
    if a.kind == "f" and a.itemsize == b.itemsize:
        return a if a is b else a.accumulator
    return max(a, b, key=lambda d: d.itemsize) if a.kind == "f" else _integer_join(a, b)


def _integer_join(a: DType, b: DType) -> DType:
    if (joined := DType.of(np.promote_types(a.numpy, b.numpy))).kind == "f":
        raise UnsupportedError(f"{a} and {b} have no common type")
    return joined


def promoted(a: Operand, b: Operand) -> DType:
    """`torch.result_type`: a number, or a tensor of rank 0, counts only if its kind is higher."""

    def standing(operand: Operand) -> tuple[int, DType]:
        if isinstance(operand, Value):
            return 1 + bool(operand.shape), operand.dtype
        return 0, _NUMBERS.get(type(operand), DType.INT64)

    (low, weak), (high, strong) = sorted(map(standing, (a, b)), key=lambda pair: pair[0])
    return _joined(weak, strong) if low == high else max(strong, weak, key=_category)


def scaled(value: Value, factor: Operand) -> Value:
    if factor == 1:
        return value
    return ops.ufunc(Op.MUL, value, typed(factor, value.dtype))


def filled(shape: Sequence[Index], number: Operand, dtype: DType) -> Value:
    return ops.broadcast_to(fitted(number, dtype), shape)


def total(x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    return ops.reduce(ops.Fold(Op.ADD), x, axes, keepdims=keepdims)


def ranked(x: Value) -> Value:
    """An op that takes an axis treats a tensor of rank 0 as a vector."""
    return x if x.shape else ops.reshape(x, [1])


def per_axis(numbers: Sequence[Index] | int, rank: int) -> list[int]:
    """An argument such as a stride, in which one number may stand for all axes."""
    listed = [numbers] if isinstance(numbers, int) else [*map(specialise, numbers)]
    return listed * rank if len(listed) == 1 else listed


def constant(number: Any) -> Any:
    """A number that the op's formula depends on."""
    if isinstance(number, Value):
        raise UnsupportedError("one of its numbers is known only when it runs")
    return number if isinstance(number, float | bool) else specialise(number)
