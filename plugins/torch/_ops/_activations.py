"""ATen's activation functions."""

import math

from treadle import ops
from treadle.ir import Op, Value
from treadle.ops import elementwise
from treadle.plugins.torch._ops._formulas import (
    Operand,
    Table,
    add,
    divide,
    less,
    multiply,
    scaled,
    where,
    widened,
)
from treadle.plugins.torch._part import Call

converts = Table()


def _over_one_plus_decay(numerator: Value | int, x: Value) -> Value:
    return divide(numerator, add(elementwise(Op.EXP, elementwise(Op.NEG, x)), 1))


def _ramp(x: Value) -> Value:
    return elementwise(Op.MIN, elementwise(Op.MAX, add(x, 3), 0), 6)


@converts("relu")
def _relu(call: Call, x: Value) -> Value:
    return elementwise(Op.MAX, x, 0)


@converts("leaky_relu")
def _leaky_relu(call: Call, x: Value, slope: Operand) -> Value:
    x = widened(x, call.dtype)
    return where(less(0, x), x, scaled(x, slope))


@converts("sigmoid")
def _sigmoid(call: Call, x: Value) -> Value:
    return _over_one_plus_decay(1, widened(x, call.dtype))


@converts("silu")
def _silu(call: Call, x: Value) -> Value:
    x = widened(x, call.dtype)
    return _over_one_plus_decay(x, x)


@converts("hardsigmoid")
def _hard_sigmoid(call: Call, x: Value) -> Value:
    return divide(_ramp(widened(x, call.dtype)), 6)


@converts("hardswish")
def _hard_swish(call: Call, x: Value) -> Value:
    x = widened(x, call.dtype)
    return divide(multiply(x, _ramp(x)), 6)


@converts("gelu")
def _gelu(call: Call, x: Value, approximate: str) -> Value:
    x = widened(x, call.dtype)
    if approximate == "tanh":
        cubic = add(x, multiply(ops.integer_power(x, 3), 0.044715))
        odd = elementwise(Op.TANH, multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        odd = elementwise(Op.ERF, multiply(x, math.sqrt(0.5)))
    return multiply(multiply(x, 0.5), add(odd, 1))
