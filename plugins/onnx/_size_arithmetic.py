"""Elementwise ops on single numbers that are formulas in sizes.

A rule gives exactly what the op would compute, rounding and wrapping included, or else None.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle.ir import (
    DType,
    Index,
    Map,
    Op,
    Symbolic,
    holds,
    is_run_time,
    is_surely_equal,
    maximum,
    minimum,
    require,
    subexpressions,
)

_MOST_PARTS = 128  # of a formula, which could double with every node
_SIGNIFICANT_BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}
_FINEST = 2**14  # of denominators. No dtype underflows on the reciprocal


@attrs.frozen
class Ratio:
    """A float that is `numerator / denominator`. The denominator is positive.

    If it `is_rounded`, the float is only the nearest one, but has the same floor and ceiling.
    """

    numerator: Index
    denominator: Index = 1
    is_rounded: bool = False


Number: TypeAlias = Index | float | Ratio
"""A bool is one of Python's, never a formula."""


def apply_map(node: Map, operands: Sequence[Number]) -> Number | None:
    """One element of the node, given that element of each operand."""
    source, dtype = node.operands[0].dtype, node.types[0].dtype
    if not any(isinstance(operand, Symbolic | Ratio) for operand in operands):
        pairs = zip(operands, node.operands, strict=True)
        arrays = [np.asarray(operand, value.dtype.numpy) for operand, value in pairs]
        return python_number(node.op.evaluate(arrays, dtype))
    if source.kind == "f":
        result = _on_floats(node.op, operands, dtype)
    else:
        result = _on_integers(node.op, operands, dtype)
    return None if result is None else _fitted(result, dtype)


def python_number(scalar: Any) -> int | float:
    """A NumPy scalar as a bool, an int or a float."""
    number: int | float = scalar.item() if scalar.dtype.kind in "biu" else float(scalar)
    return number


def _fitted(number: Number, dtype: DType) -> Number | None:
    """The number, if the dtype can hold it."""
    if isinstance(number, Ratio):
        # A quotient rounds to a whole number only if its operands have nearly all the bits.
        most = 2 ** (_SIGNIFICANT_BITS[dtype] - (2 if number.is_rounded else 0))
        numerator, denominator = number.numerator, number.denominator
        limits = most - numerator, most + numerator, most - denominator
        return number if _is_short(numerator) and all(map(holds, limits)) else None
    if dtype.kind not in "iu" or isinstance(number, float):
        return number
    low, high = int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)
    if isinstance(number, int):
        return (number - low) % (high - low + 1) + low
    if not _is_short(number):
        return None
    if dtype is DType.INT32 and is_run_time(number):  # TensorFlow's shapes are of this type
        require((number - low, high - number), "a size that the data decides does not fit int32")
        return number
    return (
        number if dtype is DType.INT64 or (holds(number - low) and holds(high - number)) else None
    )


def _is_short(index: Index) -> bool:
    return len([*subexpressions(index)]) <= _MOST_PARTS


def _is_less(a: Index, b: Index) -> bool | None:
    if holds(b - a - 1):
        return True
    return False if holds(a - b) else None


def _is_equal(a: Index, b: Index) -> bool | None:
    if is_surely_equal(a, b):
        return True
    return False if not is_run_time(a - b) or holds(a - b - 1) or holds(b - a - 1) else None


def _negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _truncating_divide(a: Index, b: Index) -> Index | None:
    negatives = [_is_less(side, 0) for side in (a, b)]
    if None in negatives:
        return None
    signs = [-1 if is_negative else 1 for is_negative in negatives]
    return (a * signs[0]) // (b * signs[1]) * (signs[0] * signs[1])


_COMPARISONS: dict[Op, Callable[[Index, Index], bool | None]] = {
    Op.EQ: _is_equal,
    Op.NE: lambda a, b: _negated(_is_equal(a, b)),
    Op.LT: _is_less,
    Op.LE: lambda a, b: _negated(_is_less(b, a)),
}
# These commute with multiplying all their operands by a positive number.
_LINEAR: dict[Op, Callable[..., Index]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.NEG: operator.neg,
    Op.MIN: minimum,
    Op.MAX: maximum,
    Op.ABS: lambda a: maximum(a, -a),
}
_ON_INTEGERS: dict[Op, Callable[..., Index | None]] = {
    **_COMPARISONS,
    **_LINEAR,
    Op.MUL: operator.mul,
    Op.TRUNC_DIV: _truncating_divide,
    Op.FLOOR_DIV: lambda a, b: a // b if holds(b - 1) else None,
    Op.FLOOR_MOD: lambda a, b: a % b if holds(b - 1) else None,
}


def _on_integers(op: Op, operands: Sequence[Any], dtype: DType) -> Number | None:
    if op is not Op.CAST:
        return _ON_INTEGERS[op](*operands) if op in _ON_INTEGERS else None
    number: Index = operands[0]
    if dtype is DType.BOOL:
        return _COMPARISONS[Op.NE](number, 0)
    return Ratio(number) if dtype.kind == "f" else number


def _on_floats(op: Op, operands: Sequence[Any], dtype: DType) -> Number | None:
    if op is Op.LT and operands[1] == math.inf:
        return True
    if not all(isinstance(x, Ratio) or math.isfinite(x) for x in operands):
        return None
    ratios = [x if isinstance(x, Ratio) else Ratio(*x.as_integer_ratio()) for x in operands]
    a, b = ratios[0], ratios[-1]
    if op is Op.FLOOR:
        return Ratio(a.numerator // a.denominator)
    if op is Op.CEIL:
        return Ratio(-(-a.numerator // a.denominator))
    if op is Op.CAST and dtype.kind in "iu":
        return _truncating_divide(a.numerator, a.denominator)
    if a.is_rounded or b.is_rounded:
        return None
    if op is Op.CAST:
        return a if dtype.kind == "f" else _COMPARISONS[Op.NE](a.numerator, 0)
    # An exact ratio's denominator is a power of two.
    denominators = [ratio.denominator for ratio in ratios if isinstance(ratio.denominator, int)]
    common = max(denominators)
    scaled = [r.numerator * (common // d) for r, d in zip(ratios, denominators, strict=True)]
    if op in _COMPARISONS:
        return _COMPARISONS[op](*scaled)
    if op in _LINEAR:
        return _quotient(_LINEAR[op](*scaled), common)
    if op is Op.MUL:
        return _quotient(a.numerator * b.numerator, a.denominator * b.denominator)
    return _quotient(*scaled) if op is Op.DIV and holds(scaled[1] - 1) else None


def _quotient(numerator: Index, denominator: Index) -> Ratio | None:
    if numerator % denominator == 0:
        return Ratio(numerator // denominator)
    if isinstance(denominator, int) and denominator.bit_count() == 1:
        return Ratio(numerator, denominator) if denominator <= _FINEST else None
    return Ratio(numerator, denominator, is_rounded=True)
