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
from treadle.plugins.elementary import _double, _periodic, _single

_SCALING_BYTES = 64  # vectors this wide come with an instruction for `SCALE`
_PERIODIC = {Op.SIN: _periodic.sin, Op.COS: _periodic.cos}
_DEFINITIONS: dict[DType, dict[Op, Callable[..., Expr]]] = {
    dtype: {Op.EXP: own.exp, Op.LOG: own.log, Op.TANH: own.tanh, Op.ERF: own.erf, **_PERIODIC}
    for dtype, own in ((DType.FLOAT32, _single), (DType.FLOAT64, _double))
}


@attrs.frozen
class ExpandElementary(KernelPass):
    """On a CPU, whose C library works a scalar at a time, inline exp, log, tanh, erf, sin and cos.

    The last two branch, so they stay vectors only if this runs after `vectorize`.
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
    skipped = () if traits.float64 else _PERIODIC  # they reduce in float64
    before: list[Statement] = []

    def let(value: Expr) -> Temp:
        before.append(Let(temp := Temp(value.dtype, value.lanes), value))
        return temp

    def expand(expr: Expr) -> Expr:
        definitions = _DEFINITIONS.get(expr.dtype.accumulator, {})
        if not isinstance(expr, Apply) or expr.op not in definitions or expr.op in skipped:
            return expr
        x = let(expr.operands[0].cast(expr.dtype.accumulator))
        scales = traits.vector_bytes == x.lanes * x.dtype.itemsize == _SCALING_BYTES
        options = {"scales": scales} if expr.op is Op.EXP else {}
        result = definitions[expr.op](let, x, **options)
        if expr.op in _PERIODIC:  # the library reduces the rare huge angle
            result, huge = let(result), let(abs(x) > _periodic.REACH)
            mended = apply(Op.SELECT, huge, apply(expr.op, x), result)
            before.append(If(_any(huge), (Assign(result, mended),)))
        return result.cast(expr.dtype)

    expanded = map_values(statement, expand)
    return (*before, expanded)
