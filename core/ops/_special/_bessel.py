"""Bessel functions of the orders 0 and 1.

Near zero each is a fit in powers of `x**2`, with a logarithm for those of the second kind. Further
out it is a fit in powers of `1 / x`, times the growth or the oscillation that it tends to.
"""

import math

from treadle.ir import Op, Value
from treadle.ops._arithmetic import add, copysign, divide, equal, less, multiply, subtract, where
from treadle.ops._elementwise import elementwise
from treadle.ops._special._fits import fitted


def _regular(kind: str, order: int, x: Value) -> Value:
    """I or J, near zero."""
    even = fitted(f"{kind}{order} near", multiply(x, x))
    return multiply(even, x) if order else even


def _singular(kind: str, order: int, x: Value, regular: Value) -> Value:
    """K or Y, near zero. `regular` is what multiplies the logarithm."""
    smooth = fitted(f"{kind}{order} near", multiply(x, x))
    logarithmic = multiply(elementwise(Op.LOG, x), regular)
    return (
        add(where(equal(x, 0), 0, logarithmic), divide(smooth, elementwise(Op.ABS, x)))
        if order
        else add(logarithmic, smooth)
    )


def _decaying(name: str, x: Value) -> Value:
    return divide(fitted(name, divide(1, x)), elementwise(Op.SQRT, x))


def bessel_i(order: int, x: Value, *, scaled: bool) -> Value:
    """If it is `scaled`, times `exp(-abs(x))`."""
    size = elementwise(Op.ABS, x)
    near, far = _regular("i", order, size), _decaying(f"i{order} far", size)
    if scaled:
        near = multiply(near, elementwise(Op.EXP, elementwise(Op.NEG, size)))
    else:
        far = multiply(far, elementwise(Op.EXP, size))
    result = where(less(size, 8), near, far)
    return copysign(result, x) if order else result


def bessel_k(order: int, x: Value, *, scaled: bool) -> Value:
    """If it is `scaled`, times `exp(x)`."""
    regular = _regular("i", order, x)
    near = _singular("k", order, x, regular if order else elementwise(Op.NEG, regular))
    far = _decaying(f"k{order} far", x)
    if scaled:
        near = multiply(near, elementwise(Op.EXP, x))
    else:
        far = multiply(far, elementwise(Op.EXP, elementwise(Op.NEG, x)))
    return where(less(x, 1), near, far)


def _wave(op: Op, order: int, x: Value) -> Value:
    step = divide(1, x)
    shift = subtract(multiply(step, fitted(f"phase {order}", step)), (2 * order + 1) * math.pi / 4)
    return multiply(_decaying(f"modulus {order}", x), elementwise(op, add(x, shift)))


def bessel_j(order: int, x: Value) -> Value:
    size = elementwise(Op.ABS, x)
    far = _wave(Op.COS, order, size)
    if order:
        far = where(less(x, 0), elementwise(Op.NEG, far), far)
    return where(less(size, 2), _regular("j", order, x), far)


def bessel_y(order: int, x: Value) -> Value:
    near = _singular("y", order, x, multiply(_regular("j", order, x), 2 / math.pi))
    return where(less(x, 2), near, _wave(Op.SIN, order, x))
