"""Linear models and support vector machines."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from treadle import ModelError, UnsupportedError, ops
from treadle.ir import Array, DType, Index, Op, Value
from treadle.ops import add, divide, elementwise, less, multiply, subtract, where
from treadle.plugins.onnxml._attributes import (
    Converters,
    choice,
    class_labels,
    feature_rows,
    table,
)
from treadle.plugins.onnxml._scores import (
    best_label,
    both_classes,
    label_above,
    post_transform,
    transformed,
)

if TYPE_CHECKING:
    from treadle.plugins.onnx.converters import OnnxNode

# These three are libsvm's, whose probabilities the files are meant to reproduce.
_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS = 100
_TOLERANCE = 0.005  # for all the classes together


def _features(node: OnnxNode) -> Value:
    return ops.cast(feature_rows(node), DType.FLOAT32)


def _sum(terms: Value, axis: int) -> Value:
    return ops.reduce(ops.Fold(Op.ADD), terms, [axis], keepdims=True)


def _affine(node: OnnxNode, x: Value, rows: Array, intercepts: Array) -> Value:
    """`x @ rows.T + intercepts`. There may be no intercepts."""
    result = ops.matmul(x, ops.swap_axes(node.weight(rows)))
    if not len(intercepts):
        return result
    return add(result, ops.broadcast_to(node.weight(intercepts), result.shape))


def _linear_regressor(node: OnnxNode) -> Value:
    rows = table(node, "coefficients").reshape(node.attribute("targets", 1), -1)
    scores = _affine(node, _features(node), rows, table(node, "intercepts"))
    return transformed(scores, post_transform(node))


def _linear_classifier(node: OnnxNode) -> list[Value]:
    node.attribute("multi_class", None)  # how it was trained, which changes no prediction
    labels, intercepts = class_labels(node, "classlabels_ints"), table(node, "intercepts")
    rows = table(node, "coefficients").reshape(len(intercepts) or len(labels), -1)
    scores, transform = _affine(node, _features(node), rows, intercepts), post_transform(node)
    if len(rows) > 1:
        return [best_label(node, scores, labels), transformed(scores, transform)]
    if len(labels) != 2:
        return [label_above(scores, 0, np.arange(2)), transformed(scores, transform)]
    return [label_above(scores, 0, labels), both_classes(scores, transform, is_probability=True)]


def _similarities(node: OnnxNode, count: int) -> Value:
    """The kernel of each sample with each of `count` support vectors. With none, the sample."""
    x, vectors = _features(node), table(node, "support_vectors")
    kernel = choice(node, "kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"), "LINEAR")
    gamma, offset, degree = node.attribute("kernel_params", None) or (0, 0, 0)
    if not count:
        return x
    support = node.weight(vectors.reshape(count, -1))
    if kernel == "RBF":  # a product would be faster, but would cancel for nearby points
        shape = (x.shape[0], *support.shape)
        distances = subtract(ops.expand_dims(x, [1]), ops.broadcast_to(support, shape))
        squares = ops.reduce(ops.Fold(Op.ADD), multiply(distances, distances), [2])
        return elementwise(Op.EXP, multiply(squares, -gamma))
    products = ops.matmul(x, ops.swap_axes(support))
    if kernel == "LINEAR":
        return products
    shifted = add(multiply(products, gamma), offset)
    if kernel == "SIGMOID":
        return elementwise(Op.TANH, shifted)
    if degree % 1:
        return elementwise(Op.POW, shifted, degree)
    return ops.integer_power(shifted, int(degree))


def _svm_regressor(node: OnnxNode) -> Value:
    if (transform := post_transform(node)) == "PROBIT":  # ONNX Runtime would leave it out
        raise UnsupportedError("PROBIT is not supported")
    similarities = _similarities(node, node.attribute("n_supports", 0))
    scores = _affine(node, similarities, table(node, "coefficients")[None], table(node, "rho")[:1])
    if node.attribute("one_class", 0):
        return where(less(0, scores), ops.constant(1, scores.dtype), -1)
    return transformed(scores, transform)


def _coupled(wins: Value) -> Value:
    """Class probabilities from `wins[sample, i, j]`, the probability that `i` beats `j`.

    This is the second method of Wu, Lin and Weng: minimise `p Q p`, one class at a time. Each
    sample stops where libsvm would, since that is before the last digits have settled.
    """
    (samples, classes, _), losses = wins.shape, ops.swap_axes(wins)
    diagonal = _sum(multiply(losses, losses), 2)
    is_diagonal = ops.equal(ops.expand_dims(ops.arange(classes), [1]), ops.arange(classes))
    matrix = where(is_diagonal, diagonal, elementwise(Op.NEG, multiply(wins, losses)))

    def residuals(p: Value) -> Value:
        """`p` and the result are `[sample, class, 1]`."""
        gradient = _sum(multiply(matrix, ops.swap_axes(p)), 2)
        return subtract(_sum(multiply(p, gradient), 1), gradient)

    def improve(index: Index, p: Value) -> list[Value]:
        is_chosen = ops.expand_dims(ops.equal(ops.arange(classes), ops.size_value(index)), [1])
        steps = where(is_chosen, divide(residuals(p), diagonal), 0)
        return [divide(add(p, steps), add(_sum(steps, 1), 1))]

    def sweep(_: Index, __: Value, p: Value) -> list[Value]:
        errors = multiply(elementwise(Op.ABS, residuals(p)), ops.cast(count, p.dtype))
        unsettled = ops.reduce(ops.Fold(Op.OR), less(_TOLERANCE, errors), [1], keepdims=True)
        (improved,) = ops.loop(improve, [p], trips=classes)
        return [ops.reduce(ops.Fold(Op.OR), unsettled, range(3)), where(unsettled, improved, p)]

    count = ops.size_value(classes)
    even = ops.broadcast_to(divide(1, ops.cast(count, wins.dtype)), [samples, classes, 1])
    _, result = ops.loop(sweep, [ops.constant(True), even], trips=_MOST_SWEEPS, tested=True)
    return ops.squeeze(result, [2])


def _probabilities(node: OnnxNode, logits: Value, classes: int) -> Value:
    """From a logit for each pair of classes, which is high where the second class wins."""
    pair = np.zeros((classes, classes), np.int64)
    pair[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    first_wins = ops.sigmoid(elementwise(Op.NEG, logits))
    first_wins = ops.clip(first_wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    (spread,) = node.apply("Gather", first_wins, node.weight(pair + pair.T), axis=1)
    row, column = ops.expand_dims(ops.arange(classes), [1]), ops.arange(classes)
    second_wins = where(less(column, row), subtract(1, spread), 0)
    return _coupled(where(less(row, column), spread, second_wins))


def _pair_coefficients(coefficients: Array, counts: Array) -> Array:
    """A row for each pair of classes, from libsvm's row for each opponent of a vector's class."""
    owner = np.repeat(np.arange(len(counts)), counts)
    rows = coefficients.reshape(len(counts) - 1, len(owner))
    pairs = itertools.combinations(range(len(counts)), 2)
    return np.stack([rows[j - 1] * (owner == i) + rows[i] * (owner == j) for i, j in pairs])


def _votes(node: OnnxNode, scores: Value, classes: int) -> Value:
    """For each class, how many of its pairs it wins. The first of a pair wins above zero."""
    first, second = (np.eye(classes, dtype=np.float32)[k] for k in np.triu_indices(classes, 1))
    won = ops.cast(less(0, scores), DType.FLOAT32)
    return _affine(node, won, (first - second).T, second.sum(0))


def _svm_classifier(node: OnnxNode) -> list[Value]:
    labels, transform = class_labels(node, "classlabels_ints"), post_transform(node)
    counts, coefficients = table(node, "vectors_per_class", np.int64), table(node, "coefficients")
    if not counts.sum():
        raise UnsupportedError("a classifier with no support vectors is not supported")
    if len(counts) != len(labels):
        raise ModelError("vectors_per_class must have a count for each label")
    similarities = _similarities(node, int(counts.sum()))
    rows = _pair_coefficients(coefficients, counts)
    scores = _affine(node, similarities, rows, table(node, "rho"))
    label = best_label(node, _votes(node, scores, len(labels)), labels)
    slopes, offsets = table(node, "prob_a"), table(node, "prob_b")
    if len(slopes):
        logits = add(multiply(scores, node.weight(slopes)), node.weight(offsets))
        scores = _probabilities(node, logits, len(labels))
    elif len(labels) == 2:
        return [label, both_classes(scores, transform, is_probability=transform != "NONE")]
    return [label, transformed(scores, transform)]


CONVERTERS: Converters = {
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "SVMClassifier": _svm_classifier,
    "SVMRegressor": _svm_regressor,
}
