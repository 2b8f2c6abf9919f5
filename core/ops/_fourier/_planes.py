"""Complex arrays as two real ones, and tables of the roots of unity."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from treadle.ir import Array, DType, Index, Op, Value, Var
from treadle.ops._arithmetic import add, multiply, subtract
from treadle.ops._elementwise import constant, elementwise
from treadle.ops._views import view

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
        return _constant(_roots(np.asarray(power(*np.indices(shape))), order), dtype)
    step = math.isqrt(order) + 1

    def spread(table: Array, entry: Callable[[Index], Index]) -> Planes:
        def locate(at: tuple[Var, ...]) -> list[Index]:
            return [entry(power(*at) % order)]

        return _constant(table, dtype).map(lambda part: view(part, shape, locate))

    coarse = spread(_roots(np.arange(0, order, step), order), lambda k: k // step)
    # The fine factor is near 1. Holding it less 1 keeps the product's error to about one rounding.
    angles = 2 * np.pi / order * np.arange(step)
    fine = spread(-2 * np.sin(angles / 2) ** 2 - 1j * np.sin(angles), lambda k: k % step)
    return coarse.plus(coarse.times(fine))


def _roots(powers: Array, order: int) -> Array:
    """Only the angle from the nearest axis is rounded, so the roots on the axes are exact."""
    quarters = (8 * (powers % order) + order) // (2 * order)
    angles = np.pi / (2 * order) * (4 * (powers % order) - quarters * order)
    roots: Array = np.array([1, -1j, -1, 1j])[quarters % 4] * np.exp(-1j * angles)
    return roots


def _constant(numbers: Array, dtype: DType) -> Planes:
    return Planes(constant(numbers.real, dtype), constant(numbers.imag, dtype))
