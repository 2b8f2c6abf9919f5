"""ONNX's elementwise ops."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import DType, Op, Value
from treadle.ops import elementwise
from treadle.plugins.onnx._node import OnnxNode

# The numbers of TensorProto.DataType.
DTYPES = {
    **{1: DType.FLOAT32, 2: DType.UINT8, 3: DType.INT8, 4: DType.UINT16, 5: DType.INT16},
    **{6: DType.INT32, 7: DType.INT64, 9: DType.BOOL, 11: DType.FLOAT64},
    **{12: DType.UINT32, 13: DType.UINT64},
}

_DIRECT = {
    **{"Add": Op.ADD, "Sub": Op.SUB, "Mul": Op.MUL, "Neg": Op.NEG, "Abs": Op.ABS},
    **{"Sqrt": Op.SQRT, "Exp": Op.EXP, "Log": Op.LOG, "Tanh": Op.TANH, "Erf": Op.ERF},
    **{"Sin": Op.SIN, "Cos": Op.COS, "Floor": Op.FLOOR, "Ceil": Op.CEIL, "Round": Op.RINT},
    **{"Equal": Op.EQ, "Less": Op.LT, "LessOrEqual": Op.LE, "Where": Op.SELECT},
    **{"And": Op.AND, "Or": Op.OR, "Xor": Op.XOR, "Not": Op.NOT},
}


def _direct(op: Op, node: OnnxNode) -> Value:
    return elementwise(op, *node.operands)


def _variadic(op: Op, node: OnnxNode) -> Value:
    return functools.reduce(functools.partial(elementwise, op), node.operands)


def _pow(node: OnnxNode) -> Value:
    base, exponent = node[0], node[1]
    if base.dtype.kind != "f":
        raise UnsupportedError(f"a base of {base.dtype} is not supported")
    return elementwise(Op.POW, base, ops.cast(exponent, base.dtype))


def _cast(node: OnnxNode) -> Value:
    if (number := node.attribute("to")) not in DTYPES:
        raise UnsupportedError(f"a cast to ONNX's data type {number} is not supported")
    node.attribute("saturate", None), node.attribute("round_mode", None)  # for 8-bit floats only
    return ops.cast(node[0], DTYPES[number])


def _clip(node: OnnxNode) -> Value:
    result = node[0]
    # An absent limit is the last finite number, so infinities are clipped all the same.
    dtype = result.dtype.numpy if node.opset >= 11 else np.dtype(np.float32)
    largest = float(np.finfo(dtype).max) if dtype.kind == "f" else None
    for op, position, name, sign in ((Op.MAX, 1, "min", -1), (Op.MIN, 2, "max", 1)):
        default = None if largest is None else sign * largest
        if (limit := node.optional(position) or node.attribute(name, default)) is not None:
            result = elementwise(op, result, limit)
    return result


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    **{name: functools.partial(_direct, op) for name, op in _DIRECT.items()},
    "Min": functools.partial(_variadic, Op.MIN),
    "Max": functools.partial(_variadic, Op.MAX),
    "Sum": functools.partial(_variadic, Op.ADD),
    "Div": lambda node: _direct(Op.DIV if node[0].dtype.kind == "f" else Op.TRUNC_DIV, node),
    "Greater": lambda node: elementwise(Op.LT, node[1], node[0]),
    "GreaterOrEqual": lambda node: elementwise(Op.LE, node[1], node[0]),
    "Reciprocal": lambda node: elementwise(Op.DIV, 1, node[0]),
    "IsNaN": lambda node: elementwise(Op.NE, node[0], node[0]),
    "Identity": lambda node: node[0],
    "Pow": _pow,
    "Cast": _cast,
    "Clip": _clip,
}
