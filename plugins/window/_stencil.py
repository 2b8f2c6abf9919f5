"""The loops over the results of a sliding window, and over each one's taps."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import attrs

from treadle.ir import (
    DeviceClass,
    Index,
    Kernel,
    KernelBuilder,
    LoopKind,
    Node,
    Shape,
    State,
    Traits,
    below,
    ceil_div,
    interval,
    product,
    tile_size,
    unflatten,
)
from treadle.schedule import Group

_GROUP_RESULTS = 2048  # on a CPU: with a 3x3 window, a few microseconds
_THREADS = 256  # they share nothing, so this only has to fill a multiprocessor
_UNROLLED = 9  # taps; a larger window unrolls only its last axis, and only up to this many


@attrs.frozen
class Stencil:
    """`absorb(builder, state, result's indices, tap's indices)` gives the state after one tap."""

    group: Group
    node: Node
    window: Shape
    identity: State
    absorb: Callable[[KernelBuilder, State, Sequence[Index], Sequence[Index]], State]
    finish: Callable[[State], State]

    def kernel(self, traits: Traits) -> Kernel:
        builder, shape = KernelBuilder("window"), self.node.types[0].shape
        *outer, width = shape or (1,)
        rows, lanes = product(outer), tile_size(width, self.group.lanes(traits))
        if traits.device_class is DeviceClass.GPU:
            lanes = lanes if width % lanes == 0 else 1
            loops = _threads(builder, rows, width // lanes, min(_THREADS, traits.max_threads))
        else:
            loops = _chunks(builder, rows, ceil_div(width, lanes), _GROUP_RESULTS // lanes)
        states = [builder.private(part.dtype, (lanes,), "state") for part in self.identity]

        def store(lane: Index, state: State) -> None:
            for buffer, part in zip(states, list(map(builder.let, state)), strict=True):
                builder.store(buffer[lane], part)

        def load(lane: Index) -> State:
            return tuple(builder.load(buffer[lane]) for buffer in states)

        with (
            loops as (row, vector),
            builder.loop(lanes, LoopKind.VECTOR) as lane,
            builder.when(below(vector * lanes + lane, width)),
        ):
            at = (*unflatten(row, outer), vector * lanes + lane) if shape else ()
            store(lane, self.identity)
            with self._taps(builder) as tap:
                store(lane, self.absorb(builder, load(lane), at, tap))
            self.group.store_epilogue(builder, self.node, at, self.finish(load(lane)))
        return builder.finish()

    @contextlib.contextmanager
    def _taps(self, builder: KernelBuilder) -> Iterator[list[Index]]:
        def kind(axis: int) -> LoopKind:
            few = interval(product(self.window[axis:]))[1] <= _UNROLLED
            return LoopKind.UNROLL if few else LoopKind.SERIAL

        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(builder.loop(n, kind(k))) for k, n in enumerate(self.window)]


@contextlib.contextmanager
def _chunks(
    builder: KernelBuilder, rows: Index, vectors: Index, most: int
) -> Iterator[tuple[Index, Index]]:
    across = tile_size(vectors, most)
    down = tile_size(rows, most // across)
    top = builder.group(ceil_div(rows, down)) * down
    left = builder.group(ceil_div(vectors, across)) * across
    with (
        builder.loop(down, stop=rows - top) as i,
        builder.loop(across, stop=vectors - left) as j,
    ):
        yield top + i, left + j


@contextlib.contextmanager
def _threads(
    builder: KernelBuilder, rows: Index, vectors: Index, threads: int
) -> Iterator[tuple[Index, Index]]:
    item = builder.group(ceil_div(rows * vectors, threads)) * threads + builder.thread(threads)
    with builder.when(below(item, rows * vectors)):
        row, vector = unflatten(item, (rows, vectors))
        yield row, vector
