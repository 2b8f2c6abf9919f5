"""Straight-line code for the transform of a few points, which is called a butterfly."""

import cmath
import math
from collections.abc import Sequence

import attrs

from treadle.ir import Expr, KernelBuilder, Op, Operand, apply

Point = tuple[Expr, Expr]
"""The real and the imaginary part of a number."""


@attrs.frozen
class Arithmetic:
    """Complex arithmetic that names each result, so that it may be used twice."""

    builder: KernelBuilder

    def _named(self, real: Expr, imag: Expr) -> Point:
        return self.builder.let(real), self.builder.let(imag)

    def add(self, a: Point, b: Point) -> Point:
        return self._named(a[0] + b[0], a[1] + b[1])

    def sum_and_difference(self, a: Point, b: Point) -> tuple[Point, Point]:
        return self.add(a, b), self._named(a[0] - b[0], a[1] - b[1])

    def turned_sum_and_difference(self, a: Point, b: Point) -> tuple[Point, Point]:
        """`a - 1j * b` and `a + 1j * b`."""
        return self._named(a[0] + b[1], a[1] - b[0]), self._named(a[0] - b[1], a[1] + b[0])

    def multiply(self, a: Point, real: Operand, imag: Operand) -> Point:
        return self._named(
            apply(Op.FMA, a[0], real, -(a[1] * imag)), apply(Op.FMA, a[1], real, a[0] * imag)
        )

    def add_multiple(self, total: Point | None, a: Point, factor: Operand) -> Point:
        """`total + a * factor`, for a real factor."""
        if total is None:
            return self._named(a[0] * factor, a[1] * factor)
        return self._named(*(apply(Op.FMA, x, factor, y) for x, y in zip(a, total, strict=True)))

    def butterfly(self, points: Sequence[Point]) -> list[Point]:
        """The transform of the points."""
        if len(points) % 2:
            return self._odd(points)
        return self._twice_odd(points) if len(points) % 4 else self._halved(points)

    def _halved(self, points: Sequence[Point]) -> list[Point]:
        """Join the transforms of the even and the odd points."""
        count, pairs = len(points), []
        halves = zip(self.butterfly(points[::2]), self.butterfly(points[1::2]), strict=True)
        for k, (even, odd) in enumerate(halves):
            if 4 * k == count:
                pairs.append(self.turned_sum_and_difference(even, odd))
                continue
            root = cmath.exp(-2j * math.pi * k / count)
            twiddled = self.multiply(odd, root.real, root.imag) if k else odd
            pairs.append(self.sum_and_difference(even, twiddled))
        return [pair[side] for side in (0, 1) for pair in pairs]

    def _twice_odd(self, points: Sequence[Point]) -> list[Point]:
        """Good's order of the points, which needs no twiddle factors between coprime lengths."""
        count, half = len(points), len(points) // 2
        pairs = [
            self.sum_and_difference(points[k], points[(k + half) % count])
            for k in range(0, count, 2)
        ]
        halves = [self._odd([pair[side] for pair in pairs]) for side in (0, 1)]
        return [halves[k % 2][k % half] for k in range(count)]

    def _odd(self, points: Sequence[Point]) -> list[Point]:
        """The definition, in which points `j` and `-j` share a cosine and a sine."""
        count, first = len(points), points[0]
        pairs = [self.sum_and_difference(points[j], points[-j]) for j in range(1, count // 2 + 1)]
        results = list(points)
        for total, _ in pairs:
            results[0] = self.add(results[0], total)
        for k in range(1, count // 2 + 1):
            cosines, sines = first, None
            for j, (total, difference) in enumerate(pairs, 1):
                angle = 2 * math.pi * ((j * k + count // 2) % count - count // 2) / count
                cosines = self.add_multiple(cosines, total, math.cos(angle))
                sines = self.add_multiple(sines, difference, math.sin(angle))
            assert sines is not None
            results[k], results[-k] = self.turned_sum_and_difference(cosines, sines)
        return results
