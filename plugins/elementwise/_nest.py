"""The loop nest of a kernel that computes each element of a domain, and stores it itself."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs

from treadle.ir import (
    DeviceClass,
    Index,
    KernelBuilder,
    LoopKind,
    Mask,
    Traits,
    Var,
    below,
    ceil_div,
    minimum,
    nonnegative,
    product,
    stride,
    tile_size,
    unflatten,
)
from treadle.schedule import Domain, Group

THREADED = 8192
"""Elements. A stencil over fewer takes about 3 microseconds, and a second thread costs over one."""
CHUNK = 8192
"""The most elements of one row in a CPU group."""

_GROUP = 2048  # elements in a CPU group: few enough to share an array evenly between threads
_ROWS = 8  # in a CPU group, if their length is not known
_THREADS = 256
_FEW_COLUMNS = 3  # too few for a vector, so that lanes run down the rows instead


class Span(NamedTuple):
    """The part of an axis that one group takes: at most `tile` positions, from `start` on."""

    start: Index
    tile: Index
    extent: Index


@attrs.frozen
class Nest:
    """Opens the groups, threads and loops of a kernel."""

    builder: KernelBuilder
    group: Group
    traits: Traits
    may_repeat: bool = False
    """Whether the kernel reads nothing that it writes, so that it may store an element twice."""
    in_vectors: bool = True
    in_groups: bool = True
    may_turn: bool = True
    """Whether lanes may run down the rows if there are few columns."""

    @property
    def on_gpu(self) -> bool:
        return self.traits.device_class is DeviceClass.GPU

    @contextlib.contextmanager
    def each_element(
        self,
        domain: Domain,
        indices: Sequence[Index],
        guard: Callable[[Sequence[Index]], Mask] = lambda _: (),
    ) -> Iterator[tuple[Index, ...]]:
        """Open the nest, and give the position in the domain, where its `guard` holds.

        `indices` are the offsets and conditions of the stores. Each run of axes keeps a variable of
        its own, so that neither those nor the loads need a division.
        """
        indices = [*indices, *self.group.offsets(domain)]
        indices += [condition for element in domain.elements for condition in element.mask]
        runs = [[var.extent for var in run] for run in runs_of(domain.dimensions, indices)] or [[]]
        with self.over(self.spans([product(run) for run in runs])) as (places, inside):
            moving = [i for at, run in zip(places, runs, strict=True) for i in unflatten(at, run)]
            at = tuple(0 if var.extent == 1 else moving.pop(0) for var in domain.dimensions)
            # One guard, since the vectoriser makes two copies of what each holds.
            with self.builder.when(inside + guard(at)):
                yield at

    @contextlib.contextmanager
    def over(self, spans: Sequence[Span]) -> Iterator[tuple[list[Index], Mask]]:
        """Give a position in each span, and the mask of the lanes that lie inside their axis."""
        spans = spans or [Span(0, 1, 1)]
        order = list(range(len(spans)))
        is_narrow = len(spans) > 1 and nonnegative(_FEW_COLUMNS - spans[-1].extent)
        if is_narrow and self.may_turn and not self.on_gpu:
            order[-2:] = order[-1], order[-2]
        *outer, last = order
        with contextlib.ExitStack() as nest:
            places = {k: nest.enter_context(self.axis(spans[k])) for k in outer}
            places[last] = nest.enter_context(self.columns(spans[last]))
            yield [places[k] for k in sorted(places)], below(places[last], spans[last].extent)

    def spans(self, extents: Sequence[Index], *, whole_rows: bool = False) -> list[Span]:
        """Share the axes between groups. With `whole_rows`, the last one is not cut."""
        spans = []
        for axis, (extent, tile) in enumerate(zip(extents, self._tiles(extents), strict=True)):
            if not self.in_groups or (whole_rows and axis == len(extents) - 1):
                spans.append(Span(0, extent, extent))
            else:
                spans.append(Span(self.builder.group(ceil_div(extent, tile)) * tile, tile, extent))
        return spans

    def _tiles(self, extents: Sequence[Index]) -> list[Index]:
        """The sides of one group's work, with the last axes as long as they can be."""
        if not self.on_gpu and isinstance(total := product(extents), int) and total <= THREADED:
            return list(extents)
        tiles: list[Index] = []
        room = min(_THREADS, self.traits.max_threads) if self.on_gpu else _GROUP
        for extent in reversed(extents):
            if self.on_gpu:
                side = tile_size(extent, room)
            elif not isinstance(extent, int):
                side = room if tiles else CHUNK
            elif not tiles and len(extents) > 1 and extent <= CHUNK:
                side = extent
            else:
                side = min(extent, room)
            is_open_row = not (self.on_gpu or tiles or isinstance(extent, int))
            if not tiles and side <= _FEW_COLUMNS:  # the rows of a group must fill whole vectors
                room //= tile_size(side, room)
            else:
                room = _ROWS if is_open_row else max(1, room // side)
            tiles.insert(0, side)
        return tiles

    @contextlib.contextmanager
    def axis(self, span: Span) -> Iterator[Index]:
        """The positions of a span, in threads on a GPU and in a loop on a CPU."""
        builder, (start, tile, extent) = self.builder, span
        with contextlib.ExitStack() as nest:
            if self.on_gpu:
                assert isinstance(tile, int)
                step = builder.thread(tile)
            else:
                step = nest.enter_context(builder.loop(tile, stop=extent - start))
            with builder.when(below(start + step, extent)):
                yield start + step

    @contextlib.contextmanager
    def columns(self, span: Span) -> Iterator[Index]:
        """The positions along the last axis, in vectors on a CPU. Some may lie past the extent."""
        builder, (start, tile, extent) = self.builder, span
        if self.on_gpu:
            assert isinstance(tile, int)
            yield start + builder.thread(tile)
            return
        lanes = tile_size(tile, self.group.lanes(self.traits)) if self.in_vectors else 1
        if isinstance(extent, int) and extent < lanes:
            lanes = 1 if extent <= _FEW_COLUMNS else lanes // 2 if self.may_repeat else lanes
        with (
            builder.loop(ceil_div(tile, lanes), stop=ceil_div(extent - start, lanes)) as vector,
            builder.loop(lanes, LoopKind.VECTOR) as lane,
        ):
            first = vector * lanes
            if self.may_repeat and isinstance(extent, int) and lanes <= extent == tile:
                first = minimum(first, extent - lanes)  # an overlap costs less than a mask
            yield start + first + lane


def runs_of(dimensions: Sequence[Var], indices: Sequence[Index]) -> list[list[Var]]:
    """The dimensions whose extent is not 1, in runs that are evenly spaced in every index."""
    runs: list[list[Var]] = []
    for inner in (var for var in dimensions if var.extent != 1):
        steps = [stride(index, inner) for index in indices]
        if runs and all(
            step is not None and stride(index, runs[-1][-1]) == step * inner.extent
            for index, step in zip(indices, steps, strict=True)
        ):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    return runs
