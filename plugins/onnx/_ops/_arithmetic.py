"""ONNX's elementwise arithmetic, comparisons and casts."""

import functools
import math

import numpy as np

from treadle import ModelError, ops
from treadle.ir import Constant, DType, Op, Value
from treadle.ops import add, divide, elementwise, equal, less, where
from treadle.plugins.onnx._narrow import NarrowType
from treadle.plugins.onnx._node import OnnxNode, narrow_values, operands
from treadle.plugins.onnx._ops._formulas import Converters, any_type, choice, dtype_of, type_of

_SAME_NAME = (
    *("Add", "Sub", "Mul", "Neg", "Abs", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh"),
    *("Atanh", "Floor", "Ceil", "And", "Or", "Xor", "Not"),
)
_DIRECT = {
    **{name: Op[name.upper()] for name in _SAME_NAME},
    **{"Round": Op.RINT, "Equal": Op.EQ, "Less": Op.LT, "LessOrEqual": Op.LE, "Where": Op.SELECT},
    **{"BitwiseAnd": Op.AND, "BitwiseOr": Op.OR, "BitwiseXor": Op.XOR, "BitwiseNot": Op.NOT},
}


def _direct(op: Op, node: OnnxNode) -> Value:
    return elementwise(op, *operands(node))


def _variadic(op: Op, node: OnnxNode) -> Value:
    return functools.reduce(functools.partial(elementwise, op), operands(node))


def _total(node: OnnxNode) -> Value:
    return functools.reduce(add, map(ops.widen, operands(node)))


def _pow(node: OnnxNode) -> Value:
    base, exponent = node[0], node[1]
    if base.dtype.kind != "f" and exponent.dtype.kind != "f":
        return _whole_power(base, exponent)
    is_narrow = base.dtype.kind == "f" and _fits_float32(exponent)
    wide = base.dtype.accumulator if is_narrow else DType.FLOAT64
    return ops.cast(elementwise(Op.POW, ops.cast(base, wide), ops.cast(exponent, wide)), base.dtype)


def _fits_float32(value: Value) -> bool:
    """A rounded exponent may change from odd to even, or from a fraction to a whole number."""
    if value.dtype is DType.FLOAT32 or value.dtype.itemsize < 4:
        return True
    if not isinstance(value.node, Constant):
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(value.node.array.astype(np.float32), value.node.array)


def _whole_power(base: Value, exponent: Value) -> Value:
    known = exponent.node
    if isinstance(known, Constant) and not exponent.shape and known.array >= 0:
        return ops.integer_power(base, known.array.item())
    # Past 63 only 0, 1 and -1 have a power that fits, and below 0 only they have one that is not
    # a fraction. For these the parity of the exponent is all that matters.
    parity, negative = ops.bitwise_and(exponent, 1), less(exponent, 0)
    small = where(ops.bitwise_or(negative, less(63, exponent)), add(parity, 62), exponent)
    result = elementwise(Op.POW, base, ops.cast(small, base.dtype))
    return where(negative, where(equal(elementwise(Op.ABS, base), 1), result, 0), result)


def _mod(node: OnnxNode) -> Value:
    if node.attribute("fmod", 0):
        return ops.fmod(node[0], node[1])
    return elementwise(Op.FLOOR_MOD, node[0], node[1])


def _bit_shift(node: OnnxNode) -> Value:
    if (direction := node.attribute("direction")) not in ("LEFT", "RIGHT"):
        raise ModelError(f"direction cannot be {direction!r}")
    return _direct(Op.SHL if direction == "LEFT" else Op.SHR, node)


def _is_inf(node: OnnxNode) -> Value:
    sides = {"detect_positive": math.inf, "detect_negative": -math.inf}
    tests = [equal(node[0], side) for name, side in sides.items() if node.attribute(name, 1)]
    return functools.reduce(ops.bitwise_or, tests) if tests else less(node[0], node[0])


def _cast(node: OnnxNode, dtype: DType | NarrowType) -> Value:
    saturate, narrow = bool(node.attribute("saturate", 1)), narrow_values(node)
    rounding, source = choice(node, "round_mode", "up", "down", "nearest"), narrow.decoded(node[0])
    if isinstance(dtype, DType):
        return ops.cast(source, dtype)
    return narrow.encoded(source, dtype, saturate=saturate, rounding=rounding)


def _bit_cast(node: OnnxNode) -> Value:
    source, dtype = node[0], dtype_of(node.attribute("to"))
    if source.dtype.itemsize != dtype.itemsize:
        raise ModelError(f"{source.dtype} and {dtype} differ in width")
    return (
        ops.cast(source, dtype)
        if DType.BOOL in (source.dtype, dtype)
        else ops.bitcast(source, dtype)
    )


def _clip(node: OnnxNode) -> Value:
    result = node[0]
    # An absent limit is the last finite number, so infinities are clipped all the same.
    dtype = result.dtype if node.opset >= 11 else DType.FLOAT32
    largest = ops.finite_range(dtype)[1] if dtype.kind == "f" else None
    for op, position, name, sign in ((Op.MAX, 1, "min", -1), (Op.MIN, 2, "max", 1)):
        default = None if largest is None else sign * largest
        if (limit := node.optional(position) or node.attribute(name, default)) is not None:
            if isinstance(limit, Value) and limit.type.size == 1:  # often a vector of one element
                limit = ops.reshape(limit, ())
            result = elementwise(op, result, limit)
    return result


CONVERTERS: Converters = {
    **{name: functools.partial(_direct, op) for name, op in _DIRECT.items()},
    "Min": functools.partial(_variadic, Op.MIN),
    "Max": functools.partial(_variadic, Op.MAX),
    "Sum": lambda node: ops.cast(_total(node), node[0].dtype),
    "Mean": lambda node: ops.cast(divide(_total(node), len(operands(node))), node[0].dtype),
    "Div": lambda node: _direct(Op.DIV if node[0].dtype.kind == "f" else Op.TRUNC_DIV, node),
    "Mod": _mod,
    "Pow": _pow,
    "BitShift": _bit_shift,
    "Greater": lambda node: less(node[1], node[0]),
    "GreaterOrEqual": lambda node: ops.less_equal(node[1], node[0]),
    "Reciprocal": lambda node: divide(1, node[0]),
    "Sign": lambda node: where(equal(node[0], 0), node[0], ops.sign(node[0])),  # -0.0 stays
    "IsNaN": lambda node: ops.isnan(node[0]),
    "IsInf": _is_inf,
    "Identity": lambda node: node[0],
    "Cast": lambda node: _cast(node, any_type(node.attribute("to"))),
    "CastLike": lambda node: _cast(node, type_of(node, node[1])),
    "BitCast": _bit_cast,
    "Clip": _clip,
}
