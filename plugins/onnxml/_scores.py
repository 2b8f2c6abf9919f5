"""What happens to a model's raw scores: its post transform, and the choice of a label.

The standard says little about a model with one score for two classes, so those rules are ONNX
Runtime's.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle import ModelError, UnsupportedError, ops
from treadle.ir import Array, Op, Value
from treadle.ops import add, divide, elementwise, multiply, subtract, where
from treadle.plugins.onnxml._attributes import choice

if TYPE_CHECKING:
    from treadle.plugins.onnx.converters import OnnxNode

_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_NEGLIGIBLE = 1e-7  # a score up to this is zero to SOFTMAX_ZERO
_WINITZKI = 0.147  # the constant of his approximation of the inverse error function


def post_transform(node: OnnxNode) -> str:
    return choice(node, "post_transform", _TRANSFORMS, "NONE")


def _probit(scores: Value) -> Value:
    """By the approximation that ONNX Runtime and ONNX's evaluator both use."""
    x = subtract(multiply(scores, 2), 1)
    logarithm = elementwise(Op.LOG, multiply(subtract(1, x), add(1, x)))
    middle = add(multiply(logarithm, 0.5), 2 / (math.pi * _WINITZKI))
    root = elementwise(Op.SQRT, subtract(multiply(middle, middle), divide(logarithm, _WINITZKI)))
    return ops.copysign(elementwise(Op.SQRT, multiply(subtract(root, middle), 2)), x)


def _softmax_zero(scores: Value) -> Value:
    """A softmax in which a score of zero stays zero."""
    peak = ops.reduce(ops.Fold(Op.MAX), scores, [1], keepdims=True)
    counts = ops.less(_NEGLIGIBLE, elementwise(Op.ABS, scores))
    powers = elementwise(Op.EXP, subtract(where(counts, scores, 0), peak))
    weights = where(counts, powers, multiply(scores, powers))
    return divide(weights, ops.reduce(ops.Fold(Op.ADD), weights, [1], keepdims=True))


def transformed(scores: Value, transform: str) -> Value:
    """`scores` has a row for each sample. ONNX Runtime applies only `PROBIT` to a single column."""
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return ops.sigmoid(scores)
    return ops.Softmax(scores, (1,)).output() if transform == "SOFTMAX" else _softmax_zero(scores)


def both_classes(score: Value, transform: str, *, is_probability: bool) -> Value:
    """The scores of two classes, from the column of the second."""
    if transform == "PROBIT":
        raise UnsupportedError("PROBIT is not supported with one score for two classes")
    is_first = ops.constant([True, False])
    if transform == "LOGISTIC":
        return ops.sigmoid(where(is_first, elementwise(Op.NEG, score), score))
    return where(is_first, subtract(int(is_probability), score), score)


def label_above(score: Value, threshold: float, labels: Array) -> Value:
    """The second of two labels where a column is above the threshold, and else the first."""
    first, second = map(ops.constant, labels)
    return where(ops.less(threshold, ops.squeeze(score, [1])), second, first)


def best_label(node: OnnxNode, scores: Value, labels: Array) -> Value:
    """The label of the first greatest score in each row. A NaN beats no other score."""
    if scores.shape[1] != len(labels):
        raise ModelError(f"it has {len(labels)} labels for {scores.shape[1]} classes")
    if len(labels) == 2:
        first, second = (ops.take_one(scores, 1, k) for k in range(2))
        return where(ops.less(first, second), ops.constant(labels[1]), ops.constant(labels[0]))
    numbers = where(ops.isnan(scores), -math.inf, scores)
    return ops.take_points(node.weight(labels), [ops.reduce(ops.ArgExtreme(Op.MAX), numbers, [1])])
