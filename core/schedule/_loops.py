"""Loops and branches that kernels which are built by hand have in common."""

import contextlib
from collections.abc import Iterable, Iterator

from treadle.ir import Index, KernelBuilder, LoopKind, Mask, at_least, at_most, below, ceil_div


@contextlib.contextmanager
def vector_loop(
    builder: KernelBuilder,
    extent: Index,
    lanes: int,
    kind: LoopKind = LoopKind.SERIAL,
    stop: Index | None = None,
) -> Iterator[Index]:
    """Open a loop over `range(min(extent, stop))` that takes `lanes` indices at a time.

    `kind` is that of the loop over the vectors. Lanes past the end are masked.
    """
    last = None if stop is None else ceil_div(stop, lanes)
    with (
        builder.loop(ceil_div(extent, lanes), kind, last) as vector,
        builder.loop(lanes, LoopKind.VECTOR) as lane,
    ):
        index = vector * lanes + lane
        with builder.when(below(index, extent) + (() if stop is None else below(index, stop))):
            yield index


def covering_sizes(sizes: Iterable[int], needed: Index) -> Iterator[tuple[int, Mask]]:
    """Each size of a tile, with the mask under which it is the least one that covers `needed`.

    Just one of the masks holds, since the greatest size also takes whatever exceeds it.
    """
    ordered = sorted(set(sizes))
    for position, size in enumerate(ordered):
        mask: Mask = ()
        if position > 0:
            mask += at_least(needed, ordered[position - 1] + 1)
        if size < ordered[-1]:
            mask += at_most(needed, size)
        yield size, mask
