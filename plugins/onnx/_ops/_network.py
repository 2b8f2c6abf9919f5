"""ONNX's matrix products, softmaxes and norms."""

from collections.abc import Sequence

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import DType, Op, Value, is_equal, product
from treadle.ops import elementwise
from treadle.plugins.onnx._node import OnnxNode, operands
from treadle.plugins.onnx._ops._formulas import (
    Converters,
    add,
    along,
    choice,
    divide,
    dtype_of,
    equal,
    multiply,
    scaled,
    subtract,
    where,
    widened,
)
from treadle.plugins.onnx._ops._positions import checked_positions


def _swapped(matrix: Value) -> Value:
    order = list(range(len(matrix.shape)))
    return ops.transpose(matrix, order[:-2] + order[-2:][::-1])


def _gemm(node: OnnxNode) -> Value:
    a = _swapped(node[0]) if node.attribute("transA", 0) else node[0]
    b = _swapped(node[1]) if node.attribute("transB", 0) else node[1]
    alpha, beta = node.attribute("alpha", 1), node.attribute("beta", 1)
    if a.dtype.kind != "f" and (alpha % 1 or beta % 1):
        raise UnsupportedError(f"scaling {a.dtype} by a fraction is not supported")
    if alpha != 1:  # a product of 16-bit floats may overflow until it is scaled
        a, b = widened(a), widened(b)
    result = ops.cast(scaled(ops.matmul(a, b), alpha), node[0].dtype)
    if (bias := node.optional(2)) is None or beta == 0:
        return result
    return add(result, ops.broadcast_to(scaled(bias, beta), result.shape))


def _sum(source: Value, axes: Sequence[int]) -> Value:
    return ops.reduce(ops.Fold(Op.ADD), source, axes, keepdims=True)


def _trailing_axes(source: Value, axis: int) -> tuple[int, ...]:
    return tuple(range(ops.normalise_axis(axis, len(source.shape)), len(source.shape)))


def _softmax_axes(node: OnnxNode) -> tuple[int, ...]:
    axes = _trailing_axes(node[0], node.attribute("axis", -1 if node.opset >= 13 else 1))
    return axes[:1] if node.opset >= 13 else axes


def _log_softmax(logits: Value, axes: Sequence[int]) -> Value:
    source = widened(logits)
    shifted = subtract(source, ops.reduce(ops.Fold(Op.MAX), source, axes, keepdims=True))
    # The peak's own term, 1, stays out of the sum: it would round the small ones away.
    is_peak = equal(shifted, 0)
    ties = subtract(_sum(ops.cast(is_peak, source.dtype), axes), 1)
    others = add(_sum(where(is_peak, 0, elementwise(Op.EXP, shifted)), axes), ties)
    return ops.cast(subtract(shifted, elementwise(Op.LOG1P, others)), logits.dtype)


def _likelihood_loss(node: OnnxNode, logarithms: Value) -> Value:
    labels, (batch, choices, *rest) = ops.cast(node[1], DType.INT64), logarithms.shape
    if len(labels.shape) != 1 + len(rest) or not all(map(is_equal, labels.shape, (batch, *rest))):
        raise InputError("there must be one label for each row of scores")
    ignored = node.attribute("ignore_index", None)
    skipped = ops.constant(False) if ignored is None else equal(labels, ignored)
    classes = checked_positions(where(skipped, 0, labels), choices, "a label of a loss")
    picked = ops.squeeze(ops.take_along_axis(logarithms, ops.expand_dims(classes, [1]), 1), [1])
    weights = ops.broadcast_to(ops.constant(1, picked.dtype), picked.shape)
    if given := node.optional(2):
        weights = ops.take_points(widened(given), [classes])
    loss = where(skipped, 0, multiply(elementwise(Op.NEG, picked), weights))
    if (reduction := choice(node, "reduction", "mean", "sum", "none")) != "none":
        loss, count = (
            ops.reduce(ops.Fold(Op.ADD), terms, range(len(picked.shape)))
            for terms in (loss, where(skipped, 0, weights))
        )
        loss = divide(loss, count) if reduction == "mean" else loss
    return ops.cast(loss, node[0].dtype)


def _cross_entropy(node: OnnxNode) -> tuple[Value, Value]:
    logarithms = _log_softmax(widened(node[0]), [1])
    return _likelihood_loss(node, logarithms), ops.cast(logarithms, node[0].dtype)


def _hardmax(node: OnnxNode) -> Value:
    source, axes = node[0], _softmax_axes(node)
    extents = [source.shape[axis] for axis in axes]
    places = ops.reshape(
        ops.arange(product(extents)), extents + [1] * (len(source.shape) - 1 - axes[-1])
    )
    first = ops.reduce(ops.ArgExtreme(Op.MAX), source, axes, keepdims=True)
    return ops.cast(equal(places, first), source.dtype)


def _stashed(node: OnnxNode) -> tuple[Value, Value, DType]:
    """A norm's input and epsilon, at least as precise as its `stash_type`; and that type."""
    stash = dtype_of(node.attribute("stash_type", 1))
    source = ops.cast(node[0], stash) if stash is DType.FLOAT64 else widened(node[0])
    return source, ops.constant(node.attribute("epsilon", 1e-5), source.dtype), stash


def _root_mean_square(source: Value, epsilon: Value, axes: Sequence[int]) -> Value:
    mean_square = ops.mean(multiply(source, source), axes, keepdims=True)
    return elementwise(Op.SQRT, add(mean_square, epsilon))


def _layer_norm(node: OnnxNode) -> list[Value]:
    source, epsilon, stash = _stashed(node)
    axes = _trailing_axes(source, node.attribute("axis", -1))
    standard = ops.cast(ops.Standardise(source, epsilon, axes).output(), node[0].dtype)
    result = multiply(standard, node[1])
    results = [add(result, bias) if (bias := node.optional(2)) else result]
    if node.output_count > 1:
        mean = ops.mean(source, axes, keepdims=True)
        inverse = divide(1, _root_mean_square(subtract(source, mean), epsilon, axes))
        results += [ops.cast(mean, stash), ops.cast(inverse, stash)]
    return results


def _rms_norm(node: OnnxNode) -> Value:
    source, epsilon, _ = _stashed(node)
    axes = _trailing_axes(source, node.attribute("axis", -1))
    unit = divide(source, _root_mean_square(source, epsilon, axes))
    return multiply(ops.cast(unit, node[1].dtype), node[1])


def _affine(node: OnnxNode, standard: Value) -> Value:
    scale, bias = (along(node[k], 1, len(standard.shape)) for k in (1, 2))
    return add(multiply(ops.cast(standard, node[0].dtype), scale), bias)


def _instance_norm(node: OnnxNode) -> Value:
    source, epsilon, _ = _stashed(node)
    axes = tuple(range(2, len(source.shape)))
    return _affine(node, ops.Standardise(source, epsilon, axes).output())


def _group_norm(node: OnnxNode) -> Value:
    (source, epsilon, _), groups = _stashed(node), node.attribute("num_groups")
    batch, channels, *rest = source.shape
    if groups < 1 or not is_equal(channels % groups, 0):
        raise InputError(f"the channels do not make {groups} equal groups")
    grouped = ops.reshape(source, [batch, groups, channels // groups, *rest])
    standard = ops.Standardise(grouped, epsilon, _trailing_axes(grouped, 2)).output()
    if node.opset < 21 and is_equal(node[1].type.size, groups):  # one scale for each group
        return ops.reshape(_affine(node, standard), source.shape)
    return _affine(node, ops.reshape(standard, source.shape))


def _mean_variance_norm(node: OnnxNode) -> Value:
    """The standard's definition takes the square of the mean from that of `x`, which cancels."""
    source, rank = widened(node[0]), len(node[0].shape)
    axes = ops.normalise_axes(node.attribute("axes", [0, 2, 3]) or range(rank), rank)
    centred = subtract(source, ops.mean(source, axes, keepdims=True))
    deviation = elementwise(Op.SQRT, ops.mean(multiply(centred, centred), axes, keepdims=True))
    return ops.cast(divide(centred, add(deviation, node.attribute("epsilon", 1e-9))), node[0].dtype)


def _lp_norm(node: OnnxNode) -> Value:
    source, axes, power = widened(node[0]), [node.attribute("axis", -1)], node.attribute("p", 2)
    if power == 1:
        norm = _sum(elementwise(Op.ABS, source), axes)
    elif power == 2:
        norm = elementwise(Op.SQRT, _sum(multiply(source, source), axes))
    else:
        raise ModelError(f"p must be 1 or 2, not {power}")
    return ops.cast(where(equal(norm, 0), 0, divide(source, norm)), node[0].dtype)


def _local_response_norm(node: OnnxNode) -> Value:
    source, size = widened(node[0]), node.attribute("size")
    if size < 1:
        raise ModelError(f"size cannot be {size}")
    widths = [(0, 0), ((size - 1) // 2, size // 2)] + [(0, 0)] * (len(source.shape) - 2)
    windows = ops.view(
        ops.pad(source, widths),
        (size, *source.shape),
        lambda out: (out[1], out[2] + out[0], *out[3:]),
    )
    energy = ops.reduce(ops.Fold(Op.ADD), multiply(windows, windows), [0])
    base = add(multiply(energy, node.attribute("alpha", 1e-4) / size), node.attribute("bias", 1))
    damping = elementwise(Op.POW, base, node.attribute("beta", 0.75))
    return ops.cast(divide(source, damping), node[0].dtype)


CONVERTERS: Converters = {
    "MatMul": lambda node: ops.matmul(node[0], node[1]),
    "Gemm": _gemm,
    "Einsum": lambda node: ops.einsum(node.attribute("equation"), operands(node)),
    "Softmax": lambda node: ops.Softmax(node[0], _softmax_axes(node)).output(),
    "LogSoftmax": lambda node: _log_softmax(node[0], _softmax_axes(node)),
    "NegativeLogLikelihoodLoss": lambda node: _likelihood_loss(node, widened(node[0])),
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "Hardmax": _hardmax,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "LpNormalization": _lp_norm,
    "LRN": _local_response_norm,
}
