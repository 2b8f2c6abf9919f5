"""ATen's orthogonal polynomials. The degree is a tensor too, so their recurrences are loops."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from treadle import ops
from treadle.ir import DType, Index, Op, Value
from treadle.ops import add, bitwise_and, divide, elementwise, less, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Operand, Table, filled, widened
from treadle.plugins.torch._steps import Call

Recurrence: TypeAlias = Callable[[Value, Value, Value, Value], Value]
"""The polynomial of degree k + 1, from x, k, and those of the degrees k and k - 1."""

converts = Table()
_LOW_DEGREE = 8  # above it, ATen finds a Chebyshev polynomial from an angle if it can
_HERMITE_LIMIT = {DType.FLOAT32: 128, DType.FLOAT64: 512}  # above it, ATen gives NaN


def _operands(call: Call, x: Operand, degree: Operand) -> tuple[Value, Value]:
    points, degrees = (widened(operand, call.dtype) for operand in (x, degree))
    shape = ops.broadcast_shapes(points.shape, degrees.shape)
    return ops.broadcast_to(points, shape), ops.broadcast_to(ops.cast(degrees, DType.INT64), shape)


def _recur(step: Recurrence, x: Value, degree: Value, first: Value) -> Value:
    """`first` is the polynomial of degree 1. A negative degree gives zero."""

    def is_unfinished(k: Index, current: Value) -> Value:
        return bitwise_and(less(ops.size_value(k), degree), ops.equal(current, current))

    def goes_on(k: Index, current: Value) -> Value:
        return ops.reduce(
            ops.Fold(Op.OR), ops.reshape(is_unfinished(k, current), [x.type.size]), [0]
        )

    def trip(counter: Index, _: Value, current: Value, previous: Value) -> list[Value]:
        k = counter + 1
        raised = step(x, ops.cast(ops.size_value(k), x.dtype), current, previous)
        following = where(is_unfinished(k, current), raised, current)
        return [goes_on(k + 1, following), following, current]

    _, result, _ = ops.loop(
        trip, [goes_on(1, first), first, filled(x.shape, 1, x.dtype)], tested=True
    )
    return where(less(0, degree), result, ops.cast(ops.equal(degree, 0), x.dtype))


# With x = cos(t), each kind is f((n + a) * t) / f(a * t). Its degree 1 is b * x + c.
_CHEBYSHEV = {
    "t": (Op.COS, 0.0, 1, 0),
    "u": (Op.SIN, 1.0, 2, 0),
    "v": (Op.COS, 0.5, 2, -1),
    "w": (Op.SIN, 0.5, 2, 1),
}


def _chebyshev(kind: str, is_shifted: bool, call: Call, *operands: Operand) -> Value:
    (x, degree), (wave, a, b, c) = _operands(call, *operands), _CHEBYSHEV[kind]
    x = subtract(add(x, x), 1) if is_shifted else x
    has_angle = bitwise_and(less(_LOW_DEGREE, degree), less(elementwise(Op.ABS, x), 1))
    angle = elementwise(Op.ACOS, x)
    waves = (elementwise(wave, multiply(angle, n)) for n in (add(ops.cast(degree, x.dtype), a), a))
    by_steps = _recur(
        lambda x, k, current, previous: subtract(multiply(add(x, x), current), previous),
        x,
        where(has_angle, 0, degree),
        add(multiply(x, b), c),
    )
    return where(has_angle, divide(*waves), by_steps)


def _hermite(factor: int, call: Call, *operands: Operand) -> Value:
    """The `factor` is 2 for the physicists' and 1 for the probabilists'."""

    def step(x: Value, k: Value, current: Value, previous: Value) -> Value:
        return multiply(subtract(multiply(x, current), multiply(k, previous)), factor)

    x, degree = _operands(call, *operands)
    is_too_high = less(_HERMITE_LIMIT[x.dtype], degree)
    return _recur(step, x, degree, where(is_too_high, math.nan, multiply(x, factor)))


def _laguerre(call: Call, *operands: Operand) -> Value:
    def step(x: Value, k: Value, current: Value, previous: Value) -> Value:
        raised = multiply(add(add(k, k), subtract(1, x)), current)
        return divide(subtract(raised, multiply(k, previous)), add(k, 1))

    x, degree = _operands(call, *operands)
    return _recur(step, x, degree, subtract(1, x))


def _legendre(call: Call, *operands: Operand) -> Value:
    def step(x: Value, k: Value, current: Value, previous: Value) -> Value:
        raised = multiply(multiply(add(add(k, k), 1), x), current)
        return divide(subtract(raised, multiply(k, previous)), add(k, 1))

    x, degree = _operands(call, *operands)
    return _recur(step, x, degree, x)


_FAMILIES: dict[str, Callable[..., Value]] = {
    "hermite_polynomial_h": functools.partial(_hermite, 2),
    "hermite_polynomial_he": functools.partial(_hermite, 1),
    "laguerre_polynomial_l": _laguerre,
    "legendre_polynomial_p": _legendre,
}
for _kind in _CHEBYSHEV:
    _FAMILIES[f"chebyshev_polynomial_{_kind}"] = functools.partial(_chebyshev, _kind, False)
    _FAMILIES[f"shifted_chebyshev_polynomial_{_kind}"] = functools.partial(_chebyshev, _kind, True)
for _name, _convert in _FAMILIES.items():
    converts(f"special_{_name} special_{_name}.x_scalar special_{_name}.n_scalar")(_convert)
