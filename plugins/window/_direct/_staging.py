"""Copy a box of an operand to private memory: widened, padded, and split into phases."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from treadle.ir import (
    NEVER,
    Access,
    Buffer,
    DType,
    Expr,
    Holds,
    Index,
    KernelBuilder,
    Load,
    LoopKind,
    Mask,
    Op,
    Value,
    Var,
    apply,
    ceil_div,
    simplify_mask,
    specialise,
    stride,
)
from treadle.plugins.window._direct._axes import BATCH, GROUP, Axis
from treadle.schedule import Element, Elements, Group, vector_loop

UNROLL = LoopKind.UNROLL
_SHUFFLED_STRIDE = 4
_SPELLED_OUT = 5  # vectors in a row


@contextlib.contextmanager
def loops(
    builder: KernelBuilder, extents: Iterable[Index], stops: Iterable[Index | None] = ()
) -> Iterator[list[Index]]:
    """Open a loop for each extent, the first one outermost."""
    limits = iter(stops)
    with contextlib.ExitStack() as nest:
        yield [nest.enter_context(builder.loop(n, stop=next(limits, None))) for n in extents]


def by_place(axes: Sequence[Axis], indices: Iterable[Index]) -> list[Index]:
    """Indices that follow a kernel's order of axes, in the order (batch, group, *space)."""
    placed = dict(zip((axis.place for axis in axes), indices, strict=True))
    return [placed[place] for place in range(len(axes))]


@attrs.frozen
class Images:
    """An operand `[n, c, *space]`, whose channels fall into groups of `depth`."""

    group: Group
    value: Value
    depth: int

    @property
    def dtype(self) -> DType:
        """What it is widened to. The low bits of a sum of integers are the same at any width."""
        dtype = self.value.dtype
        return DType.INT32 if dtype.kind in "iu" and dtype.itemsize < 4 else dtype.accumulator

    def is_contiguous(self, place: int) -> bool:
        """Whether neighbours along one of (batch, group, *space) are neighbours in memory."""
        domain = self.group.domain_of((self.value,))
        var, offsets = domain.dimensions[place], self.group.offsets(domain)
        is_spaced = place == GROUP and self.depth > 1
        return not is_spaced and all(stride(offset, var) in (0, 1) for offset in offsets)

    def read(self, builder: KernelBuilder, at: Sequence[Index], channel: Index, mask: Mask) -> Expr:
        """The widened element at (batch, group, *space), or zero where the mask fails."""
        indices = (at[BATCH], at[GROUP] * self.depth + channel, *at[2:])
        element = Elements(builder, self.group.sources).get(self.value, indices, mask)
        loaded = Element(self.value, tuple(map(Var, self.value.shape))).skip_views().value
        if mask and loaded not in self.group.sources:  # only a masked load is zero by itself
            element = apply(Op.SELECT, Holds(mask), element, 0)
        return element.cast(self.dtype)


def box_shape(axes: Sequence[Axis], lanes: int) -> tuple[int, ...]:
    """For one channel: the phases, and then the sides. The last side is whole vectors."""
    *sides, width = (axis.tile + axis.halo for axis in axes)
    return (*(axis.staged_phases for axis in axes), *sides, ceil_div(width, lanes) * lanes)


def box_size(axes: Sequence[Axis], lanes: int) -> int:
    return math.prod(box_shape(axes, lanes))


def in_box(
    axes: Sequence[Axis], positions: Iterable[Index], phases: Iterable[Index], taps: Iterable[Index]
) -> tuple[Index, ...]:
    """Where positions of a box find their element for some taps of a block."""
    rows, places = zip(*map(Axis.staged, axes, positions, phases, taps), strict=True)
    return (*rows, *places)


def stage(
    builder: KernelBuilder,
    images: Images,
    box: Buffer,
    axes: Sequence[Axis],
    lanes: int,
    start: tuple[Sequence[Index], Sequence[Index], Index],
) -> None:
    """Fill as much of `box` as is read. `start` is its first positions, taps and channel."""
    origins, first_taps, first_channel = start
    rank, channels = len(axes), box.shape[0]
    *height, width = (a.steps(at) * a.step + a.halo for a, at in zip(axes, origins, strict=True))
    *corner, left_edge = map(Axis.corner, axes, origins, first_taps)
    # Channels that share cache lines are copied together, a row of each.
    is_interleaved = attrs.evolve(images, depth=1).is_contiguous(GROUP)
    before, within = (1, channels) if is_interleaved else (channels, 1)
    left = images.depth - first_channel
    with (
        builder.loop(before, stop=None if before == 1 else left) as outer_channel,
        loops(builder, box.shape[rank + 1 : -1], height) as places,
        loops(builder, box.shape[1:rank]) as phases,
        builder.loop(within, stop=None if within == 1 else left) as inner_channel,
    ):
        channel, vectors = outer_channel + inner_channel, ceil_div(width, lanes)
        steps = zip(axes, corner, places, phases, strict=False)
        row = [first + place * axis.stride + phase for axis, first, place, phase in steps]

        def read(element: Index, mask: Mask) -> Expr:
            at = by_place(axes, (*row, element))
            return images.read(builder, at, first_channel + channel, mask)

        def target(phase: Index, place: Index) -> Access:
            return box[channel, *phases, phase, *places, place]

        for is_inside in _either_way(builder, sum(map(Axis.inside, axes, row), ())):
            if is_inside:
                copier = _RowCopier(builder, axes[-1], lanes, images, read, target)
                copier.copy(left_edge, ceil_div(box.shape[-1], lanes), vectors)
                continue
            with (
                builder.loop(box.shape[rank]) as phase,
                vector_loop(builder, box.shape[-1], lanes, stop=vectors * lanes) as place,
            ):
                builder.store(target(phase, place), 0)


def _either_way(builder: KernelBuilder, mask: Mask) -> Iterator[bool]:
    """Open a block for when the mask holds, and then one for when it does not, if each can be."""
    mask = simplify_mask(mask)
    if mask != NEVER:
        with builder.when(mask):
            yield True
    if mask:
        with builder.when(() if mask == NEVER else ~Holds(mask)):
            yield False


@attrs.frozen
class _RowCopier:
    """Copies along the lanes. Only the vectors that reach past an end of the row need a mask."""

    builder: KernelBuilder
    axis: Axis
    lanes: int
    images: Images
    read: Callable[[Index, Mask], Expr]  # takes an element of the row
    target: Callable[[Index, Index], Access]  # takes a phase and a place

    def copy(self, first: Index, most: Index, count: Index) -> None:
        """Fill `count` vectors of each phase, which is at most `most`, from element `first` on."""
        is_short = isinstance(first, int) and isinstance(count, int) and count <= _SPELLED_OUT
        with contextlib.ExitStack() as nest:
            if is_short:  # its masks are then constants
                vectors: Iterable[Index] = range(specialise(count))
            else:
                vectors = [nest.enter_context(self.builder.loop(most, stop=count))]
            for vector in vectors:
                start, span = vector * self.lanes, self.lanes * self.axis.stride
                element = first + start * self.axis.stride
                whole = self.axis.inside(element) + self.axis.inside(element + span - 1)
                for is_whole in _either_way(self.builder, whole):
                    self._copy_vectors(element, start, is_masked=not is_whole)

    def _copy_vectors(self, first: Index, place: Index, *, is_masked: bool) -> None:
        builder, axis, lanes = self.builder, self.axis, self.lanes

        def read(step: Index) -> Expr:
            return self.read(first + step, axis.inside(first + step) if is_masked else ())

        # The phases of a short stride are shuffled out of whole vectors.
        is_shuffled = 1 < axis.stride <= _SHUFFLED_STRIDE and self.images.is_contiguous(axis.place)
        line = builder.private(self.images.dtype, (axis.stride * lanes,), "line")
        if is_shuffled:
            with vector_loop(builder, line.size, lanes, UNROLL) as step:
                builder.store(line[step], read(step))
        with (
            builder.loop(axis.staged_phases, UNROLL if is_shuffled else LoopKind.SERIAL) as phase,
            builder.loop(lanes, LoopKind.VECTOR) as lane,
        ):
            step = lane * axis.stride + phase
            value = Load(line[step]) if is_shuffled else read(step)
            builder.store(self.target(phase, place + lane), value)
