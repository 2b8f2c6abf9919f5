"""ONNX's matrix products, softmaxes and norms."""

from collections.abc import Sequence

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import DType, Op, Value, expect_equal, is_equal, product
from treadle.ops import add, checked_positions, divide, elementwise, equal, multiply, where
from treadle.plugins.onnx._node import OnnxNode, operands
from treadle.plugins.onnx._ops._formulas import Converters, choice, dtype_of, scaled


def _gemm(node: OnnxNode) -> Value:
    a = ops.swap_axes(node[0]) if node.attribute("transA", 0) else node[0]
    b = ops.swap_axes(node[1]) if node.attribute("transB", 0) else node[1]
    alpha, beta = node.attribute("alpha", 1), node.attribute("beta", 1)
    if a.dtype.kind != "f" and (alpha % 1 or beta % 1):
        raise UnsupportedError(f"scaling {a.dtype} by a fraction is not supported")
    if alpha != 1:  # a product of 16-bit floats may overflow until it is scaled
        a, b = ops.widen(a), ops.widen(b)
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


def _likelihood_loss(node: OnnxNode, logarithms: Value) -> Value:
    labels, (batch, choices, *rest) = ops.cast(node[1], DType.INT64), logarithms.shape
    problem = "there must be one label for each row of scores"
    pairs = zip(labels.shape, (batch, *rest), strict=False)
    if len(labels.shape) != 1 + len(rest) or not all(expect_equal(*p, problem) for p in pairs):
        raise InputError(problem)
    ignored = node.attribute("ignore_index", None)
    skipped = ops.constant(False) if ignored is None else equal(labels, ignored)
    classes = checked_positions(where(skipped, 0, labels), choices, "a label of a loss")
    picked = ops.squeeze(ops.take_along_axis(logarithms, ops.expand_dims(classes, [1]), 1), [1])
    weights = ops.broadcast_to(ops.constant(1, picked.dtype), picked.shape)
    if given := node.optional(2):
        weights = ops.take_points(ops.widen(given), [classes])
    loss = where(skipped, 0, multiply(elementwise(Op.NEG, picked), weights))
    if (reduction := choice(node, "reduction", "mean", "sum", "none")) != "none":
        loss, count = (
            ops.reduce(ops.Fold(Op.ADD), terms, range(len(picked.shape)))
            for terms in (loss, where(skipped, 0, weights))
        )
        loss = divide(loss, count) if reduction == "mean" else loss
    return ops.cast(loss, node[0].dtype)


def _cross_entropy(node: OnnxNode) -> tuple[Value, Value]:
    logarithms = ops.log_softmax(ops.widen(node[0]), [1])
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
    source = ops.cast(node[0], stash) if stash is DType.FLOAT64 else ops.widen(node[0])
    return source, ops.constant(node.attribute("epsilon", 1e-5), source.dtype), stash


def _layer_norm(node: OnnxNode) -> list[Value]:
    source, epsilon, stash = _stashed(node)
    axes = _trailing_axes(source, node.attribute("axis", -1))
    standard = ops.cast(ops.Standardise(source, epsilon, axes).output(), node[0].dtype)
    result = multiply(standard, node[1])
    results = [add(result, bias) if (bias := node.optional(2)) else result]
    if node.output_count > 1:
        mean, _, variance = ops.moments(source, axes)
        inverse = divide(1, elementwise(Op.SQRT, add(variance, epsilon)))
        results += [ops.cast(mean, stash), ops.cast(inverse, stash)]
    return results


def _rms_norm(node: OnnxNode) -> Value:
    source, epsilon, _ = _stashed(node)
    axes = _trailing_axes(source, node.attribute("axis", -1))
    mean_square = ops.mean(multiply(source, source), axes, keepdims=True)
    unit = divide(source, elementwise(Op.SQRT, add(mean_square, epsilon)))
    return multiply(ops.cast(unit, node[1].dtype), node[1])


def _affine(node: OnnxNode, standard: Value) -> Value:
    scale, bias = (ops.along_axis(node[k], 1, len(standard.shape)) for k in (1, 2))
    return add(multiply(ops.cast(standard, node[0].dtype), scale), bias)


def _instance_norm(node: OnnxNode) -> Value:
    source, epsilon, _ = _stashed(node)
    axes = tuple(range(2, len(source.shape)))
    return _affine(node, ops.Standardise(source, epsilon, axes).output())


def _group_norm(node: OnnxNode) -> Value:
    (source, epsilon, _), groups = _stashed(node), node.attribute("num_groups")
    batch, channels, *rest = source.shape
    problem = f"the channels do not make {groups} equal groups"
    if groups < 1 or not expect_equal(channels % groups, 0, problem):
        raise InputError(problem)
    grouped = ops.reshape(source, [batch, groups, channels // groups, *rest])
    standard = ops.Standardise(grouped, epsilon, _trailing_axes(grouped, 2)).output()
    if node.opset < 21 and is_equal(node[1].type.size, groups):  # one scale for each group
        return ops.reshape(_affine(node, standard), source.shape)
    return _affine(node, ops.reshape(standard, source.shape))


def _batch_norm(node: OnnxNode) -> list[Value]:
    momentum, training = node.attribute("momentum", 0.9), node.attribute("training_mode", 0)
    if not node.attribute("spatial", 1):
        raise UnsupportedError("statistics for each pixel are not supported")
    dtype = max((v.dtype.accumulator for v in operands(node)), key=lambda d: d.itemsize)
    x, scale, bias, mean, variance = (ops.cast(node[k], dtype) for k in range(5))
    running = []
    if training:
        axes = [axis for axis in range(len(x.shape)) if axis != 1]
        given, (mean, variance) = (mean, variance), (ops.mean(x, axes), ops.variance(x, axes))
        for old, new in zip(given, (mean, variance), strict=True):
            blend = add(multiply(old, momentum), multiply(new, 1 - momentum))
            running.append(ops.cast(blend, node[3].dtype))
    result = ops.batch_norm(x, mean, variance, node.attribute("epsilon", 1e-5), scale, bias)
    return [ops.cast(result, node[0].dtype), *running]


def _mean_variance_norm(node: OnnxNode) -> Value:
    """The standard's definition takes the square of the mean from that of `x`, which cancels."""
    rank = len(node[0].shape)
    axes = ops.normalise_axes(node.attribute("axes", [0, 2, 3]) or range(rank), rank)
    _, centred, variance = ops.moments(node[0], axes)
    deviation = elementwise(Op.SQRT, variance)
    return ops.cast(divide(centred, add(deviation, node.attribute("epsilon", 1e-9))), node[0].dtype)


def _lp_norm(node: OnnxNode) -> Value:
    source, axes, power = ops.widen(node[0]), [node.attribute("axis", -1)], node.attribute("p", 2)
    if power == 1:
        norm = _sum(elementwise(Op.ABS, source), axes)
    elif power == 2:
        norm = elementwise(Op.SQRT, _sum(multiply(source, source), axes))
    else:
        raise ModelError(f"p must be 1 or 2, not {power}")
    return ops.cast(where(equal(norm, 0), 0, divide(source, norm)), node[0].dtype)


def _local_response_norm(node: OnnxNode) -> Value:
    source, size = ops.widen(node[0]), node.attribute("size")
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
    "LogSoftmax": lambda node: ops.log_softmax(node[0], _softmax_axes(node)),
    "NegativeLogLikelihoodLoss": lambda node: _likelihood_loss(node, ops.widen(node[0])),
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "Hardmax": _hardmax,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "LpNormalization": _lp_norm,
    "LRN": _local_response_norm,
}
