"""How generated code holds a value: as a scalar, a vector, two half vectors or a mask.

A vector that is wider than the device's is held as its two halves, since GCC would compare it lane
by lane and keep it in memory. A vector of booleans is held as the mask that a comparison left,
whose lanes are as wide as the compared ones, so that a selection of that width converts nothing.
"""

import math
from collections.abc import Sequence

import attrs

from treadle.ir import DType, NameSupply
from treadle.plugins.cfamily._dialect import SIGNED, Dialect, held_dtype
from treadle.plugins.cfamily._scalars import literal


@attrs.frozen
class Named:
    """A variable or a literal of the generated code.

    With `halves` or a `mask`, `text` is an expression that makes the plain form out of them.
    """

    text: str
    dtype: DType
    lanes: int = 1
    constant: float | None = None
    halves: "tuple[Named, Named] | None" = None
    mask: "Named | None" = None
    """For a vector of booleans, signed integers of any width that are 0 or -1."""
    single: "Named | None" = None
    """For a 16-bit float, a float32 that is known to equal it."""
    implied_by: str | None = None
    """For a bool scalar `a | b`, the text of `a`. If that holds, a check can skip `b`."""

    def declared_as(self, dtype: DType) -> "Named":
        """The same variable as another type that is declared in the same way."""
        if not self.halves:
            return Named(self.text, dtype, self.lanes)
        low, high = (half.declared_as(dtype) for half in self.halves)
        return Named(self.text, dtype, self.lanes, halves=(low, high))


class Variables:
    """The lines of a function so far, and the ways to move values between their forms."""

    def __init__(self, dialect: Dialect, names: NameSupply) -> None:
        self.dialect, self.names = dialect, names
        self.lines: list[str] = []
        self.depth = 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def bind(self, text: str, dtype: DType, lanes: int = 1) -> Named:
        name = self.names.fresh("v")
        self.line(f"{self.dialect.type(dtype, lanes)} {name} = {text};")
        return Named(name, dtype, lanes)

    def literal(self, value: float, dtype: DType) -> Named:
        return Named(literal(self.dialect, value, dtype), dtype, 1, value)

    def lane(self, value: Named, number: int) -> str:
        if value.lanes == 1:
            return value.text
        if value.dtype is DType.BOOL:
            return f"({self.lane(self.own_mask(value), number)} != 0)"
        if value.halves:
            which, place = divmod(number, value.lanes // 2)
            return self.lane(value.halves[which], place)
        return self.dialect.lane(value.text, number)

    def assemble(self, scalars: Sequence[str], dtype: DType) -> Named:
        lanes, held = len(scalars), held_dtype(dtype)
        if lanes == 1:
            return self.bind(scalars[0], dtype)
        if dtype is DType.BOOL:  # true is 1 in a scalar and -1 in a lane
            return self.flags(self.assemble([f"-({text})" for text in scalars], held))
        if self.is_too_wide(dtype, lanes):
            low, high = scalars[: lanes // 2], scalars[lanes // 2 :]
            return self.join(self.assemble(low, dtype), self.assemble(high, dtype))
        typed = [f"({self.dialect.scalar(held)})({text})" for text in scalars]
        return self.bind(self.dialect.assemble(held, typed), dtype, lanes)

    def permute(self, value: Named, choice: Sequence[int]) -> Named:
        if value.dtype is DType.BOOL and min(value.lanes, len(choice)) > 1:
            return self.flags(self.permute(self.own_mask(value), choice))
        return self.assemble([self.lane(value, number) for number in choice], value.dtype)

    def widen(self, value: Named, lanes: int) -> Named:
        """A scalar in every lane. A vector stays as it is."""
        if value.lanes == lanes:
            return value
        if value.dtype is DType.BOOL:
            return self.flags(self.widen(self.mask(value, 4), lanes))
        text = self.dialect.splat(held_dtype(value.dtype), lanes, value.text)
        return Named(text, value.dtype, lanes, value.constant, self._splat_halves(value, lanes))

    def _splat_halves(self, scalar: Named, lanes: int) -> tuple[Named, Named] | None:
        if not self.is_too_wide(scalar.dtype, lanes):
            return None
        half = self.widen(scalar, lanes // 2)
        return half, half

    def is_too_wide(self, dtype: DType, lanes: int) -> bool:
        limit = self.dialect.vector_bytes
        return lanes > self.dialect.most_lanes or dtype.itemsize * lanes > (limit or math.inf)

    def split(self, value: Named) -> tuple[Named, Named]:
        """The low and the high lanes. A scalar stands for both."""
        if value.lanes == 1:
            return value, value
        if value.dtype is DType.BOOL:
            low, high = self.split(self.own_mask(value))
            return self.flags(low), self.flags(high)
        if value.halves:
            return value.halves
        dtype, lanes = value.dtype, value.lanes
        low, high = (
            self.bind(self.dialect.half(value.text, held_dtype(dtype), lanes, k), dtype, lanes // 2)
            for k in range(2)
        )
        return low, high

    def join(self, low: Named, high: Named) -> Named:
        """The vector that has these halves."""
        if low.dtype is DType.BOOL:
            return self.flags(self.join(self.own_mask(low), self.own_mask(high)))
        lanes = 2 * low.lanes
        text = self.dialect.join(low.text, high.text, held_dtype(low.dtype), lanes)
        if self.is_too_wide(low.dtype, lanes):
            return Named(text, low.dtype, lanes, halves=(low, high))
        return attrs.evolve(self.bind(text, low.dtype, lanes), halves=(low, high))

    def resize(self, value: Named, dtype: DType, *, masks: bool = False) -> Named:
        """A vector of integers as another type of integer. With `masks`, each is 0 or -1."""
        source, lanes = value.dtype, value.lanes
        if self.is_too_wide(source, lanes) and dtype.itemsize < source.itemsize:
            (low, high), step = self.split(value), SIGNED[source.itemsize // 2]
            fits = not self.is_too_wide(source, lanes // 2)
            if fits and (pack := self.dialect.pack(source, lanes // 2, masks=masks)):
                value = self.bind(f"{pack}({low.text}, {high.text})", step, lanes)
            else:
                value = self.join(*(self.resize(half, step, masks=masks) for half in (low, high)))
            return value if step is dtype else self.resize(value, dtype, masks=masks)
        if self.is_too_wide(source, lanes) or self.is_too_wide(dtype, lanes):
            return self.join(*(self.resize(half, dtype) for half in self.split(value)))
        text = self.dialect.resize(value.text, value.dtype, dtype, value.lanes)
        return self.bind(text, dtype, value.lanes)

    def flags(self, mask: Named) -> Named:
        """The booleans that a mask stands for."""
        text = mask.text
        if mask.dtype is not DType.INT32:
            text = self.dialect.convert(text, DType.INT32, mask.lanes)
        return Named(text, DType.BOOL, mask.lanes, mask=mask)

    def own_mask(self, flags: Named) -> Named:
        return flags.mask or flags.declared_as(DType.INT32)

    def mask(self, flags: Named, size: int) -> Named:
        """The mask of some booleans, with `size` bytes in a lane."""
        if flags.lanes == 1:
            return Named(f"(-{flags.text})", SIGNED[size])
        own = self.own_mask(flags)
        return own if own.dtype.itemsize == size else self.resize(own, SIGNED[size], masks=True)

    def variable(self, value: Named, lanes: int) -> Named:
        """A copy of a value that `assign` may change."""
        if value.dtype is DType.BOOL and lanes > 1:
            size = min(4, (self.dialect.vector_bytes or 4 * lanes) // lanes)
            return self.flags(self.variable(self.mask(value, size), lanes))
        if self.is_too_wide(value.dtype, lanes):
            return self.join(*(self.variable(half, lanes // 2) for half in self.split(value)))
        return self.bind(self.widen(value, lanes).text, value.dtype, lanes)

    def assign(self, variable: Named, value: Named) -> None:
        if variable.mask:
            self.assign(variable.mask, self.mask(value, variable.mask.dtype.itemsize))
        elif variable.halves:
            for half, new in zip(variable.halves, self.split(value), strict=True):
                self.assign(half, new)
        else:
            self.line(f"{variable.text} = {self.widen(value, variable.lanes).text};")
