"""The loop nest of a kernel that computes each element of a domain, and stores it itself."""

import contextlib
from collections.abc import Iterator, Sequence

from treadle.ir import (
    DeviceClass,
    Index,
    KernelBuilder,
    Shape,
    Traits,
    below,
    ceil_div,
    product,
    stride,
    tile_size,
    unflatten,
)
from treadle.schedule import Domain, Group, vector_loop

_CHUNK = 8192  # elements in a CPU group, to repay claiming it
_ROWS = 8  # in a CPU group, if their length is not known
_THREADS = 256


@contextlib.contextmanager
def each_element(
    builder: KernelBuilder, group: Group, domain: Domain, indices: Sequence[Index], traits: Traits
) -> Iterator[tuple[Index, ...]]:
    """Open the nest, and give the position in the domain.

    `indices` are the offsets and conditions of the stores. Each run of axes keeps a variable of its
    own, so that neither those nor the loads need a division.
    """
    runs = _runs(group, domain, indices)
    extents, on_gpu = [product(run) for run in runs], traits.device_class is DeviceClass.GPU
    elements = min(_THREADS, traits.max_threads) if on_gpu else _CHUNK
    tiles = _tiles(extents, elements, fills_up=not on_gpu)
    sides = list(zip(extents, tiles, strict=True))
    starts = [builder.group(ceil_div(extent, tile)) * tile for extent, tile in sides]
    moving: list[Index] = []
    with contextlib.ExitStack() as nest:
        for run, start, (extent, tile) in zip(runs, starts, sides, strict=True):
            if on_gpu:
                step = builder.thread(tile)
            elif len(moving) + len(run) < sum(map(len, runs)):
                step = nest.enter_context(builder.loop(tile, stop=extent - start))
            else:
                lanes = tile_size(tile, group.lanes(traits))
                step = nest.enter_context(vector_loop(builder, tile, lanes, stop=extent - start))
            nest.enter_context(builder.when(below(start + step, extent)))
            moving += unflatten(start + step, run)
        yield tuple(0 if var.extent == 1 else moving.pop(0) for var in domain.dimensions)


def _runs(group: Group, domain: Domain, stores: Sequence[Index]) -> list[Shape]:
    """The domain's shape, cut into runs of axes that are evenly spaced in every array."""
    indices = [*stores, *group.offsets(domain)]
    indices += [condition for element in domain.elements for condition in element.mask]
    runs: list[Shape] = []
    outer = None
    for inner in (var for var in domain.dimensions if var.extent != 1):
        steps = [stride(index, inner) for index in indices]
        if outer is not None and all(
            step is not None and stride(index, outer) == step * inner.extent
            for index, step in zip(indices, steps, strict=True)
        ):
            runs[-1] += (inner.extent,)
        else:
            runs.append((inner.extent,))
        outer = inner
    return runs or [()]


def _tiles(extents: Sequence[Index], elements: int, *, fills_up: bool) -> list[int]:
    """The sides of a tile of about so many elements, with the last axes as long as they can be.

    With `fills_up`, a last axis of unknown length leaves room for a few rows all the same.
    """
    tiles: list[int] = []
    for extent in reversed(extents):
        tiles.insert(0, tile_size(extent, elements))
        elements = max(1, elements // tiles[0])
        if fills_up and len(tiles) == 1 and not isinstance(extent, int):
            elements = _ROWS
    return tiles
