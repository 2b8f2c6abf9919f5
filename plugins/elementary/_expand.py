"""Replace calls of elementary functions by their definitions."""

import functools
import operator
from collections.abc import Callable
from typing import ClassVar

import attrs

from treadle.ir import (
    Apply,
    Assign,
    Block,
    DeviceClass,
    DType,
    Expr,
    If,
    Kernel,
    Let,
    Op,
    Permute,
    Statement,
    Temp,
    Traits,
    apply,
    map_statements,
    map_values,
)
from treadle.pipeline import Context, KernelPass
from treadle.plugins.elementary import (
    _angles,
    _double,
    _exponential,
    _logarithm,
    _periodic,
    _single,
)

_SCALING_BYTES = 64  # vectors this wide come with an instruction for `SCALE`
_SCALED = {Op.EXP: _exponential.exp, Op.EXP2: _exponential.exp2}
_PERIODIC = {Op.SIN: _periodic.sin, Op.COS: _periodic.cos, Op.TAN: _periodic.tan}
_SHARED: dict[Op, Callable[..., Expr]] = {
    **_SCALED,
    **_PERIODIC,
    Op.EXPM1: _exponential.expm1,
    Op.SINH: _exponential.sinh,
    Op.COSH: _exponential.cosh,
    Op.LOG: _logarithm.log,
    Op.LOG1P: _logarithm.log1p,
    Op.LOG2: _logarithm.log2,
    Op.LOG10: _logarithm.log10,
    Op.ASIN: _angles.asin,
    Op.ACOS: _angles.acos,
    Op.ATAN: _angles.atan,
    Op.ATAN2: _angles.atan2,
}
_DEFINITIONS = {
    dtype: _SHARED | {Op.TANH: own.tanh, Op.ERF: own.erf}
    for dtype, own in ((DType.FLOAT32, _single), (DType.FLOAT64, _double))
}


@attrs.frozen
class ExpandElementary(KernelPass):
    """On a CPU, whose C library works a scalar at a time, inline the common functions.

    `sin`, `cos` and `tan` branch, so they stay vectors only if this runs after `vectorize`.
    """

    name: ClassVar[str] = "expand-elementary"

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        if context.traits.device_class is not DeviceClass.CPU:
            return kernel
        body = map_statements(kernel.body, lambda statement: _expand(statement, context.traits))
        return attrs.evolve(kernel, body=body)


def _any(test: Expr) -> Expr:
    lanes = [Permute(test, (k,)) for k in range(test.lanes)] if test.lanes > 1 else [test]
    return functools.reduce(operator.or_, lanes)


def _expand(statement: Statement, traits: Traits) -> Block:
    skipped = () if traits.has(DType.FLOAT64) else _PERIODIC  # they reduce in float64
    before: list[Statement] = []

    def let(value: Expr) -> Temp:
        before.append(Let(temp := Temp(value.dtype, value.lanes), value))
        return temp

    def expand(expr: Expr) -> Expr:
        definitions = _DEFINITIONS.get(expr.dtype.accumulator, {})
        if not isinstance(expr, Apply) or expr.op not in definitions or expr.op in skipped:
            return expr
        x, *more = (let(operand.cast(expr.dtype.accumulator)) for operand in expr.operands)
        scales = traits.vector_bytes == x.lanes * x.dtype.itemsize == _SCALING_BYTES
        options = {"scales": scales} if expr.op in _SCALED else {}
        result = definitions[expr.op](let, x, *more, **options)
        if expr.op in _PERIODIC:  # the library reduces the rare huge angle
            result, huge = let(result), let(abs(x) > _periodic.REACH)
            corrected = apply(Op.SELECT, huge, apply(expr.op, x), result)
            before.append(If(_any(huge), (Assign(result, corrected),)))
        return result.cast(expr.dtype)

    expanded = map_values(statement, expand)
    return (*before, expanded)
