"""A transform in place, as one pass of butterflies for each factor of its length.

This is decimation in time. The points start in digit-reversed order. A pass of radix `r` joins each
`r` neighbouring transforms of length `span` into one, so the last pass leaves the natural order.
"""

import math
from collections.abc import Callable

import attrs

from treadle.ir import (
    Access,
    Buffer,
    DType,
    Expr,
    Index,
    IndexValue,
    Kernel,
    KernelBuilder,
    Literal,
    Mask,
    Traits,
)
from treadle.plugins.matmul._fourier._butterflies import Arithmetic, Point

_TAYLOR_TERMS = 19
_LARGEST_UNROLLED = 10  # the points of a larger butterfly do not fit in registers

Reader = Callable[[Index], Point]
Writer = Callable[[Index, Point], None]


@attrs.frozen
class Points:
    """Points in memory. `locate` takes the number of one, and 0 or 1 for its part."""

    builder: KernelBuilder
    locate: Callable[[Index, int], Access]

    def read(self, number: Index) -> Point:
        return self.builder.load(self.locate(number, 0)), self.builder.load(self.locate(number, 1))

    def read_part(self, number: Index, part: int, mask: Mask) -> Expr:
        return self.builder.load(attrs.evolve(self.locate(number, part), mask=mask))

    def write(self, number: Index, point: Point) -> None:
        for part, value in enumerate(point):
            self.builder.store(self.locate(number, part), value)


def _radices(length: int) -> list[int]:
    """Few factors that each suit a butterfly. The largest is first, where it needs no twiddles."""
    twos = (length & -length).bit_length() - 1
    radices, rest, factor = [], length >> twos, 3
    while rest > 1:
        if rest % factor == 0:
            radices.append(factor)
            rest //= factor
        else:
            factor += 2
    for position, radix in enumerate(radices):
        if twos % 3 and 2 * radix <= _LARGEST_UNROLLED:
            radices[position], twos = 2 * radix, twos - 1
    passes = math.ceil(twos / 3)
    radices += [2 ** ((twos + k) // passes) for k in range(passes)]
    return sorted(radices, reverse=True)


def roots_kernel(roots: Buffer, traits: Traits) -> Kernel:
    """Fill `roots[k]` with the two parts of `exp(-2j * pi * k / length)`.

    The angle is taken from the nearest axis, so that it is small when it is rounded.
    """
    builder, length = KernelBuilder("roots"), roots.shape[0]
    assert isinstance(length, int)
    wide = DType.FLOAT64 if traits.has(DType.FLOAT64) else DType.FLOAT32
    with builder.loop(length) as k:
        quarters = (8 * k + length) // (2 * length)
        angle = builder.let(
            IndexValue(4 * k - quarters * length).cast(wide) * (math.pi / 2 / length)
        )
        cosine, sine = map(builder.let, _cosine_and_sine(angle))
        # The cosine and the sine of the quarter turns, each of which is -1, 0 or 1.
        across, up = (
            builder.let(IndexValue((turns + 1) % 2 * (1 - turns % 4)).cast(wide))
            for turns in (quarters, quarters + 3)
        )
        builder.store(roots[k, 0], (across * cosine - up * sine).cast(roots.dtype))
        builder.store(roots[k, 1], (-(up * cosine + across * sine)).cast(roots.dtype))
    return builder.finish()


def _cosine_and_sine(angle: Expr) -> Point:
    """Taylor's series. Up to an eighth of a turn it is within an ulp, and quick to compile."""

    def tail(first: int) -> Expr:
        total: Expr = Literal(0, angle.dtype)
        for power in reversed(range(first, _TAYLOR_TERMS, 2)):
            total = (total + (-1) ** (power // 2) / math.factorial(power)) * (angle * angle)
        return total

    return 1 + tail(2), angle + angle * tail(3)


@attrs.frozen
class Pass:
    """`blocks * span` butterflies of `radix` points each, which lie `span` apart."""

    blocks: int
    radix: int
    span: int
    roots: Buffer

    def position(self, block: Index, point: Index, offset: Index) -> Index:
        return (block * self.radix + point) * self.span + offset

    def butterfly(
        self,
        builder: KernelBuilder,
        read: Reader,
        write: Writer,
        offset: Index,
        lane: Index = 0,
        lanes: int = 1,
    ) -> None:
        """The butterfly at an offset in its block. It reads all its points before it writes one."""
        arithmetic = Arithmetic(builder)

        def twiddled(point: Index) -> Point:
            if (power := point * offset * self.blocks) == 0:
                return read(point)
            twiddle = [builder.load(self.roots[power, part]) for part in (0, 1)]
            return arithmetic.multiply(read(point), *twiddle)

        def room(count: int) -> Points:
            buffer = builder.private(self.roots.dtype, (count, 2, lanes))
            return Points(builder, lambda number, part: buffer[number, part, lane])

        if self.radix > _LARGEST_UNROLLED:
            self._looped(arithmetic, twiddled, write, room(self.radix), room(2))
            return
        for point, result in enumerate(arithmetic.butterfly([*map(twiddled, range(self.radix))])):
            write(point, result)

    def _looped(
        self, arithmetic: Arithmetic, read: Reader, write: Writer, pairs: Points, totals: Points
    ) -> None:
        """The butterfly of an odd radix that `Arithmetic` gives, with loops."""
        builder, radix, half = arithmetic.builder, self.radix, self.radix // 2
        first, zero = read(0), Literal(0, self.roots.dtype)
        totals.write(0, first)
        with builder.loop(half) as j:
            total, difference = arithmetic.sum_and_difference(read(j + 1), read(radix - 1 - j))
            pairs.write(2 * j, total)
            pairs.write(2 * j + 1, difference)
            totals.write(0, arithmetic.add(totals.read(0), total))
        write(0, totals.read(0))
        with builder.loop(half) as k:
            totals.write(0, first)
            totals.write(1, (zero, zero))
            with builder.loop(half) as j:
                power = (j + 1) * (k + 1) % radix * self.blocks * self.span
                for part in (0, 1):
                    term, factor = pairs.read(2 * j + part), builder.load(self.roots[power, part])
                    totals.write(part, arithmetic.add_multiple(totals.read(part), term, factor))
            # The roots hold minus the sines, which exchanges the two results.
            upper, lower = arithmetic.turned_sum_and_difference(totals.read(0), totals.read(1))
            write(k + 1, lower)
            write(radix - 1 - k, upper)


def passes_of(length: int, roots: Buffer) -> list[Pass]:
    radices = _radices(length) or [1]
    return [
        Pass(math.prod(radices[k + 1 :]), radix, math.prod(radices[:k]), roots)
        for k, radix in enumerate(radices)
    ]
