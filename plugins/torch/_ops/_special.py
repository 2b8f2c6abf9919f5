"""ATen's special functions."""

import functools
import math

from treadle import ops
from treadle.ir import Index, Op, Value
from treadle.ops import add, divide, elementwise, equal, less, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Operand, Table, constant, widened
from treadle.plugins.torch._steps import Call

converts = Table()

# ATen's names for each of SciPy's.
_NAMES = {
    "erfcx": "special_erfcx",
    "erfinv": "erfinv",
    "log_ndtr": "special_log_ndtr",
    "ndtri": "special_ndtri",
    "gammaln": "lgamma",
    "psi": "digamma",
    "zeta": "special_zeta special_zeta.other_scalar special_zeta.self_scalar",
    "i0": "i0 special_modified_bessel_i0",
    "i1": "special_i1 special_modified_bessel_i1",
    **{name: f"special_{name}" for name in ("i0e", "i1e")},
    **{name: f"special_bessel_{name}" for name in ("j0", "j1", "y0", "y1")},
    **{name: f"special_modified_bessel_{name}" for name in ("k0", "k1")},
    **{f"{name}e": f"special_scaled_modified_bessel_{name}" for name in ("k0", "k1")},
}


def _special(name: str, call: Call, *operands: Operand) -> Value:
    return ops.special(name, *(widened(operand, call.dtype) for operand in operands))


for _name, _overloads in _NAMES.items():
    converts(_overloads)(functools.partial(_special, _name))


@converts("erfc")
def _erfc(call: Call, x: Value) -> Value:
    return elementwise(Op.ERFC, widened(x, call.dtype))


@converts("polygamma")
def _polygamma(call: Call, order: Index, x: Value) -> Value:
    x = widened(x, call.dtype)
    if constant(order) != 1:
        return ops.special("polygamma", constant(order), x)
    # ATen rounds the angle of its reflection, and so is finite at the negative integers.
    is_mirrored = less(x, 0.5)
    series = ops.special("polygamma", 1, where(is_mirrored, subtract(1, x), x))
    root = divide(math.pi, elementwise(Op.SIN, multiply(x, math.pi)))
    return where(is_mirrored, subtract(multiply(root, root), series), series)


@converts("mvlgamma")
def _multivariate_log_gamma(call: Call, x: Value, dimensions: Index) -> Value:
    x, count = widened(x, call.dtype), constant(dimensions)
    terms = (ops.special("gammaln", subtract(x, k / 2)) for k in range(count))
    return add(functools.reduce(add, terms), count * (count - 1) * math.log(math.pi) / 4)


@converts("special_spherical_bessel_j0")
def _spherical_bessel(call: Call, x: Value) -> Value:
    x = widened(x, call.dtype)
    return where(equal(x, 0), 1, where(ops.isinf(x), 0, divide(elementwise(Op.SIN, x), x)))
