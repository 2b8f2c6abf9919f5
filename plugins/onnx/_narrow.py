"""ONNX's 8-bit floats and its types of fewer than 8 bits, for which the IR has no dtype.

A tensor of such a type is a uint8 value with one code in each byte, as in `ml_dtypes`. Only the ops
that convert or move elements accept one.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import DType, Gather, Op, Value, View, axes_of
from treadle.ops import add, elementwise, less, multiply, subtract, where

NarrowType: TypeAlias = np.dtype[Any]

# The ops that decode their operands, and those that move the elements of their first operand.
_DECODING = {"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Shape", "Size"}
_MOVING = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Gather"),
}
_FRACTION_BITS, _BIAS = 52, 1023  # of float64


class NarrowValues:
    """Knows which values of one graph hold codes, and of what type."""

    def __init__(self) -> None:
        self._types: dict[Value, NarrowType] = {}

    def type_of(self, value: object) -> NarrowType | None:
        return self._types.get(value) if isinstance(value, Value) else None

    def marked(self, codes: Value, dtype: NarrowType) -> Value:
        """A new value, since the old one may also be in use as plain uint8."""
        axes = axes_of(codes.shape)
        own = View(codes, axes, tuple(0 if axis.extent == 1 else axis for axis in axes)).output()
        self._types[own] = dtype
        return own

    def refuse(self, values: Sequence[object], place: str) -> None:
        for dtype in map(self.type_of, values):
            if dtype is not None:
                raise UnsupportedError(
                    f"{dtype} is not supported {place}. Cast it to a wider type."
                )

    def type_of_results(self, op: str, operands: Sequence[object]) -> NarrowType | None:
        """The narrow type that an op hands on. Raises if it cannot take its operands."""
        if op not in _DECODING:
            self.refuse(operands[1:] if op in _MOVING else operands, "in this op")
        return self.type_of(operands[0]) if op in _MOVING and operands else None

    def decoded(self, value: Value) -> Value:
        """A narrow value as int8 or float32, which hold it exactly. Any other stays as it is."""
        if (dtype := self.type_of(value)) is None:
            return value
        if not is_integer(dtype):
            numbers = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
            return Gather(ops.constant(numbers), value, 0).output()
        limits = limits_of(dtype)
        offset = ops.bitwise_and(add(ops.cast(value, DType.INT32), -limits.min), 2**limits.bits - 1)
        return ops.cast(add(offset, limits.min), DType.INT8)

    def encoded(
        self, source: Value, dtype: NarrowType, *, saturate: bool, rounding: str = "up"
    ) -> Value:
        """ONNX's Cast. Integers wrap, and `rounding` is only for float8e8m0."""
        if is_integer(dtype):
            codes = _integer_codes(source, dtype)
        elif limits_of(dtype).nmant == 0:
            codes = _exponent_codes(ops.cast(source, DType.FLOAT64), saturate, rounding)
        else:
            codes = _float_codes(ops.cast(source, DType.FLOAT64), dtype, saturate)
        return self.marked(ops.cast(codes, DType.UINT8), dtype)


def is_integer(dtype: NarrowType) -> bool:
    return "int" in dtype.name


def limits_of(dtype: NarrowType) -> Any:
    """Its `iinfo` or its `finfo`."""
    import ml_dtypes  # it is slow to import, and few models need it

    describe: Any = ml_dtypes.iinfo if is_integer(dtype) else ml_dtypes.finfo
    return describe(dtype)


def _integer_codes(source: Value, dtype: NarrowType) -> Value:
    """The standard leaves a float that is out of range open. It gives 0, as in `ml_dtypes`."""
    limits = limits_of(dtype)
    if source.dtype.kind == "f":
        fits = ops.bitwise_and(less(limits.min - 1, source), less(source, limits.max + 1))
        source = where(fits, source, 0)
    return ops.bitwise_and(ops.cast(source, DType.INT64), 2**limits.bits - 1)


def _float_codes(x: Value, dtype: NarrowType, saturate: bool) -> Value:
    """Round to the nearest, with ties to even. A carry out of the fraction raises the exponent."""

    def code_of(number: float) -> int:
        with np.errstate(invalid="ignore", over="ignore"):
            return int(np.array(number, np.float32).astype(dtype).view(np.uint8))

    limits = limits_of(dtype)
    magnitude = ops.ignoring_nan(
        Op.MIN, elementwise(Op.ABS, x), ops.constant(2 * float(limits.max))
    )
    biased = elementwise(Op.SHR, ops.bitcast(magnitude, DType.INT64), _FRACTION_BITS)
    exponent = elementwise(Op.MAX, subtract(biased, _BIAS), limits.minexp)
    scale = elementwise(Op.SHL, subtract(_BIAS + limits.nmant, exponent), _FRACTION_BITS)
    steps = elementwise(Op.RINT, multiply(magnitude, ops.bitcast(scale, DType.FLOAT64)))
    binades = elementwise(Op.SHL, subtract(exponent, limits.minexp), limits.nmant)
    codes, largest = add(binades, ops.cast(steps, DType.INT64)), code_of(float(limits.max))
    codes = where(less(largest, codes), largest if saturate else code_of(np.inf), codes)
    is_negative = ops.signbit(x)
    if code_of(-0.0) == 0:  # the code of minus zero is taken for NaN
        is_negative = ops.bitwise_and(is_negative, elementwise(Op.NE, codes, 0))
    signed = where(is_negative, ops.bitwise_or(codes, 1 << (limits.bits - 1)), codes)
    return where(ops.isnan(x), code_of(np.nan), signed)


def _exponent_codes(x: Value, saturate: bool, rounding: str) -> Value:
    """For float8e8m0, whose code `k` is `2 ** (k - 127)`, and 255 is NaN."""
    nudge = {"down": 0, "nearest": 2 ** (_FRACTION_BITS - 1), "up": 2**_FRACTION_BITS - 1}[rounding]
    bits = add(ops.bitcast(elementwise(Op.ABS, x), DType.INT64), nudge)
    codes = subtract(elementwise(Op.SHR, bits, _FRACTION_BITS), _BIAS - 127)
    nearest = ops.clip(codes, 0, 254)
    is_number = ops.equal(x, x) if saturate else ops.equal(codes, nearest)
    return where(is_number, nearest, 255)
