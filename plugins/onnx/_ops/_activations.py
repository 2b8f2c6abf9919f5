"""ONNX's activation functions. Recurrent layers name the same ones."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from treadle import ops
from treadle.ir import DType, Op, Value
from treadle.ops import add, divide, elementwise, less, multiply, subtract, where
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._ops._formulas import Converters, choice, scaled


class Activation(NamedTuple):
    formula: Callable[..., Value]
    defaults: Mapping[str, float] = {}
    """The attributes that the formula takes after its argument."""


def _hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return ops.clip(add(multiply(x, alpha), beta), 0, 1)


def _leaky(x: Value, slope: Value | float) -> Value:
    return where(less(x, 0), multiply(x, slope), x)


def _elu(x: Value, alpha: float, width: float = 1) -> Value:
    inner = x if width == 1 else divide(x, width)
    return where(less(x, 0), scaled(elementwise(Op.EXPM1, inner), alpha), x)


ACTIVATIONS = {
    "Relu": Activation(lambda x: elementwise(Op.MAX, x, 0)),
    "LeakyRelu": Activation(_leaky, {"alpha": 0.01}),
    "ThresholdedRelu": Activation(lambda x, alpha: where(less(alpha, x), x, 0), {"alpha": 1}),
    "Elu": Activation(_elu, {"alpha": 1}),
    "Celu": Activation(lambda x, alpha: _elu(x, alpha, alpha), {"alpha": 1}),
    "Selu": Activation(
        lambda x, alpha, gamma: multiply(_elu(x, alpha), gamma),
        {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323},
    ),
    "Sigmoid": Activation(ops.sigmoid),
    "HardSigmoid": Activation(_hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "Swish": Activation(lambda x, alpha: multiply(x, ops.sigmoid(scaled(x, alpha))), {"alpha": 1}),
    "HardSwish": Activation(lambda x: multiply(x, _hard_sigmoid(x, 1 / 6, 0.5))),
    "Softplus": Activation(ops.softplus),
    "Softsign": Activation(lambda x: divide(x, add(elementwise(Op.ABS, x), 1))),
    "Mish": Activation(lambda x: multiply(x, elementwise(Op.TANH, ops.softplus(x)))),
}


def _activate(activation: Activation, node: OnnxNode) -> Value:
    parameters = [node.attribute(name, default) for name, default in activation.defaults.items()]
    return ops.cast(activation.formula(ops.widen(node[0]), *parameters), node[0].dtype)


def _gelu(node: OnnxNode) -> Value:
    return ops.gelu(node[0], approximate=choice(node, "approximate", "none", "tanh") == "tanh")


def _shrink(node: OnnxNode) -> Value:
    dtype, bias, limit = node[0].dtype, node.attribute("bias", 0), node.attribute("lambd", 0.5)
    x = ops.widen(node[0]) if dtype.kind == "f" else ops.cast(node[0], DType.FLOAT64)
    above = where(less(limit, x), subtract(x, bias), 0)
    return ops.cast(where(less(x, -limit), add(x, bias), above), dtype)


CONVERTERS: Converters = {
    **{name: functools.partial(_activate, entry) for name, entry in ACTIVATIONS.items()},
    "PRelu": lambda node: _leaky(node[0], ops.broadcast_to(node[1], node[0].shape)),
    "Gelu": _gelu,
    "Shrink": _shrink,
}
