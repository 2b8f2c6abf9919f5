"""Get IEEE 754's answers from a device whose float32 may fall short of them, or refuse.

OpenCL makes subnormals optional for float32, and lets its division and square root be off by a few
steps. Where a device has float64, that is always exact.
"""

import os

import attrs
import pyopencl as cl

from treadle import UnsupportedError
from treadle.ir import (
    Apply,
    AtomicAdd,
    DType,
    Expr,
    Kernel,
    Op,
    apply,
    expressions,
    map_statements,
    map_values,
    statements,
)

_VARIABLE = "TREADLE_OPENCL_INEXACT"
_REQUIRED = {
    cl.device_fp_config.DENORM: "flushes float32 subnormals to zero",
    cl.device_fp_config.INF_NAN: "has no infinity or NaN in float32",
    cl.device_fp_config.ROUND_TO_NEAREST: "does not round float32 to the nearest",
}
_AS_FLOAT32 = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)  # what the 16-bit ones compute in
_DIVIDING = (Op.DIV, Op.FLOOR_DIV, Op.SQRT)
_KEEPING_BITS = (Op.BITCAST, Op.SELECT)


@attrs.frozen
class Arithmetic:
    """What a device says of its floats. It decides the source, so it is in a program's key."""

    shortcomings: tuple[str, ...]
    divides_exactly: bool
    has_float64: bool
    inexact_allowed: bool

    @classmethod
    def of(cls, handle: cl.Device) -> "Arithmetic":
        config = handle.single_fp_config
        return cls(
            tuple(text for flag, text in _REQUIRED.items() if not config & flag),
            bool(config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
            bool(handle.double_fp_config),
            os.environ.get(_VARIABLE) == "1",
        )

    def exact(self, kernel: Kernel, device: str) -> Kernel:
        """The kernel in a form that the device computes as the IR defines it."""
        if self.inexact_allowed:
            return kernel
        if self.shortcomings and _computes_in_float32(kernel):
            raise _refusal(device, " and ".join(self.shortcomings))
        if self.divides_exactly or not any(map(_divides, _expressions(kernel))):
            return kernel
        if not self.has_float64:
            raise _refusal(device, "does not round division and square roots correctly")
        body = map_statements(kernel.body, lambda statement: [map_values(statement, _in_float64)])
        return attrs.evolve(kernel, body=body)


def _refusal(device: str, problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"{device} {problem}, so this program's results could differ from NumPy's. Choose another"
        f" device, or accept that by starting Python with {_VARIABLE}=1."
    )


def _expressions(kernel: Kernel) -> list[Expr]:
    return [expr for statement in statements(kernel.body) for expr in expressions(statement)]


def _computes_in_float32(kernel: Kernel) -> bool:
    values = [s.value for s in statements(kernel.body) if isinstance(s, AtomicAdd)]
    for expr in _expressions(kernel):
        if isinstance(expr, Apply) and expr.op not in _KEEPING_BITS:
            values += [expr, *expr.operands]
    return any(value.dtype in _AS_FLOAT32 for value in values)


def _divides(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.op in _DIVIDING and expr.dtype in _AS_FLOAT32


def _in_float64(expr: Expr) -> Expr:
    """With over twice the digits, rounding a quotient or a root twice gives what once would."""
    if not (isinstance(expr, Apply) and _divides(expr)):
        return expr
    wide = apply(expr.op, *(operand.cast(DType.FLOAT64) for operand in expr.operands))
    return wide.cast(expr.dtype)
