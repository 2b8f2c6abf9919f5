"""Compute `exp` of float32 with a quadratic, which is off by up to 0.3%."""

import math

import attrs

from treadle.ir import (
    Apply,
    DType,
    Expr,
    Kernel,
    Let,
    Op,
    Statement,
    Temp,
    apply,
    map_statements,
    map_values,
)
from treadle.pipeline import Context, KernelPass, hook

TREADLE_API = 1

_BIAS, _FRACTION_BITS = 127, 23  # of float32
_CURVE = 0.3435  # gives the least relative error among quadratics that are exact at 0 and at 1


@attrs.frozen
class FastExp(KernelPass):
    """Write `exp(x)` as `2**n * 2**f`, with a whole `n` and a quadratic for `f` from 0 to 1."""

    name = "fast-exp"
    approximate = True
    before = ("expand-elementary",)

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        return attrs.evolve(kernel, body=map_statements(kernel.body, _rewrite))


def _rewrite(statement: Statement) -> list[Statement]:
    definitions: list[Statement] = []

    def let(value: Expr) -> Temp:
        definitions.append(Let(temp := Temp(value.dtype, value.lanes), value))
        return temp

    def replace(expr: Expr) -> Expr:
        if not (isinstance(expr, Apply) and expr.op is Op.EXP and expr.dtype is DType.FLOAT32):
            return expr
        # At these two bounds, the bits of the power of two are those of zero and of infinity.
        exponent = expr.operands[0] * math.log2(math.e)
        exponent = let(apply(Op.MIN, apply(Op.MAX, exponent, -_BIAS), _BIAS + 1))
        whole = let(apply(Op.FLOOR, exponent))
        fraction = let(exponent - whole)
        bits = (whole.cast(DType.INT32) + _BIAS) * 2**_FRACTION_BITS
        return bits.bitcast(DType.FLOAT32) * (fraction * (fraction * _CURVE + (1 - _CURVE)) + 1)

    rewritten = map_values(statement, replace)
    return [*definitions, rewritten]


@hook
def treadle_passes() -> list[type[KernelPass]]:
    return [FastExp]
