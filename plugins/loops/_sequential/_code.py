"""The statements of a sequential kernel so far, its memory, and the sizes that it binds itself.

A loop's counter, or a size from the data, becomes a variable of the kernel. A variable's extent
cannot depend on another, so `for j in range(i)` inside `for i in range(n)` is a loop over `n - 1`
that stops at `i`. Likewise an array of shape `(i,)` gets room for `n - 1` elements.

A size from the data starts with no limit. A requirement such as `size < n` gives it one, and that
keeps offsets such as `size * m` inside 64 bits.
"""

import contextlib
import math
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
    Let,
    Literal,
    Loop,
    LoopKind,
    Mask,
    Op,
    Requirement,
    Shape,
    Size,
    Space,
    Statement,
    StopIfFailed,
    Temp,
    Traits,
    Var,
    apply,
    below,
    count_divisions,
    extreme,
    format_index,
    format_shape,
    interval,
    maximum,
    nonnegative,
    product,
    reindex,
    sizes_in,
    statements,
    stride,
    subexpressions,
    substitute,
    terms,
    variables,
)
from treadle.plugins.loops._sequential._broadcasts import without_empty_case
from treadle.plugins.loops._sequential._indexing import IndexingBuilder
from treadle.plugins.loops._sequential._limits import (
    GRID_STEPS,
    PRODUCT_STEPS,
    UNBOUNDED,
    Limits,
    RefusalError,
    is_loose,
    without_vast_limits,
)

_CPU_PRIVATE_BYTES, _GPU_PRIVATE_BYTES = 4096, 512  # a larger array is scratch memory of the plan
# Guesses at an extent that the data decides, such as a sparse row's, and at one of an argument.
_USUAL_FROM_DATA, _USUAL_ARGUMENT = 12, 1000
_MOST_DIVISIONS = 8  # or half as many minima, as in the length of a slice between two numbers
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


@attrs.frozen
class Counted:
    """A `Loop` that has become a `For`, with guesses at its trips and at the steps in each."""

    node: Loop
    state: tuple[Home, ...]
    trips: int
    steps: int
    most_steps: Index
    """A bound on the steps in one trip."""


class Code:
    def __init__(self, traits: Traits, limits: Limits) -> None:
        self.traits, self.limits = traits, limits
        self.builder = IndexingBuilder({}, {})
        self.sizes: dict[Size, Index] = {}
        """The index that stands for each size, once something has needed it."""
        self.numbers: dict[Size, tuple[Expr, Index]] = {}
        """The value of each size that is not a `For` loop's counter, and an extent above it."""
        self.tested: set[Index] = set()
        """The requirements that are known to hold in the current block."""
        self.usual: dict[Size, int] = {}
        """The value of each counter halfway through its loop."""
        self.most_steps: Index = 0
        self.usual_steps = 0
        self.counted: dict[Var, Counted] = {}
        self.ceilings: dict[Expr, Index] = {}
        """Bounds on variables that count, in the sizes that the kernel is given."""
        self.tables: list[Statement] = []
        """The stores that fill constant arrays, which come before all else."""
        self._stopping: set[Statement] = set()

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Statement]]:
        """Collect statements apart. The list is filled at the end."""
        outer = self.builder, self.sizes, self.numbers, self.tested
        self.builder = IndexingBuilder(self.builder.known, {**self.builder.checked})
        self.sizes, self.numbers, self.tested = {**self.sizes}, {**self.numbers}, {*self.tested}
        collected: list[Statement] = []
        yield collected
        collected += self.builder.block
        self.builder, self.sizes, self.numbers, self.tested = outer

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

    def shortened(self, extent: Index) -> Index:
        """The extent, or a size in its place if proofs about its formula would take long."""
        if count_divisions((extent,)) <= _MOST_DIVISIONS and without_empty_case(extent) == extent:
            return extent
        size, value = Size("length"), IndexValue(self.index(extent))
        self._bind(size, apply(Op.MAX, value, 0), maximum(self.highest(extent), 0) + 1, _TOO_LARGE)
        return size

    def number(self, index: Index) -> Expr | None:
        """An index that is one size plus a little, with no test that would make that size one."""
        offset = dict(terms(index)).get((), 0)
        size = index - offset
        if not isinstance(size, Size) or size in self.sizes or size not in self.numbers:
            return None
        if offset and (size not in self.usual or is_loose(offset)):  # only a counter stays small
            return None
        return self.builder.let(self.numbers[size][0] + offset)

    def check_index(self, value: Expr, extent: Index, failure: Failure | None) -> Size:
        """A size for one integer from the data. All that follows in the block shares its test."""
        builder, length = self.builder, self.index(extent)
        if (value, length) not in builder.checked:
            self.sizes[size := Size("place")] = builder.index(value, length, failure=failure)
            builder.checked[value, length] = size
            with builder.when(below(length, 1)):  # a bad index binds zero, which is outside too
                builder.emit(StopIfFailed())
        return builder.checked[value, length]

    def _highest(self, index: Index) -> Index | None:
        unbound = {size: Var(extent) + 0 for size, (_, extent) in self.numbers.items()}
        own = substitute(index, unbound | self.sizes)
        if (bound := extreme(own, True)) is None:
            bound = extreme(without_empty_case(own), True)
        return None if bound is None else without_vast_limits(bound)

    def highest(self, index: Index) -> Index:
        """A bound on an index of the graph, in the sizes that the kernel is given."""
        if (bound := self._highest(index)) is None:
            raise RefusalError(f"no limit is known for the extent {format_index(index)}")
        return bound

    def guess(self, extent: Index) -> int:
        """What an extent of the graph is likely to be."""
        unknown = sizes_in(extent) - self.usual.keys()
        usual = substitute(extent, self.usual)
        if unknown:
            is_from_data = any(size in self.numbers or size in self.sizes for size in unknown)
            usual = _USUAL_FROM_DATA if is_from_data else _USUAL_ARGUMENT
        assert isinstance(usual, int)
        highest = self._highest(extent)
        return max(int(min(usual, usual if highest is None else interval(highest)[1])), 1)

    @contextlib.contextmanager
    def loop(
        self, extent: Index, kind: LoopKind = LoopKind.SERIAL, most: int | None = None
    ) -> Iterator[Index]:
        """Open a loop over an extent of the graph. No size may be bound inside."""
        stop, highest = self.index(extent), self.highest(extent) if most is None else most
        with self.builder.loop(*((highest, kind, stop) if variables(stop) else (stop, kind))) as i:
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
        most = _GPU_PRIVATE_BYTES if self.limits.on_gpu else _CPU_PRIVATE_BYTES
        is_private = isinstance(nbytes, int) and nbytes <= most
        return Place(Buffer(dtype, room, Space.PRIVATE if is_private else Space.GLOBAL, "t"), room)

    def count(self, name: str, shape: Shape, *, is_product: bool = False) -> None:
        """Count the work of an op over this shape, and refuse it if it is too much."""
        limits, most = self.limits, product(map(self.highest, shape))
        usual = math.prod(map(self.guess, shape))
        self.most_steps += most
        self.usual_steps += usual
        # Only where many launches are saved is a guess good enough.
        steps = usual if limits.region and not limits.on_gpu else interval(most)[1]
        if is_product and steps > PRODUCT_STEPS:
            raise RefusalError(f"its product over {format_shape(shape)} needs a kernel of its own")
        if steps > limits.threaded_steps:
            limits.needs_threads(f"its {name} over {format_shape(shape)} may be worth threads")

    def count_stored(self, name: str, shape: Shape) -> None:
        """`count` for an op that stores an element in each step."""
        self.count(name, shape)
        is_grid = sum(extent != 1 for extent in shape) > 1
        if is_grid and isinstance(size := product(shape), int) and size > GRID_STEPS:
            self.limits.needs_threads(f"its {name} over {format_shape(shape)} repays a launch")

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
        requirements = [one for one in requirements if one.index not in self.tested]
        self.tested.update(one.index for one in requirements)
        # One limit may give another, as with `start <= end` and `end <= n`.
        while any(map(self._learn_limit, requirements)):
            pass
        tests = [(self.index(one.index), one.failure) for one in requirements]
        tests = [(index, failure) for index, failure in tests if not nonnegative(index)]
        while tests:
            index, failure = tests.pop(0)
            room = index + tests[0][0] if tests and tests[0][1] == failure else None
            if room is None or variables(room):
                self.stop_unless(Holds((index,)), failure)
            else:  # both ends of a range, which is one comparison
                self.builder.emit(BindIndex(Var(room + 1), IndexValue(index), failure))
                del tests[0]

    def _learn_limit(self, requirement: Requirement) -> bool:
        """Bind a size again with a closer limit, past which the requirement is sure to fail."""
        if count_divisions((requirement.index,)) > _MOST_DIVISIONS:
            return False
        for size in dict.fromkeys(subexpressions(requirement.index)):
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
