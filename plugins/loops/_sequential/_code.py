"""The statements of a sequential kernel so far, its memory, and the sizes that it binds itself.

A loop's counter, or a size from the data, becomes a variable of the kernel. A variable's extent
cannot depend on another, so `for j in range(i)` inside `for i in range(n)` is a loop over `n - 1`
that stops at `i`. Likewise an array of shape `(i,)` gets room for `n - 1` elements.

A size from the data starts with no limit. A requirement such as `size < n` gives it one, and that
keeps offsets such as `size * m` inside 64 bits.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs

from treadle.ir import (
    Access,
    Assert,
    BindIndex,
    Buffer,
    CheckIndex,
    DType,
    Expr,
    Failure,
    Holds,
    Index,
    IndexValue,
    KernelBuilder,
    Let,
    Literal,
    LoopKind,
    Mask,
    Requirement,
    Shape,
    Size,
    Space,
    Statement,
    StopIfFailed,
    Temp,
    Traits,
    Var,
    extreme,
    format_index,
    maximum,
    nonnegative,
    product,
    reindex,
    sizes_in,
    statements,
    stride,
    subexpressions,
    substitute,
    variables,
)
from treadle.plugins.loops._sequential._limits import UNBOUNDED, Limits, RefusalError, is_loose

_PRIVATE_BYTES = 512  # a larger array is scratch memory of the plan
_TOO_LARGE = Failure(
    "a size that the data decides is too large: the program's index arithmetic could pass 64 bits",
    "OverflowError",
)


@attrs.frozen
class Place:
    """A buffer, seen in a shape of the same size. A value fills the start of each axis."""

    buffer: Buffer
    shape: Shape

    def at(self, indices: Sequence[Index], mask: Mask = ()) -> Access:
        if self.shape != self.buffer.shape:
            indices = reindex(indices, self.shape, self.buffer.shape)
        return Access(self.buffer, tuple(indices), mask)


Home: TypeAlias = Place | Expr
"""Where a value lives. One with a single element, or with none, is a variable or a literal."""


class Code:
    def __init__(self, traits: Traits, limits: Limits) -> None:
        self.traits, self.limits = traits, limits
        self.builder = KernelBuilder("sequential")
        self.sizes: dict[Size, Index] = {}
        """The index that stands for each size, once something has needed it."""
        self.numbers: dict[Size, tuple[Expr, Index]] = {}
        """The value of each size that is not a `For` loop's counter, and an extent above it."""
        self.trips: Index = 1
        """How often the current block can run."""
        self.steps: Index = 0
        self._stopping: set[Statement] = set()

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Statement]]:
        """Collect statements apart. The list is filled at the end."""
        outer = self.builder, self.sizes, self.numbers, self.trips
        self.builder, self.sizes, self.numbers = KernelBuilder(), {**self.sizes}, {**self.numbers}
        collected: list[Statement] = []
        yield collected
        collected += self.builder.finish().body
        self.builder, self.sizes, self.numbers, self.trips = outer

    def variable(self, value: Expr) -> Temp:
        self.builder.emit(Let(temp := Temp(value.dtype, value.lanes), value))
        return temp

    def bind(self, needed: Iterable[Size]) -> None:
        """Give these sizes their indices, if they are the kernel's own and have none yet."""
        wanted = set(needed) - self.sizes.keys()
        for size, (value, extent) in self.numbers.items():
            if size in wanted:
                self._bind(size, value, extent, _TOO_LARGE)

    def _bind(self, size: Size, value: Expr, extent: Index, failure: Failure) -> None:
        self.builder.emit(BindIndex(var := Var(extent), value, failure))
        self.sizes[size] = var + 0

    def index(self, index: Index) -> Index:
        """An index of the graph as one of the kernel."""
        self.bind(sizes_in(index))
        return substitute(index, self.sizes)

    def _highest(self, index: Index) -> Index | None:
        unbound = {size: Var(extent) + 0 for size, (_, extent) in self.numbers.items()}
        return extreme(substitute(index, unbound | self.sizes), True)

    def highest(self, index: Index) -> Index:
        """A bound on an index of the graph, in the sizes that the kernel is given."""
        if (bound := self._highest(index)) is None:
            raise RefusalError(f"no limit is known for the extent {format_index(index)}")
        return bound

    @contextlib.contextmanager
    def loop(self, extent: Index, kind: LoopKind = LoopKind.SERIAL) -> Iterator[Index]:
        """Open a loop over an extent of the graph. No size may be bound inside."""
        stop = self.index(extent)
        with self.builder.loop(self.highest(extent), kind, stop if variables(stop) else None) as i:
            yield i

    def capacity(self, shape: Shape) -> Shape:
        """A shape that has room for this one in every trip."""
        bounds = [self.highest(extent) for extent in shape]
        if any(is_loose(bound) for bound in bounds):
            raise RefusalError("it stores an array whose length has no known limit")
        return tuple(b if b == e else maximum(b, 0) for b, e in zip(bounds, shape, strict=True))

    def allocate(self, dtype: DType, shape: Shape) -> Place:
        room = self.capacity(shape)
        nbytes = product(room) * dtype.itemsize
        is_private = isinstance(nbytes, int) and nbytes <= _PRIVATE_BYTES
        return Place(Buffer(dtype, room, Space.PRIVATE if is_private else Space.GLOBAL, "t"), room)

    def count(self, name: str, shape: Shape, *, is_product: bool = False) -> None:
        """Count the work of an op over this shape, and refuse it if it is too much."""
        most = product(map(self.highest, shape))
        self.limits.check_op(name, shape, most, is_product=is_product)
        self.steps += self.trips * most

    def stop_unless(self, condition: Expr, failure: Failure) -> None:
        """Fail the call and end the kernel. While all is well, that costs only the test."""
        self._stopping.add(failing := Assert(Literal(False, DType.BOOL), failure))
        with self.builder.when(~condition):
            self.builder.emit(failing, StopIfFailed())

    def goes_on_after_failing(self, block: Sequence[Statement]) -> bool:
        checks = (s for s in statements(block) if isinstance(s, Assert | CheckIndex))
        return not self._stopping.issuperset(checks)

    def require(self, requirements: Sequence[Requirement]) -> None:
        """Test the requirements of a stage, and learn limits from them."""
        # One limit may give another, as with `start <= end` and `end <= n`.
        while any(map(self._learn_limit, requirements)):
            pass
        for requirement in requirements:
            if not nonnegative(index := self.index(requirement.index)):
                self.stop_unless(Holds((index,)), requirement.failure)

    def _learn_limit(self, requirement: Requirement) -> bool:
        """Bind a size again with a closer limit, past which the requirement is sure to fail."""
        for size in subexpressions(requirement.index):
            if not isinstance(size, Size) or size not in (*self.sizes, *self.numbers):
                continue
            moving = Var(UNBOUNDED)
            slope = stride(substitute(requirement.index, {size: moving}), moving)
            if not (isinstance(slope, int) and slope < 0 and is_loose(self.highest(size))):
                continue
            room = self._highest(substitute(requirement.index, {size: 0}))
            if room is not None and not is_loose(room):
                is_bound = size in self.sizes
                value = IndexValue(self.sizes[size]) if is_bound else self.numbers[size][0]
                self._bind(size, value, room // -slope + 1, requirement.failure)
                return True
        return False
