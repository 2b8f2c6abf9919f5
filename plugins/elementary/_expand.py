"""Replace calls of elementary functions by their definitions."""

from typing import ClassVar

import attrs

from treadle.ir import (
    Apply,
    Block,
    DeviceClass,
    DType,
    Expr,
    Kernel,
    Let,
    Op,
    Statement,
    Temp,
    map_statements,
    map_values,
)
from treadle.pipeline import Context, KernelPass
from treadle.plugins.elementary import _functions

_DEFINITIONS = {
    Op.EXP: _functions.exp,
    Op.LOG: _functions.log,
    Op.TANH: _functions.tanh,
    Op.ERF: _functions.erf,
}


@attrs.frozen
class ExpandElementary(KernelPass):
    """On a CPU, whose C library works a scalar at a time, inline exp, log, tanh and erf."""

    name: ClassVar[str] = "expand-elementary"

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        if context.traits.device_class is not DeviceClass.CPU:
            return kernel
        return attrs.evolve(kernel, body=map_statements(kernel.body, _expand))


def _expand(statement: Statement) -> Block:
    before: list[Statement] = []

    def let(value: Expr) -> Expr:
        before.append(Let(temp := Temp(value.dtype, value.lanes), value))
        return temp

    def expand(expr: Expr) -> Expr:
        if isinstance(expr, Apply) and expr.op in _DEFINITIONS and expr.dtype is not DType.FLOAT64:
            single = let(expr.operands[0].cast(DType.FLOAT32))
            return _DEFINITIONS[expr.op](let, single).cast(expr.dtype)
        return expr

    expanded = map_values(statement, expand)
    return (*before, expanded)
