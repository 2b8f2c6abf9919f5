"""The standard reducers, and reductions written with them."""

import math
from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir import (
    Array,
    DType,
    Expr,
    Literal,
    Op,
    Reduce,
    Reducer,
    State,
    Value,
    apply,
    product,
)
from treadle.ops._elementwise import cast, elementwise, size_value
from treadle.ops._views import expand_dims, normalise_axes

_UFUNCS: dict[Op, np.ufunc] = {
    Op.ADD: np.add,
    Op.MUL: np.multiply,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: np.logical_and,
    Op.OR: np.logical_or,
}


def _neutral(op: Op, dtype: DType) -> Literal:
    op.result([dtype, dtype])
    if op in (Op.ADD, Op.MUL) or (op in (Op.AND, Op.OR) and dtype is DType.BOOL):
        return Literal(op in (Op.MUL, Op.AND), dtype)
    if op not in (Op.MIN, Op.MAX):
        raise IRError(f"cannot fold {dtype} with {op.text}")
    if dtype.kind == "f":
        return Literal(math.inf if op is Op.MIN else -math.inf, dtype)
    limits = np.iinfo(dtype.numpy)
    return Literal(limits.max if op is Op.MIN else limits.min, dtype)


@attrs.frozen
class Fold(Reducer):
    """Combine elements with `ADD`, `MUL`, `MIN` or `MAX`, or booleans with `AND` or `OR`."""

    name: ClassVar[str] = "fold"

    op: Op

    def __str__(self) -> str:
        return self.op.text

    def identity(self, dtypes: Sequence[DType]) -> State:
        return (_neutral(self.op, dtypes[0]),)

    def combine(self, left: State, right: State) -> State:
        return (apply(self.op, left[0], right[0]),)

    def evaluate(self, operands: Sequence[Array]) -> Sequence[Array]:
        (array,) = operands
        wide = np.float64 if array.dtype.kind == "f" else array.dtype
        initial = _neutral(self.op, DType.of(array.dtype)).value
        return [_UFUNCS[self.op].reduce(array, -1, wide, initial=initial)]


@attrs.frozen
class ArgExtreme(Reducer):
    """The position of the first least (`MIN`) or greatest (`MAX`) element. NaN beats both."""

    name: ClassVar[str] = "arg-extreme"

    op: Op

    def __str__(self) -> str:
        return f"arg{self.op.text}"

    def identity(self, dtypes: Sequence[DType]) -> State:
        return _neutral(self.op, dtypes[0]), _neutral(Op.MIN, DType.INT64)

    def lift(self, elements: State, position: Expr) -> State:
        return elements[0], position

    def combine(self, left: State, right: State) -> State:
        (a, here), (b, there) = left, right
        wins, ties = (a < b if self.op is Op.MIN else b < a), apply(Op.EQ, a, b)
        if a.dtype.kind == "f":
            a_nan, b_nan = apply(Op.NE, a, a), apply(Op.NE, b, b)
            wins, ties = wins | (a_nan & apply(Op.NOT, b_nan)), ties | (a_nan & b_nan)
        keep = wins | (ties & (here < there))
        return apply(Op.SELECT, keep, a, b), apply(Op.SELECT, keep, here, there)

    def finish(self, state: State) -> State:
        return state[1:]

    def evaluate(self, operands: Sequence[Array]) -> Sequence[Array]:
        return [(np.argmin if self.op is Op.MIN else np.argmax)(operands[0], -1)]


def reduce(reducer: Reducer, source: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    """The first output of a reduction over any set of axes."""
    reduced = tuple(sorted(normalise_axes(axes, len(source.shape))))
    result = Reduce(reducer, (source,), reduced).output()
    return expand_dims(result, reduced) if keepdims else result


def mean(source: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    """The sum of floats over their count."""
    total = reduce(Fold(Op.ADD), source, axes)
    count = size_value(product(source.shape[axis] for axis in axes))
    result = elementwise(Op.DIV, total, cast(count, source.dtype))
    return expand_dims(result, axes) if keepdims else result
