"""The activations and normalisations of neural networks.

Each takes floats, computes 16-bit ones in float32, and rounds once, to the dtype of its source.
"""

import math
from collections.abc import Sequence

from treadle.ir import Op, Value
from treadle.ops._arithmetic import add, divide, equal, multiply, subtract, where
from treadle.ops._elementwise import cast, elementwise, integer_power, widen
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import along_axis, broadcast_to


def sigmoid(source: Value) -> Value:
    """The logistic function, `1 / (1 + exp(-x))`."""
    decay = elementwise(Op.EXP, elementwise(Op.NEG, widen(source)))
    return cast(divide(1, add(decay, 1)), source.dtype)


def softplus(source: Value) -> Value:
    """`log(1 + exp(x))`, in a form that does not overflow."""
    x = widen(source)
    decay = elementwise(Op.EXP, elementwise(Op.NEG, elementwise(Op.ABS, x)))
    return cast(add(elementwise(Op.MAX, x, 0), elementwise(Op.LOG1P, decay)), source.dtype)


def gelu(source: Value, *, approximate: bool = False) -> Value:
    """`x` times the normal distribution function of `x`, or the usual approximation by `tanh`."""
    x = widen(source)
    if approximate:
        cubic = add(x, multiply(integer_power(x, 3), 0.044715))
        curve = elementwise(Op.TANH, multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = elementwise(Op.ERF, multiply(x, math.sqrt(0.5)))
    return cast(multiply(multiply(x, 0.5), add(curve, 1)), source.dtype)


def log_softmax(source: Value, axes: Sequence[int]) -> Value:
    """The logarithm of the softmax over `axes`. It is accurate also where it is close to zero."""

    def total(terms: Value) -> Value:
        return reduce(Fold(Op.ADD), terms, axes, keepdims=True)

    x = widen(source)
    shifted = subtract(x, reduce(Fold(Op.MAX), x, axes, keepdims=True))
    # The maximum's own term, 1, stays out of the sum: it would round the small ones away.
    is_maximum = equal(shifted, 0)
    ties = subtract(total(cast(is_maximum, x.dtype)), 1)
    others = add(total(where(is_maximum, 0, elementwise(Op.EXP, shifted))), ties)
    return cast(subtract(shifted, elementwise(Op.LOG1P, others)), source.dtype)


def batch_norm(
    source: Value,
    mean: Value,
    variance: Value,
    epsilon: Value | float,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    fold_mean: bool = False,
) -> Value:
    """`(source - mean) / sqrt(variance + epsilon) * scale + bias`, with vectors along axis 1.

    `fold_mean` moves the mean into the bias. That saves a subtraction for each element, but loses
    accuracy where the mean is far larger than the deviation.
    """
    x = widen(source)

    def by_channel(vector: Value) -> Value:
        return broadcast_to(along_axis(vector, 1, len(x.shape)), x.shape)

    deviation = elementwise(Op.SQRT, add(cast(variance, x.dtype), epsilon))
    factor = divide(cast(scale, x.dtype) if scale else 1, deviation)
    mean, bias = cast(mean, x.dtype), bias and cast(bias, x.dtype)
    if fold_mean:
        shift = elementwise(Op.NEG, multiply(mean, factor))
        bias = add(shift, bias) if bias else shift
    else:
        x = subtract(x, by_channel(mean))
    x = multiply(x, by_channel(factor))
    return cast(add(x, by_channel(bias)) if bias else x, source.dtype)
