"""Choose the axis that runs along the lanes, the register tile, and the box that a group takes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs

from treadle.ir import Traits, ceil_div, tile_size
from treadle.plugins.window._direct._axes import BATCH, GROUP, Axis
from treadle.plugins.window._direct._problem import Problem
from treadle.plugins.window._direct._staging import box_size

# Tuned on Zen 3, against oneDNN.
_CACHED_BYTES = 20 * 1024  # what is loaded for nearly each FMA stays in the first-level cache
_BOX_BYTES = 64 * 1024  # any other box is larger, so that it is read from memory in longer runs
_TOTALS_BYTES = 128 * 1024
_OPERAND_BYTES = 96 * 1024  # of the two boxes of a weight gradient
_FEATURE_BLOCK = 128
_GRADIENT_BLOCK = 32  # features, and channels
_LONGEST_SUM = 512  # terms that one accumulator adds in a row, for the sake of its rounding
_LEAST_SUM = 64  # fewer would not repay adding the accumulators to the totals
_GROUP_LANES_BYTES = 256  # of one pixel in a box, if the groups run along the lanes
_UNROLLED_TAPS = 7
_UNROLLED_SPAN = 16  # elements under the taps of a gradient's register tile
_GROWTH = 4  # the room that a box keeps beyond one register tile, or it would be mostly halo
_GROUP_WORK = 1 << 15  # products that repay a thread's claiming them
ENOUGH_GROUPS = 16
# In cycles: an FMA, a step whose FMAs wait for the last step's, and moving a single element.
_FMA, _LATENCY, _SCALAR = 0.5, 4.6, 1.5
_ALIGNED, _UNALIGNED = 0.5, 0.75  # cycles for a load. Every other unaligned one spans two lines


@attrs.frozen
class Tiling:
    axes: tuple[Axis, ...]  # in the kernel's order: the last one runs along the lanes
    lanes: int
    features: int  # in a register tile
    feature_block: int = 1  # in a group
    channel_block: int = 1  # in a staged box
    unrolled: tuple[int, ...] = ()
    """How many channels, and then taps of each axis, are spelled out in the innermost loop."""


def _expected(axis: Axis, problem: Problem) -> int:
    """The positions of an axis. A symbolic batch may well be one, and a lone axis is long."""
    if isinstance(positions := axis.positions, int):
        return positions
    return 1 if axis.place == BATCH else 4096 if len(problem.axes) == 3 else 128


def _waste(extent: int, step: int) -> float:
    """The work done for each unit of useful work."""
    return ceil_div(extent, step) * step / extent


def _even(extent: int, most: int, step: int = 1) -> int:
    """The least multiple of `step` that cuts the extent into as few parts as `most` does."""
    steps = ceil_div(extent, step)
    return ceil_div(steps, ceil_div(steps, max(most // step, 1))) * step


def _orders(problem: Problem, traits: Traits) -> Iterator[tuple[list[Axis], int, float]]:
    """For each axis that could run along the lanes: the order, the lanes, and the cost of copies.

    The cost is in cycles for each position and group.
    """
    widest, last = traits.lanes(problem.dtype), len(problem.axes) - 1
    for axis in reversed(problem.axes):
        if (count := _expected(axis, problem)) == 1 and axis.place != last:
            continue
        is_read_in_order = axis.stride == 1 and problem.source.is_contiguous(axis.place)
        is_stored_in_order = problem.has_results_along(axis.place)
        read = problem.source.depth * math.prod(a.stride for a in problem.axes)
        stored = problem.features * math.prod(a.phases for a in problem.axes)
        moved = (0 if is_read_in_order else read) + (0 if is_stored_in_order else stored)
        others = [other for other in problem.axes if other is not axis]
        yield [*others, axis], tile_size(count, widest), moved * _SCALAR


def _cycles(products: int, loading: float) -> float:
    """For each FMA of a step. Of two that are as fast, the one that loads less has more slack."""
    return (max(products * _FMA, loading, _LATENCY) + loading / 16) / products


def _products(problem: Problem) -> int:
    """For each position and group."""
    window = math.prod(axis.window.size for axis in problem.axes)
    return problem.source.depth * problem.features * window


def _register_tiles(problem: Problem, traits: Traits) -> Iterator[tuple[float, Tiling]]:
    """Each tile of features, rows and vectors, with its cost.

    Neighbouring rows read the same vectors with different taps, which saves loads if those taps
    are unrolled.
    """
    registers = min(traits.vector_registers, 24)  # a larger tile only compiles more slowly
    for (*outer, row, last), lanes, copies in _orders(problem, traits):
        height, width = _expected(row, problem), _expected(last, problem)
        slides = 1 < row.taps <= _UNROLLED_TAPS and row.window.dilation == row.phases == 1
        shapes = itertools.product(range(1, 7), range(1, 9), range(1, 9))
        for features, rows, vectors in shapes:
            count = rows * vectors
            taps = row.taps if slides and features == 1 and rows > 1 and row.stride == 1 else 1
            held = count if features > 1 or taps > 1 else 0
            if features * count + held >= registers:
                continue
            if (row.place == GROUP and rows > 1) or (last.place == GROUP and vectors > 1):
                continue  # all the rows and vectors of a tile must share its weights
            pixels = (rows + taps - 1) * vectors / taps
            loading = pixels * (_ALIGNED if last.taps == 1 else _UNALIGNED) + features * _ALIGNED
            waste = _waste(problem.features, features) * _waste(height, rows)
            waste *= _waste(width, vectors * lanes)
            cycles = _cycles(features * count, loading)
            steps = (*(1 for _ in outer), rows, vectors * lanes)
            axes = tuple(
                attrs.evolve(axis, step=step, tile=step, block=axis.taps)
                for axis, step in zip((*outer, row, last), steps, strict=True)
            )
            unrolled = (1, *(1 for _ in outer), taps, 1)
            cost = _products(problem) * cycles * waste / lanes + copies
            yield cost, Tiling(axes, lanes, features, unrolled=unrolled)


def _with_blocks(tiling: Tiling, room: int, most_taps: int) -> list[Axis]:
    """Halve blocks of taps until they are few enough, and a box has at most `room` elements."""
    axes, units = list(tiling.axes), tiling.unrolled[1:]
    while box_size(axes, tiling.lanes) > room or math.prod(a.block for a in axes) > most_taps:
        if not (cuttable := [k for k, axis in enumerate(axes) if axis.block > units[k]]):
            break
        k = max(cuttable, key=lambda k: axes[k].reach / axes[k].tile)
        axes[k] = attrs.evolve(axes[k], block=_even(axes[k].taps, axes[k].block // 2, units[k]))
    return axes


def _grown(problem: Problem, axes: list[Axis], fits: Callable[[list[Axis]], bool]) -> list[Axis]:
    """Make the box as large as fits, from the last axis to the first."""
    for k, axis in reversed(list(enumerate(axes))):
        extent = _expected(axis, problem)
        most = extent + axis.step
        if axis.place == GROUP:
            most = _GROUP_LANES_BYTES // problem.dtype.itemsize if k == len(axes) - 1 else 1
        while (tile := _even(extent, most, axis.step)) > axis.step:
            if fits(grown := [*axes[:k], attrs.evolve(axis, tile=tile), *axes[k + 1 :]]):
                axes = grown
                break
            most = tile * 3 // 4
    return axes


def _positions(axes: Sequence[Axis]) -> int:
    return math.prod(axis.tile for axis in axes)


def _share(problem: Problem, blocks: int) -> int:
    """The most positions in a box that leave enough groups, if each box has so many blocks."""
    positions = math.prod(_expected(axis, problem) for axis in problem.axes)
    return max(positions * blocks // ENOUGH_GROUPS, _GROUP_WORK // _products(problem))


def convolution_tiling(problem: Problem, traits: Traits) -> Tiling:
    _, tiling = min(_register_tiles(problem, traits), key=lambda pair: pair[0])
    depth, lanes, itemsize = problem.source.depth, tiling.lanes, problem.dtype.itemsize
    phases = math.prod(axis.phases for axis in tiling.axes)
    is_cached = tiling.features == 1 and tiling.axes[-1].place != GROUP
    box_room = (_CACHED_BYTES if is_cached else _BOX_BYTES) // itemsize
    room = box_room // min(depth, ceil_div(_LEAST_SUM, problem.taps))
    axes = _with_blocks(tiling, room // _GROWTH, _LONGEST_SUM)
    results = _TOTALS_BYTES // itemsize // phases
    most_features = min(_FEATURE_BLOCK, results // _positions(axes))
    features = _even(problem.features, most_features, tiling.features)
    most = min(results // features, _share(problem, ceil_div(problem.features, features)))
    axes = _grown(problem, axes, lambda a: box_size(a, lanes) <= room and _positions(a) <= most)
    taps = math.prod(axis.block for axis in axes)
    channels = _even(depth, min(box_room // box_size(axes, lanes), _LONGEST_SUM // taps))
    return attrs.evolve(tiling, axes=tuple(axes), feature_block=features, channel_block=channels)


def _gradient_tiles(problem: Problem, traits: Traits) -> Iterator[tuple[float, Tiling]]:
    """Each tile of features, channels and taps of the last two axes of space, with its cost."""
    registers = min(traits.vector_registers, 24)
    slow, fast = problem.axes[-2:]
    limits = problem.features, problem.source.depth, slow.taps, fast.taps
    most = [min(limit, registers // 2) for limit in limits[:2]]
    most += [min(a.taps, ceil_div(_UNROLLED_SPAN, a.window.dilation)) for a in (slow, fast)]
    for axes, lanes, copies in _orders(problem, traits):
        last = attrs.evolve(axes[-1], step=lanes, tile=lanes)
        for shape in itertools.product(*(range(1, n + 1) for n in most)):
            features, count = shape[0], math.prod(shape[1:])
            if features * count + min(features, count) >= registers:
                continue
            waste = math.prod(map(_waste, limits, shape)) * _waste(_expected(last, problem), lanes)
            loading = features * _ALIGNED + count * _UNALIGNED
            cycles = _cycles(features * count, loading)
            units = [{slow.place: shape[2], fast.place: shape[3]}.get(a.place, 1) for a in axes]
            blocked = tuple(
                attrs.evolve(axis, block=ceil_div(axis.taps, unit) * unit)
                for axis, unit in zip((*axes[:-1], last), units, strict=True)
            )
            cost = _products(problem) * cycles * waste / lanes + copies
            yield cost, Tiling(blocked, lanes, features, unrolled=(shape[1], *units))


def gradient_tiling(problem: Problem, traits: Traits) -> Tiling:
    _, tiling = min(_gradient_tiles(problem, traits), key=lambda pair: pair[0])
    lanes, itemsize = tiling.lanes, problem.dtype.itemsize
    is_across_groups = tiling.axes[-1].place == GROUP
    totals = _TOTALS_BYTES // (_GROUP_LANES_BYTES if is_across_groups else lanes * itemsize)
    axes = _with_blocks(tiling, _CACHED_BYTES // itemsize // _GROWTH, totals // 16)
    taps = math.prod(axis.block for axis in axes)
    features = _even(problem.features, min(_GRADIENT_BLOCK, totals // taps // 4), tiling.features)
    room = _OPERAND_BYTES // itemsize // _GROWTH // box_size(axes, lanes)
    most_channels = min(_GRADIENT_BLOCK, totals // taps // features, room)
    channels = _even(problem.source.depth, most_channels, tiling.unrolled[0])

    def fits(axes: list[Axis]) -> bool:
        box, positions = box_size(axes, lanes), _positions(axes)
        of_one_tile = box * tiling.unrolled[0] + positions * tiling.features
        staged = box * channels + positions * features
        is_cached = is_across_groups or of_one_tile * itemsize <= _CACHED_BYTES
        return is_cached and staged * itemsize <= _OPERAND_BYTES

    axes = _grown(problem, axes, fits)
    return attrs.evolve(tiling, axes=tuple(axes), feature_block=features, channel_block=channels)
