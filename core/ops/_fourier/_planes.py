"""Complex arrays as two real ones, and tables of the roots of unity."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from treadle.ir import Array, DType, Index, Op, Value
from treadle.ops._arithmetic import add, multiply, subtract
from treadle.ops._elementwise import constant, elementwise
from treadle.ops._views import take_one, view

_LARGEST_TABLE = 4096  # roots that a program holds as a constant, which needs no kernel


class Planes(NamedTuple):
    """The real and the imaginary parts of an array."""

    real: Value
    imag: Value

    def map(self, function: Callable[[Value], Value]) -> "Planes":
        return Planes(function(self.real), function(self.imag))

    def swapped(self) -> "Planes":
        """`1j * conj(z)`. A transform between two swaps is the inverse transform."""
        return Planes(self.imag, self.real)

    def conjugate(self) -> "Planes":
        return Planes(self.real, elementwise(Op.NEG, self.imag))

    def plus(self, other: "Planes") -> "Planes":
        return Planes(add(self.real, other.real), add(self.imag, other.imag))

    def minus(self, other: "Planes") -> "Planes":
        return Planes(subtract(self.real, other.real), subtract(self.imag, other.imag))

    def scaled(self, factor: float) -> "Planes":
        return self.map(lambda part: multiply(part, factor))

    def times(self, other: "Planes") -> "Planes":
        (a, b), (c, d) = self, other
        real = elementwise(Op.FMA, a, c, elementwise(Op.NEG, multiply(b, d)))
        return Planes(real, elementwise(Op.FMA, a, d, multiply(b, c)))


def roots_of_unity(
    order: int, shape: Sequence[int], power: Callable[..., Index], dtype: DType
) -> Planes:
    """`exp(-2j * pi * power(*position) / order)` at each position in a shape.

    A large table is the product of two small ones. It depends on no argument, so the program
    computes it once, when it is loaded.
    """
    if math.prod(shape) <= _LARGEST_TABLE:
        roots = _roots(np.asarray(power(*np.indices(shape))), order)
        return Planes(constant(roots.real, dtype), constant(roots.imag, dtype))
    step = math.isqrt(order) + 1

    coarse = _roots(np.arange(0, order, step), order)
    # The fine factor is near 1. Holding it less 1 keeps the product's error to about one rounding.
    angles = 2 * np.pi / order * np.arange(step)
    fine = -2 * np.sin(angles / 2) ** 2 - 1j * np.sin(angles)

    def spread(table: Sequence[Array], entry: Callable[[Index], Index]) -> Value:
        """The entries for each position, with the two parts on a first axis, for one kernel."""
        return view(
            constant(table, dtype), [2, *shape], lambda at: [at[0], entry(power(*at[1:]) % order)]
        )

    base, turned = (spread([z.real, z.imag], lambda k: k // step) for z in (coarse, 1j * coarse))
    along, across = (spread([x, x], lambda k: k % step) for x in (fine.real, fine.imag))
    both = add(base, add(multiply(base, along), multiply(turned, across)))
    return Planes(take_one(both, 0, 0), take_one(both, 0, 1))


def _roots(powers: Array, order: int) -> Array:
    """Only the angle from the nearest axis is rounded, so the roots on the axes are exact."""
    quarters = (8 * (powers % order) + order) // (2 * order)
    angles = np.pi / (2 * order) * (4 * (powers % order) - quarters * order)
    roots: Array = np.array([1, -1j, -1, 1j])[quarters % 4] * np.exp(-1j * angles)
    return roots
