"""NumPy's elementwise functions, with NumPy 2's promotion."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import ops
from treadle._errors import InputError, UnsupportedError
from treadle.array._trace import Trace
from treadle.ir import DType, Op, Value
from treadle.ops import elementwise

BOOLEAN = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def apply_op(op: Op, *operands: Value) -> Value:
    """An operation, with what NumPy does for the dtypes that the operation leaves out."""
    dtype = operands[0].dtype
    if dtype.kind in op.kinds:
        return elementwise(op, *operands)
    if op in BOOLEAN:
        return elementwise(BOOLEAN[op], *operands)
    if op in (Op.LT, Op.LE):
        return elementwise(op, *(ops.cast(operand, DType.UINT8) for operand in operands))
    if op in (Op.ABS, Op.FLOOR, Op.CEIL):
        return operands[0]
    raise UnsupportedError(f"{op.text} of {dtype} cannot be compiled; convert to a float first")


def _promoted(trace: Trace, ufunc: np.ufunc, operands: tuple[Any, ...]) -> list[Value]:
    given = [trace.dtype(operand) for operand in operands]
    if all(isinstance(dtype, type) for dtype in given):
        given = [np.dtype(dtype) for dtype in given]
    try:
        dtypes = ufunc.resolve_dtypes((*given, None))[:-1]
    except TypeError as error:
        raise InputError(str(error)) from None
    if ufunc.__name__ in _COMPARISONS and dtypes[0].kind in "iu":
        if dtypes[0] != dtypes[1]:
            raise UnsupportedError("comparing uint64 with signed integers cannot be compiled")
        if any(dtype is int for dtype in given) and dtypes[0].itemsize < 8:
            dtypes = (np.dtype(np.int64),) * 2  # the Python int need not fit the array's dtype
    return [trace.value(operand, dtype) for operand, dtype in zip(operands, dtypes, strict=True)]


def _logical(op: Op) -> Callable[..., Value]:
    return lambda *values: elementwise(op, *(ops.cast(value, DType.BOOL) for value in values))


def _is_infinite(x: Value) -> Value:
    if x.dtype.kind != "f":
        return elementwise(Op.NE, x, x)
    return elementwise(Op.EQ, elementwise(Op.ABS, x), np.inf)


def _is_finite(x: Value) -> Value:
    return elementwise(Op.AND, elementwise(Op.EQ, x, x), elementwise(Op.NOT, _is_infinite(x)))


def _sign(x: Value) -> Value:
    above, below = elementwise(Op.LT, 0, x), elementwise(Op.LT, x, 0)
    sign = elementwise(Op.SUB, ops.cast(above, x.dtype), ops.cast(below, x.dtype))
    return elementwise(Op.SELECT, elementwise(Op.NE, x, x), x, sign)


def _signbit(x: Value) -> Value:
    bits = ops.bitcast(x, DType(f"int{x.dtype.itemsize * 8}"))
    return elementwise(Op.LT, bits, 0)


_OPS = {
    "add": Op.ADD,
    "subtract": Op.SUB,
    "multiply": Op.MUL,
    "divide": Op.DIV,
    "floor_divide": Op.FLOOR_DIV,
    "remainder": Op.FLOOR_MOD,
    "minimum": Op.MIN,
    "maximum": Op.MAX,
    "negative": Op.NEG,
    "absolute": Op.ABS,
    "fabs": Op.ABS,
    "equal": Op.EQ,
    "not_equal": Op.NE,
    "less": Op.LT,
    "less_equal": Op.LE,
    "bitwise_and": Op.AND,
    "bitwise_or": Op.OR,
    "bitwise_xor": Op.XOR,
    "invert": Op.NOT,
    "left_shift": Op.SHL,
    "right_shift": Op.SHR,
    **{
        op.text: op for op in (Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.TANH, Op.SIN, Op.COS)
    },
    **{op.text: op for op in (Op.FLOOR, Op.CEIL, Op.RINT)},
}
_DEFINITIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(apply_op, op) for name, op in _OPS.items()},
    "greater": lambda a, b: apply_op(Op.LT, b, a),
    "greater_equal": lambda a, b: apply_op(Op.LE, b, a),
    "logical_and": _logical(Op.AND),
    "logical_or": _logical(Op.OR),
    "logical_xor": _logical(Op.XOR),
    "logical_not": _logical(Op.NOT),
    "positive": lambda x: x,
    "square": lambda x: apply_op(Op.MUL, x, x),
    "reciprocal": lambda x: apply_op(Op.DIV, ops.constant(1, x.dtype), x),
    "isnan": lambda x: elementwise(Op.NE, x, x),
    "isinf": _is_infinite,
    "isfinite": _is_finite,
    "sign": _sign,
    "signbit": _signbit,
}


def _converter(name: str) -> Callable[..., Value]:
    def convert(trace: Trace, *operands: Any) -> Value:
        return _DEFINITIONS[name](*_promoted(trace, getattr(np, name), operands))

    return convert


def _power(trace: Trace, base: Any, exponent: Any) -> Value:
    a, b = _promoted(trace, np.power, (base, exponent))
    if a.dtype.kind == "f":
        is_root = type(exponent) is float and exponent == 0.5
        return elementwise(Op.SQRT, a) if is_root else elementwise(Op.POW, a, b)
    if not isinstance(exponent, int | np.integer) or exponent < 0:
        raise UnsupportedError("an integer can only be raised to a constant power of zero or more")
    return ops.integer_power(a, int(exponent))


def _erf(trace: Trace, x: Any) -> Value:
    single = DType.of(trace.dtype(x)).accumulator is DType.FLOAT32
    return elementwise(Op.ERF, trace.value(x, np.float32 if single else np.float64))


def _matmul(trace: Trace, a: Any, b: Any) -> Value:
    return _product(*_promoted(trace, np.matmul, (a, b)))


def _product(left: Value, right: Value) -> Value:
    if left.dtype is DType.BOOL:
        counts = ops.matmul(ops.cast(left, DType.INT64), ops.cast(right, DType.INT64))
        return ops.cast(counts, DType.BOOL)
    return ops.matmul(left, right)


def _dot(trace: Trace, a: Any, b: Any) -> Value:
    if not 1 <= np.ndim(b) <= 2 or not np.ndim(a):
        raise UnsupportedError("np.dot is compiled only where it equals '@'; use '@' or '*'")
    return _product(*_promoted(trace, np.multiply, (a, b)))


def common_dtype(trace: Trace, *operands: Any) -> np.dtype[Any]:
    dtypes = map(trace.dtype, operands)
    return np.result_type(*(dtype() if isinstance(dtype, type) else dtype for dtype in dtypes))


def _where(trace: Trace, condition: Any, x: Any, y: Any) -> Value:
    dtype = common_dtype(trace, x, y)
    chosen = trace.value(x, dtype), trace.value(y, dtype)
    return elementwise(Op.SELECT, trace.value(condition, np.bool_), *chosen)


def _clip(
    trace: Trace, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    limits = {Op.MAX: min if a_min is None else a_min, Op.MIN: max if a_max is None else a_max}
    limits = {op: limit for op, limit in limits.items() if limit is not None}
    dtype = common_dtype(trace, a, *limits.values())
    if len(limits) == 2 and dtype == DType.BFLOAT16.numpy:  # NumPy may have no loop for it
        dtype = np.clip(*np.zeros((3, 1), dtype)).dtype
    result = trace.value(a, dtype)
    for op, limit in limits.items():
        result = apply_op(op, result, trace.value(limit, dtype))
    return result


CONVERTERS: dict[str, Callable[..., Any]] = {
    **{name: _converter(name) for name in _DEFINITIONS},
    "power": _power,
    "erf": _erf,
    "matmul": _matmul,
    "dot": _dot,
    "where": _where,
    "clip": _clip,
    "astype": lambda trace, x, dtype, copy=True: trace.value(x, dtype),
    "copy": lambda trace, a: trace.value(a),
}
