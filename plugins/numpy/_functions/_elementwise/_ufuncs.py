"""Calls of NumPy's ufuncs, with NumPy 2's promotion."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import DType, Op, Value, holds, product
from treadle.ops import elementwise
from treadle.plugins.numpy._functions._elementwise._formulas import FORMULAS
from treadle.plugins.numpy._functions._operands import Converters, array_of, is_known
from treadle.plugins.numpy._tracer._base import Trace

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def loop_operands(
    trace: Trace,
    ufunc: np.ufunc,
    operands: Sequence[Any],
    dtype: Any = None,
    casting: Any = "same_kind",
) -> list[Value]:
    """The operands in the dtypes of the loop that NumPy would choose."""
    given = [trace.dtype(operand) for operand in operands]
    if all(isinstance(kind, type) for kind in given):
        given = [np.dtype(kind) for kind in given]
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    try:
        every = (*given, *[None] * ufunc.nout)
        dtypes = ufunc.resolve_dtypes(every, signature=signature, casting=casting)[: ufunc.nin]
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    if ufunc.__name__ in _COMPARISONS and dtypes[0].kind in "iu":
        # A Python int need not fit the array's dtype.
        dtypes = tuple(
            np.dtype(np.uint64 if type(operand) is int and operand >= 2**63 else np.int64)
            if (kind is int and (type(operand) is not int or not _fits(operand, chosen)))
            else chosen
            for operand, kind, chosen in zip(operands, given, dtypes, strict=True)
        )
    return [trace.value(operand, kind) for operand, kind in zip(operands, dtypes, strict=True)]


def _fits(number: int, dtype: np.dtype[Any]) -> bool:
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def _comparable(trace: Trace, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Beside an array of integers, a Python int past 64 bits compares as an infinity does."""

    def is_vast(operand: Any) -> bool:
        return type(operand) is int and not -(2**63) <= operand < 2**64

    if not any(np.dtype(trace.dtype(x)).kind in "iu" for x in operands if not is_vast(x)):
        return tuple(operands)
    return tuple((math.inf if x > 0 else -math.inf) if is_vast(x) else x for x in operands)


def _compare_integers(formula: Callable[..., Value], *pair: Value) -> Value:
    """No dtype holds both uint64 and negative numbers, so the signs decide first."""
    if DType.UINT64 not in (value.dtype for value in pair):
        return formula(*(ops.cast(value, DType.INT64) for value in pair))
    signs = [ops.less_equal(0, value) for value in pair]
    unsigned = formula(*(ops.cast(value, DType.UINT64) for value in pair))
    return ops.where(ops.bitwise_and(*signs), unsigned, formula(*signs))


def _power(exponent: Any, a: Value, b: Value) -> Value:
    if a.dtype.kind in "fc":
        # NumPy takes this short cut only for its own dtypes. It shows at -inf and -0.0.
        is_root = type(exponent) is float and exponent == 0.5 and a.dtype is not DType.BFLOAT16
        return elementwise(Op.SQRT, a) if is_root else elementwise(Op.POW, a, b)
    if is_known(exponent) and np.all(np.asarray(exponent) >= 0):
        return elementwise(Op.POW, a, b) if b.shape else ops.integer_power(a, int(exponent))
    shape = ops.broadcast_shapes(a.shape, b.shape)
    message = "an integer cannot be raised to a negative power; convert it to a float first"
    if is_known(exponent) and holds(product(shape) - 1):
        raise InputError(message)
    if b.dtype.kind == "i":
        b = ops.broadcast_to(b, shape)  # with no element to raise, no exponent is wrong
        b = ops.check(b, ops.less_equal(0, b), message)
    return elementwise(Op.POW, a, b)


def _call(ufunc: np.ufunc) -> Callable[..., Any]:
    def convert(trace: Trace, *operands: Any, dtype: Any = None, casting: str = "same_kind") -> Any:
        if ufunc.__name__ in _COMPARISONS:
            operands = _comparable(trace, operands)
        values = loop_operands(trace, ufunc, operands, dtype, casting)
        if ufunc is np.power:
            return _power(operands[1], *values)
        if values[0].dtype is not values[-1].dtype and ufunc.__name__ in _COMPARISONS:
            return _compare_integers(FORMULAS[ufunc.__name__], *values)
        return FORMULAS[ufunc.__name__](*values)

    return convert


# Earlier releases of NumPy make a Python number an array first, which can widen the result.
_OUTER_KEEPS_NUMBERS_WEAK = np.add.outer(np.ones(1, np.float32), 1.0).dtype == np.float32


def _outer(ufunc: np.ufunc) -> Callable[..., Any]:
    def convert(trace: Trace, a: Any, b: Any, /, *, dtype: Any = None) -> Any:
        left, right = trace.value(a), array_of(trace, b)
        if _OUTER_KEEPS_NUMBERS_WEAK and not (left.shape and right.ndim):
            return _call(ufunc)(trace, a, b, dtype=dtype)
        spread = ops.reshape(left, [*left.shape, *[1] * right.ndim])
        return _call(ufunc)(trace, array_of(trace, spread), right, dtype=dtype)

    return convert


_UFUNCS: list[np.ufunc] = [getattr(np, name) for name in (*FORMULAS, "power")]
CONVERTERS: Converters = {
    **{ufunc.__name__: _call(ufunc) for ufunc in _UFUNCS},
    **{f"{ufunc.__name__}.outer": _outer(ufunc) for ufunc in _UFUNCS if ufunc.nin == 2},
}
