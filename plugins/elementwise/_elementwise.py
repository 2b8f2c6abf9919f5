"""Schedule a group of maps, views and gathers."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import attrs

from treadle.ir import (
    Buffer,
    DeviceClass,
    Graph,
    Index,
    Kernel,
    Traits,
    Value,
    instantiate,
    stride,
    tile_size,
)
from treadle.pipeline import Candidate, Choice, Scheduler
from treadle.plugins.elementwise._narrow import filling_lanes
from treadle.plugins.elementwise._pieces import kernel_of, plan_launches
from treadle.schedule import Bind, Domain, Group, Merge, Reorder, Schedule, Split, Step, Vectorize

# The first of each is the best guess, and the others are for tuning.
_CHUNKS = (8192, 2048, 32768, 131072)  # elements in a CPU group, to repay claiming it
_THREADS = (256, 64, 128, 512)
_TILES = (128, 32, 64, 256)  # the side of a transposed tile, tuned on 2048x2048 and 2000x2000
_LEAST_SIDE = 32  # rows shorter than this share their cache lines however they are read
_LINE_BYTES = 64
_WAYS, _WAY_BYTES = 8, 4096  # of the first-level cache on x86


@attrs.frozen
class Elementwise(Scheduler):
    """Vectors along the contiguous axes: in chunks on a CPU, one to a thread on a GPU."""

    name: ClassVar[str] = "elementwise"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if others := [*group.opaque, *group.reductions]:
            return f"it holds a {others[0].name}"
        shapes = {value.shape for value in group.graph.outputs}
        return "its outputs differ in shape" if len(shapes) > 1 else None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        return _choices(group, traits, may_repeat=True)


def rebind(kernel: Kernel, buffers: Mapping[Buffer, Buffer]) -> Kernel:
    """The kernel on other global buffers, of the same shapes."""
    parameters = dict.fromkeys(buffers.get(buffer, buffer) for buffer in kernel.parameters)
    return attrs.evolve(
        kernel, parameters=tuple(parameters), body=instantiate(kernel.body, {}, buffers)
    )


def fill(
    group: Group, buffer: Buffer, value: Value, traits: Traits, *, may_repeat: bool = True
) -> list[Kernel]:
    """The kernels that store a value, made from the group's inputs. An empty one needs none.

    With `may_repeat`, they may compute and store an element twice.
    """
    if value.type.size == 0:
        return []
    part = Group(Graph(group.graph.inputs, (value,)))
    built = next(_choices(part, traits, may_repeat=may_repeat)).build()
    kernels = built.lower(traits) if isinstance(built, Schedule) else built
    sources = {part.sources[source]: outer for source, outer in group.sources.items()}
    return [rebind(kernel, {**sources, part.results[value]: buffer}) for kernel in kernels]


def _choices(group: Group, traits: Traits, *, may_repeat: bool) -> Iterator[Choice]:
    (domain,) = group.domains
    inner = group.contiguous(domain, domain.kept)
    outer = [name for name in domain.kept if name not in inner]
    rows, columns = domain.extent(outer), domain.extent(inner)
    widest = tile_size(columns, group.lanes(traits))

    def flat(steps: list[Step]) -> Schedule:
        merges = Merge("out", inner, "column"), Merge("out", outer, "row")
        return Schedule(group, "elementwise").apply(*merges, *steps)

    if traits.device_class is not DeviceClass.CPU:
        yield from Choice.grid(
            lambda lanes, threads: flat(_gpu_steps(rows, columns, lanes, threads)),
            lanes=[widest, 1],
            threads=[min(count, traits.max_threads) for count in _THREADS],
        )
        return
    if launches := plan_launches(group, widest):
        yield Choice(
            {"nest": "boxes"},
            lambda: [kernel_of(launch, traits, may_repeat=may_repeat) for launch in launches],
        )
    if across := _transposed_axis(group, domain, outer, inner):
        planes = [name for name in outer if name != across]
        strip = max(widest, _strip_width(group, domain, inner))
        yield from Choice.grid(
            lambda tile: Schedule(group, "elementwise").apply(
                *_tiled_steps(planes, across, inner, tile, strip, widest)
            ),
            tile=_TILES,
        )
    widest = max(widest, filling_lanes(group, inner, traits))
    yield from Choice.grid(
        lambda lanes, chunk: flat(_cpu_steps(rows, columns, lanes, chunk)),
        lanes=[widest, max(1, widest // 2)],
        chunk=_CHUNKS,
    )


def _transposed_axis(
    group: Group, domain: Domain, outer: list[str], inner: list[str]
) -> str | None:
    """The outer axis along which an input is contiguous, if that input jumps along the columns."""

    def is_long(extent: Index) -> bool:
        return not isinstance(extent, int) or extent >= _LEAST_SIDE

    if not inner or not is_long(domain.extent(inner)):
        return None
    column = domain.axes[inner[-1]]
    for offset in group.offsets(domain):
        if stride(offset, column) not in (None, 0, 1, -1):
            for name in outer:
                if stride(offset, domain.axes[name]) in (1, -1) and is_long(domain.extent([name])):
                    return name
    return None


def _strip_width(group: Group, domain: Domain, inner: list[str]) -> int:
    """A line of results, or fewer if the input's lines would all compete for one cache set."""
    size = domain.values[0].dtype.itemsize
    width = _LINE_BYTES // max(4, size)
    steps = (stride(offset, domain.axes[inner[-1]]) for offset in group.offsets(domain))
    if any(isinstance(step, int) and step and step * size % _WAY_BYTES == 0 for step in steps):
        return min(width, _WAYS)
    return width


def _tiled_steps(
    planes: list[str], across: str, inner: list[str], tile: int, strip: int, lanes: int
) -> list[Step]:
    """Go down a strip one cache line wide, so that few lines of the input are in use at once."""
    return [
        Reorder("out", [*planes, across, *inner]),
        Merge("out", inner, "column"),
        Merge("out", planes, "plane"),
        Split("out", across, tile, "block", "in_block"),
        Split("out", "column", tile, "chunk", "rest"),
        Split("out", "rest", strip, "strip", "within"),
        Split("out", "within", lanes, "step", "lane"),
        Reorder("out", ["plane", "block", "chunk", "strip", "in_block", "step", "lane"]),
        *(Bind("out", axis, "group") for axis in ("plane", "block", "chunk")),
        Vectorize("out", "lane"),
    ]


def _cpu_steps(rows: Index, columns: Index, lanes: int, most: int) -> list[Step]:
    if isinstance(columns, int):
        chunk, height = min(most, columns), max(1, most // columns)
    else:
        chunk, height = most, 8
    return [
        Split("out", "row", tile_size(rows, height), "block", "in_block"),
        Split("out", "column", chunk, "chunk", "rest"),
        Split("out", "rest", lanes, "step", "lane"),
        Reorder("out", ["block", "chunk", "in_block"]),
        Bind("out", "block", "group"),
        Bind("out", "chunk", "group"),
        Vectorize("out", "lane"),
    ]


def _gpu_steps(rows: Index, columns: Index, lanes: int, threads: int) -> list[Step]:
    if rows != 1 and columns % lanes != 0:
        lanes = 1  # rows would start off a 16-byte boundary
    return [
        Split("out", "column", lanes, "pack", "lane"),
        Merge("out", ["row", "pack"], "item"),
        Split("out", "item", threads, "block", "thread"),
        Bind("out", "block", "group"),
        Bind("out", "thread", "thread.x"),
        Vectorize("out", "lane"),
    ]
