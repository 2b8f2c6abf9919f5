"""ATen's ops that make complex tensors or take them apart."""

import math

from treadle import ops
from treadle.ir import Interleave, Op, Value
from treadle.plugins.torch._ops._formulas import Table
from treadle.plugins.torch._steps import Call

converts = Table()


@converts("complex")
def _complex(call: Call, real: Value, imag: Value) -> Value:
    return ops.complex(real, imag)


@converts("polar")
def _polar(call: Call, radius: Value, angle: Value) -> Value:
    return ops.complex(
        *(ops.multiply(radius, ops.elementwise(op, angle)) for op in (Op.COS, Op.SIN))
    )


@converts("view_as_complex view_as_complex_copy")
def _view_as_complex(call: Call, pairs: Value) -> Value:
    return ops.complex(ops.take_one(pairs, -1, 0), ops.take_one(pairs, -1, 1))


@converts("view_as_real view_as_real_copy")
def _view_as_real(call: Call, z: Value) -> Value:
    return Interleave(ops.real(z), ops.imag(z)).output()


@converts("conj_physical _conj_physical _conj")
def _conjugate(call: Call, z: Value) -> Value:
    return ops.conjugate(z)


converts("_neg_view")(lambda call, x: ops.elementwise(Op.NEG, x))


@converts("angle")
def _angle(call: Call, z: Value) -> Value:
    if z.dtype.kind != "c":
        x = ops.cast(z, call.dtype)
        return ops.where(
            ops.isnan(x), x, ops.where(ops.less(x, 0), ops.constant(math.pi, x.dtype), 0)
        )
    return ops.elementwise(Op.ATAN2, ops.imag(z), ops.real(z))
