"""ONNX's quantised ops. Products of integers are exact, in int32."""

import attrs

from treadle import InputError, ModelError, ops
from treadle.ir import DType, Op, Value, ceil_div, is_equal
from treadle.ops import add, divide, elementwise, multiply, subtract
from treadle.plugins.onnx._narrow import is_integer, limits_of
from treadle.plugins.onnx._node import OnnxNode, narrow_values
from treadle.plugins.onnx._ops import _convolution
from treadle.plugins.onnx._ops._formulas import Converters, any_type, dtype_of, saturated, type_of


def _parameters(node: OnnxNode) -> tuple[Value, Value | None]:
    """The scale and the zero point, for the whole input, for one axis, or for blocks along it."""
    shape, given, block = node[0].shape, node.attribute("axis", 1), node.attribute("block_size", 0)

    def spread(parameter: Value) -> Value:
        parameter = narrow_values(node).decoded(parameter)
        if is_equal(parameter.type.size, 1):
            return ops.reshape(parameter, ())
        axis = ops.normalise_axis(given, len(shape))
        if not block:
            return ops.broadcast_to(ops.along_axis(parameter, axis, len(shape)), shape)
        blocks = (*shape[:axis], ceil_div(shape[axis], block), *shape[axis + 1 :])
        if len(parameter.shape) != len(shape) or not all(map(is_equal, parameter.shape, blocks)):
            raise InputError(f"there must be one scale and zero point for each block of {block}")
        return ops.view(
            parameter, shape, lambda out: (*out[:axis], out[axis] // block, *out[axis + 1 :])
        )

    zero = node.optional(2)
    return spread(node[1]), zero and spread(zero)


def _centred(source: Value, zero: Value | None) -> Value:
    wide = source if source.dtype.kind == "f" else ops.cast(source, DType.INT32)
    return wide if zero is None else subtract(wide, ops.cast(zero, wide.dtype))


def _rounded(quotient: Value, zero: Value | None, dtype: DType) -> Value:
    whole = elementwise(Op.RINT, ops.widen(quotient))
    return saturated(whole if zero is None else add(whole, ops.cast(zero, whole.dtype)), dtype)


def _quantise(node: OnnxNode) -> Value:
    (scale, zero), wanted = _parameters(node), node.attribute("output_dtype", 0)
    saturate, narrow = bool(node.attribute("saturate", 1)), narrow_values(node)
    narrow.refuse([node[0]], "as the input to quantise")
    dtype = type_of(node, node[2]) if zero else any_type(wanted) if wanted else DType.UINT8
    if wanted and str(any_type(wanted)) != str(dtype):
        raise ModelError(f"output_dtype is {any_type(wanted)}, but the zero point is {dtype}")
    precision = dtype_of(number) if (number := node.attribute("precision", 0)) else scale.dtype
    real = precision if precision.kind == "f" else DType.FLOAT32
    quotient = divide(ops.cast(node[0], real), ops.cast(scale, real))
    if isinstance(dtype, DType):
        return _rounded(quotient, zero, dtype)
    if is_integer(dtype):
        limits = limits_of(dtype)
        quotient = ops.clip(_rounded(quotient, zero, DType.INT8), limits.min, limits.max)
    elif zero:
        quotient = add(quotient, ops.cast(zero, real))
    return narrow.encoded(quotient, dtype, saturate=saturate)


def _dequantise(node: OnnxNode) -> Value:
    (scale, zero), wanted = _parameters(node), node.attribute("output_dtype", 0)
    dtype = dtype_of(wanted) if wanted else scale.dtype
    centred = _centred(narrow_values(node).decoded(node[0]), zero)
    factors = (ops.cast(factor, dtype.accumulator) for factor in (centred, scale))
    return ops.cast(multiply(*factors), dtype)


def _per_row(parameter: Value) -> Value:
    """A vector that goes with the left matrix has one element for each row."""
    if len(parameter.shape) != 1:
        return parameter
    return ops.reshape(parameter, () if is_equal(parameter.type.size, 1) else [*parameter.shape, 1])


def _matmul_integer(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    return ops.matmul(_centred(a, a_zero and _per_row(a_zero)), _centred(b, b_zero))


def _requantised(node: OnnxNode, sums: Value, left_scale: Value, right_scale: Value) -> Value:
    factor = divide(multiply(ops.widen(left_scale), ops.widen(right_scale)), ops.widen(node[6]))
    return _rounded(multiply(ops.cast(sums, factor.dtype), factor), node[7], node[7].dtype)


def _linear_matmul(node: OnnxNode) -> Value:
    sums = _matmul_integer(node[0], node[3], node[2], node[5])
    return _requantised(node, sums, _per_row(node[1]), node[4])


def _linear_conv(node: OnnxNode) -> Value:
    integers = attrs.evolve(node, inputs=[node[0], node[3], node[2], node[5]])
    sums = _convolution.CONVERTERS["ConvInteger"](integers)

    def per_channel(vector: Value) -> Value:
        return ops.along_axis(ops.reshape(vector, [-1]), 1, len(sums.shape))

    if bias := node.optional(8):
        sums = add(sums, per_channel(bias))
    return _requantised(node, sums, node[1], per_channel(node[4]))


CONVERTERS: Converters = {
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "MatMulInteger": lambda node: _matmul_integer(node[0], node[1], *map(node.optional, (2, 3))),
    "QLinearMatMul": _linear_matmul,
    "QLinearConv": _linear_conv,
}
