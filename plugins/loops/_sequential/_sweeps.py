"""Open the loops that visit each element of a shape, with one axis in vectors.

That axis is cut into stretches, so that no test lies in the busy loop. With four lanes and two
copies, 23 elements are two trips of two vectors, one vector, and three single elements:

    [....|....] [....|....]   [....]   . . .
"""

import contextlib
from collections.abc import Iterator, Sequence

import attrs

from treadle.ir import Index, LoopKind, Shape, below, interval, minimum, product
from treadle.plugins.loops._sequential._code import Code

_UNROLLED = 16  # trips in all, as in a product of 4 x 4 matrices. They then stay in registers.
_SHORT_AXIS = 4  # as of the coordinates of a point


@attrs.frozen
class Vectors:
    """The axis along which a nest runs in vectors, and how many of them a trip takes at most."""

    axis: int | None = None
    lanes: int = 1
    copies: int = 1


@attrs.frozen
class Stretch:
    """`trips` times `copies` vectors from `start` on. Any lanes from `end` on are masked."""

    start: Index
    trips: Index
    copies: int
    lanes: int
    most: int | None = None
    """A bound on `trips` that its formula does not show."""
    end: Index | None = None


@attrs.frozen
class Sweep:
    """The loops over one shape. They put their indices in `at`."""

    code: Code
    shape: Shape
    vectors: Vectors
    at: list[Index]

    def _kind(self, trips: Index, *, is_innermost: bool = False) -> LoopKind:
        size = product(self.shape)
        is_tiny = isinstance(size, int) and size <= _UNROLLED * min(self.vectors.lanes, 4)
        is_short = is_innermost and isinstance(trips, int) and trips <= _SHORT_AXIS
        return LoopKind.UNROLL if is_tiny or is_short else LoopKind.SERIAL

    @contextlib.contextmanager
    def loops(self, axes: Sequence[int]) -> Iterator[None]:
        """Open plain loops over these axes, except for that of the vectors."""
        with contextlib.ExitStack() as stack:
            for axis in axes:
                if axis != self.vectors.axis:
                    extent = self.shape[axis]
                    is_innermost = axis == len(self.shape) - 1 and self.vectors.axis is None
                    kind = self._kind(extent, is_innermost=is_innermost)
                    self.at[axis] = stack.enter_context(self.code.loop(extent, kind))
            yield

    def stretches(self, *, masks_tail: bool = False) -> list[Stretch]:
        """A masked store is slow on some processors, so the tail is usually single elements."""
        axis, lanes, copies = attrs.astuple(self.vectors)
        if axis is None:
            return [Stretch(0, 1, 1, 1)]
        extent = self.code.shortened(self.shape[axis])
        highest = interval(self.code.highest(extent))[1]
        found: list[Stretch] = []
        start: Index = 0
        previous = None
        for count, width in dict.fromkeys([(copies, lanes), (1, lanes), (1, 1)]):
            step = count * width
            if step > highest:
                continue
            if step == 1 and masks_tail and lanes > 1:
                found.append(Stretch(start, minimum(extent - start, 1), 1, lanes, 1, extent))
                break
            most = None if previous is None else previous // step - 1
            found.append(Stretch(start, extent // step - start // step, count, width, most))
            start, previous = extent // step * step, step
        return [stretch for stretch in found if stretch.trips != 0]

    @contextlib.contextmanager
    def lanes(self, stretch: Stretch) -> Iterator[tuple[Index, Index]]:
        """Open the loops over a stretch's trips and lanes. It gives the first element and lane."""
        code, kind = self.code, self._kind(stretch.trips)
        with (
            code.loop(stretch.trips, kind, stretch.most) as trip,
            code.builder.loop(stretch.lanes, LoopKind.VECTOR) as lane,
        ):
            first = code.index(stretch.start) + trip * (stretch.copies * stretch.lanes)
            inside = () if stretch.end is None else below(first + lane, code.index(stretch.end))
            with code.builder.when(inside):
                yield first, lane

    @contextlib.contextmanager
    def copies(self, stretch: Stretch, first: Index, lane: Index) -> Iterator[Index]:
        """Open the loop over the vectors of one trip, inside `lanes`."""
        with self.code.builder.loop(stretch.copies, LoopKind.UNROLL) as copy:
            if self.vectors.axis is not None:
                self.at[self.vectors.axis] = first + copy * stretch.lanes + lane
            yield copy

    def elements(self, axes: Sequence[int]) -> Iterator[None]:
        """Yields inside the loops over these axes, once for each stretch."""
        with self.loops(axes):
            if self.vectors.axis not in axes:
                yield
                return
            for stretch in self.stretches():
                with self.lanes(stretch) as start, self.copies(stretch, *start):
                    yield
