"""ATen's `_foreach` ops, which optimisers use: one op on each tensor of a list.

They are converters, since tracing a decomposition for every parameter of a model would be slow.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from treadle import UnsupportedError, ops
from treadle.ir import Op, Value
from treadle.ops import add, elementwise, less, multiply, subtract, where
from treadle.plugins.torch._ops import _arithmetic, _special
from treadle.plugins.torch._ops._distances import norm
from treadle.plugins.torch._ops._formulas import Operand, Table, constant, filled, scaled, widened
from treadle.plugins.torch._steps import Call

converts = Table()
_SINGLE = _arithmetic.converts.table | _special.converts.table

_UNARY = """
    abs acos asin atan ceil cos cosh erf erfc exp expm1 floor lgamma log log10 log1p log2 neg
    reciprocal round rsqrt sign sin sinh sqrt tan tanh trunc
"""


def _for_each(
    convert: Callable[..., Value], call: Call, *given: Any, **options: Any
) -> list[Value]:
    """An argument is a list with an entry for each result, or else serves them all."""
    return [
        convert(
            Call((dtype,), (shape,), on_cpu=call.on_cpu),
            *(argument[k] if isinstance(argument, list) else argument for argument in given),
            **options,
        )
        for k, (dtype, shape) in enumerate(zip(call.dtypes, call.shapes, strict=True))
    ]


def _converts_each(name: str, overloads: str, convert: Callable[..., Value]) -> None:
    names = " ".join(f"_foreach_{name}.{overload}" for overload in overloads.split())
    converts(names)(functools.partial(_for_each, convert))


def _add_scaled(op: Op, call: Call, x: Value, a: Value, b: Value, factor: Operand) -> Value:
    """`addcmul` and `addcdiv`. ATen scales `a` first."""
    x, a, b = (widened(operand, call.dtype) for operand in (x, a, b))
    return add(x, ops.ufunc(op, scaled(a, factor), b))


def _interpolate(call: Call, start: Value, end: Value, weight: Operand) -> Value:
    """Measured from the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    start, end, share = (widened(operand, call.dtype) for operand in (start, end, weight))
    is_near = less(elementwise(Op.ABS, share), 0.5)
    factor, base = where(is_near, share, subtract(share, 1)), where(is_near, start, end)
    return add(multiply(factor, subtract(end, start)), base)


def _norm(call: Call, x: Value, order: Operand, dtype: object, *, rooted: bool = True) -> Value:
    power = constant(order)
    if not x.shape:
        x = ops.reshape(x, [1])
    if x.type.size == 0 and (power < 0 or power == math.inf):
        raise UnsupportedError("an empty tensor has no such norm")
    if not rooted and power in (0, math.inf, -math.inf):
        raise UnsupportedError(f"a sum of powers of {power} is not supported")
    return norm(widened(x, call.dtype), power, range(len(x.shape)), rooted=rooted)


def _greatest(call: Call, x: Value) -> Value:
    if x.type.size == 0:
        raise UnsupportedError("an empty tensor has no greatest element")
    return (
        ops.reduce(ops.Fold(ops.op_for(Op.MAX, x.dtype)), x, range(len(x.shape))) if x.shape else x
    )


def _fraction(call: Call, x: Value) -> Value:
    return subtract(x, ops.trunc(x))


@converts("fma", "prims")
def _multiply_add(call: Call, *operands: Operand) -> Value:
    """Dynamo spells the `addcmul_` and `add_` of an optimiser's single tensors with this."""
    return elementwise(Op.FMA, *(widened(operand, call.dtype) for operand in operands))


for _name in _UNARY.split():
    _converts_each(_name, "default", _SINGLE[f"aten.{_name}.default"])
for _name in ("add", "sub"):
    _convert = functools.partial(_SINGLE[f"aten.{_name}.Tensor"], alpha=1)
    _converts_each(_name, "Scalar ScalarList List Tensor", _convert)
for _name in ("mul", "div"):
    _converts_each(_name, "Scalar ScalarList List Tensor", _SINGLE[f"aten.{_name}.Tensor"])
for _name in ("maximum", "minimum", "clamp_min", "clamp_max"):
    _converts_each(_name, "Scalar ScalarList List", _SINGLE[f"aten.{_name}.default"])
_converts_each("pow", "Scalar ScalarList List ScalarAndTensor", _SINGLE["aten.pow.Tensor_Tensor"])
_converts_each("addcmul", "Scalar ScalarList", functools.partial(_add_scaled, Op.MUL))
_converts_each("addcdiv", "Scalar ScalarList", functools.partial(_add_scaled, Op.DIV))
_converts_each("lerp", "Scalar ScalarList List", _interpolate)
_converts_each("norm", "Scalar", _norm)
_converts_each("powsum", "Scalar", functools.partial(_norm, rooted=False))
_converts_each("max", "default", _greatest)
_converts_each("frac", "default", _fraction)
_converts_each("sigmoid", "default", lambda call, x: ops.sigmoid(widened(x, call.dtype)))
_converts_each("zero", "default", lambda call, x: filled(x.shape, 0, x.dtype))
_converts_each("clone", "default", lambda call, x: x)
_converts_each("copy", "default", lambda call, x, source, _: ops.broadcast_to(source, x.shape))
