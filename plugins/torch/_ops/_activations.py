"""ATen's activation functions."""

from treadle import ops
from treadle.ir import Op, Value
from treadle.ops import add, divide, elementwise, less, multiply, where
from treadle.plugins.torch._ops._formulas import Operand, Table, scaled, widened
from treadle.plugins.torch._steps import Call

converts = Table()


def _ramp(x: Value) -> Value:
    return ops.clip(add(x, 3), 0, 6)


@converts("relu")
def _relu(call: Call, x: Value) -> Value:
    return elementwise(Op.MAX, x, 0)


@converts("leaky_relu")
def _leaky_relu(call: Call, x: Value, slope: Operand) -> Value:
    x = widened(x, call.dtype)
    return where(less(0, x), x, scaled(x, slope))


@converts("sigmoid")
def _sigmoid(call: Call, x: Value) -> Value:
    return ops.sigmoid(widened(x, call.dtype))


@converts("silu")
def _silu(call: Call, x: Value) -> Value:
    """As in ATen, one division, where a product with `sigmoid` would round twice."""
    x = widened(x, call.dtype)
    return divide(x, add(elementwise(Op.EXP, elementwise(Op.NEG, x)), 1))


@converts("hardsigmoid")
def _hard_sigmoid(call: Call, x: Value) -> Value:
    return divide(_ramp(widened(x, call.dtype)), 6)


@converts("hardswish")
def _hard_swish(call: Call, x: Value) -> Value:
    x = widened(x, call.dtype)
    return divide(multiply(x, _ramp(x)), 6)


@converts("gelu")
def _gelu(call: Call, x: Value, approximate: str) -> Value:
    return ops.gelu(widened(x, call.dtype), approximate=approximate == "tanh")
