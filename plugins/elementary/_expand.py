"""Replace calls of elementary functions by their definitions."""

import functools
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
    Literal,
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
    _division,
    _double,
    _erfc,
    _exponential,
    _logarithm,
    _periodic,
    _power,
    _single,
)
from treadle.plugins.elementary._arithmetic import Let as Binder
from treadle.plugins.elementary._arithmetic import Partly

Definition = Callable[..., Expr | Partly]

_SCALING_BYTES = 64  # vectors this wide come with an instruction for `SCALE`
_SCALED = {Op.EXP: _exponential.exp, Op.EXP2: _exponential.exp2}
_PERIODIC = {Op.SIN: _periodic.sin, Op.COS: _periodic.cos, Op.TAN: _periodic.tan}
_SHARED: dict[Op, Definition] = {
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
_DEFINITIONS: dict[DType, dict[Op, Definition]] = {
    dtype: _SHARED | {Op.TANH: own.tanh, Op.ERF: own.erf}
    for dtype, own in ((DType.FLOAT32, _single), (DType.FLOAT64, _double))
}
# On one scalar, the C library or the processor's own division is as fast as these.
_ON_FLOAT_VECTORS: dict[Op, Definition] = {
    Op.POW: _power.power,
    Op.CBRT: _power.cbrt,
    Op.HYPOT: _power.hypot,
    Op.ASINH: _logarithm.asinh,
    Op.ACOSH: _logarithm.acosh,
    Op.ATANH: _logarithm.atanh,
    Op.ERFC: _erfc.erfc,
    **{
        op: functools.partial(_division.of_floats, op)
        for op in (Op.FMOD, Op.FLOOR_MOD, Op.FLOOR_DIV)
    },
}
_ON_INTEGER_VECTORS: dict[Op, Definition] = {
    Op.POW: _power.integer_power,
    **{
        op: functools.partial(_division.of_integers, op)
        for op in (Op.FLOOR_DIV, Op.FLOOR_MOD, Op.TRUNC_DIV)
    },
}
_IN_FLOAT64 = {*_PERIODIC, *_ON_INTEGER_VECTORS, Op.FMOD}


@attrs.frozen
class ExpandElementary(KernelPass):
    """On a CPU, whose C library works a scalar at a time, inline the elementary functions.

    Divisions with a remainder become arithmetic on floats too. Run this after `vectorize`: some
    definitions branch, and some are used only on vectors.
    """

    name: ClassVar[str] = "expand-elementary"

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        if context.traits.device_class is not DeviceClass.CPU:
            return kernel
        body = map_statements(kernel.body, lambda statement: _expand(statement, context.traits))
        return attrs.evolve(kernel, body=body)


def _any(let: Binder, test: Expr) -> Expr:
    """Whether any lane is true. Compilers turn each halving into one shuffle."""
    distance = test.lanes
    while (distance := distance // 2) > 0:
        test = let(test)
        test = test | Permute(test, tuple(k ^ distance for k in range(test.lanes)))
    return Permute(test, (0,)) if test.lanes > 1 else test


def _definition(call: Apply, traits: Traits) -> Definition | None:
    op, dtype = call.op, call.dtype.accumulator
    if op in _IN_FLOAT64 and not traits.has(DType.FLOAT64):
        return None
    if op in _SCALED:
        scales = traits.vector_bytes == call.lanes * dtype.itemsize == _SCALING_BYTES
        return functools.partial(_SCALED[op], scales=scales)
    on_vectors = _ON_FLOAT_VECTORS if dtype.kind == "f" else _ON_INTEGER_VECTORS
    if call.lanes > 1 and op in on_vectors:
        return on_vectors[op]
    return _DEFINITIONS.get(dtype, {}).get(op)


def _expand(statement: Statement, traits: Traits) -> Block:
    before: list[Statement] = []

    def let(value: Expr) -> Temp:
        before.append(Let(temp := Temp(value.dtype, value.lanes), value))
        return temp

    def expand(expr: Expr) -> Expr:
        if not isinstance(expr, Apply) or not (definition := _definition(expr, traits)):
            return expr
        widened = (operand.cast(expr.dtype.accumulator) for operand in expr.operands)
        operands = [x if isinstance(x, Literal) else let(x) for x in widened]
        result = definition(let, *operands)
        if not isinstance(result, Partly):
            return result.cast(expr.dtype)
        usual, is_rare = let(result.result), let(result.unless)
        corrected = apply(Op.SELECT, is_rare, apply(expr.op, *operands), usual)
        before.append(If(_any(let, is_rare), (Assign(usual, corrected),)))
        return usual.cast(expr.dtype)

    expanded = map_values(statement, expand)
    return (*before, expanded)
