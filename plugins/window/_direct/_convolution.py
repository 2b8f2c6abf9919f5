"""The kernels of a direct convolution, transposed or not.

A group takes a box of positions and a block of features. For each block of channels and taps, it
stages the source under the box, and slides a register tile of features x rows x vectors over that
copy. A vector of the source then meets several features, or several taps, for one load.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from treadle.ir import (
    Access,
    Buffer,
    DType,
    Expr,
    Holds,
    Index,
    Kernel,
    KernelBuilder,
    Load,
    LoopKind,
    Mask,
    Op,
    apply,
    at_least,
    below,
    ceil_div,
    minimum,
)
from treadle.plugins.window._direct._axes import BATCH, GROUP, Axis
from treadle.plugins.window._direct._problem import Problem
from treadle.plugins.window._direct._staging import box_shape, by_place, in_box, loops, stage
from treadle.plugins.window._direct._tiling import Tiling
from treadle.schedule import Elements, vector_loop

VECTOR = LoopKind.VECTOR


def convolution_kernels(problem: Problem, tiling: Tiling) -> list[Kernel]:
    weights = _Weights(problem, tiling)
    return [weights.packing(), _Convolver(problem, tiling, weights).kernel()]


class _Weights:
    """The weights in the order in which register tiles read them, a panel for each tile."""

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self._problem, self._tiling = problem, tiling
        self._groups = next(axis.tile for axis in tiling.axes if axis.place == GROUP)
        panels = (
            ceil_div(problem.node.groups, self._groups),
            ceil_div(problem.features, tiling.features),
        )
        window = (axis.window.size for axis in tiling.axes)
        shape = (*panels, problem.source.depth, *window, tiling.features, self._groups)
        self.packed = Buffer(problem.dtype, shape, label="packed")
        self.are_finite = None
        if problem.is_transposed and problem.dtype.kind == "f":
            self.are_finite = Buffer(DType.BOOL, panels, label="finite")

    def packing(self) -> Kernel:
        problem, tiling, builder = self._problem, self._tiling, KernelBuilder("pack")
        panel = [builder.group(extent) for extent in self.packed.shape[:2]]
        finite = builder.private(DType.BOOL, (1,), "finite")
        if self.are_finite:
            builder.store(finite[0], True)
        with loops(builder, self.packed.shape[2:]) as (channel, *taps, i, j):
            group, feature = panel[0] * self._groups + j, panel[1] * tiling.features + i
            at = problem.weight_at(group, feature, channel, by_place(tiling.axes, taps)[2:])
            exists = below(group, problem.node.groups) + below(feature, problem.features)
            weight = Elements(builder, problem.group.sources).get(
                problem.node.inputs[1], at, exists
            )
            weight = builder.let(weight.cast(problem.dtype))
            builder.store(self.packed[*panel, channel, *taps, i, j], weight)
            if self.are_finite:
                builder.store(finite[0], Load(finite[0]) & (abs(weight) < math.inf))
        if self.are_finite:
            builder.store(self.are_finite[*panel], Load(finite[0]))
        return builder.finish()


class _Convolver:
    def __init__(self, problem: Problem, tiling: Tiling, weights: _Weights) -> None:
        self._problem, self._tiling, self._weights = problem, tiling, weights
        self._builder = builder = KernelBuilder("direct")
        axes = self._axes = tiling.axes
        boxes = [builder.group(ceil_div(axis.positions, axis.tile)) for axis in axes]
        self._origins = [box * axis.tile for box, axis in zip(boxes, axes, strict=True)]
        self._group_box = by_place(axes, boxes)[GROUP]
        self._feature_box = builder.group(ceil_div(problem.features, tiling.feature_block))
        self._first_feature = self._feature_box * tiling.feature_block
        shape = (tiling.feature_block, *(a.phases for a in axes), *(a.tile for a in axes))
        self._totals = builder.private(problem.dtype, shape, "totals")
        shape = (tiling.channel_block, *box_shape(axes, tiling.lanes))
        self._box = builder.private(problem.dtype, shape, "box")
        self._blocks = [ceil_div(problem.source.depth, tiling.channel_block)]
        self._blocks += [axis.blocks for axis in axes]

    def kernel(self) -> Kernel:
        builder, tiling, axes = self._builder, self._tiling, self._axes
        panels = tiling.feature_block // tiling.features
        own_panels = ceil_div(self._problem.features - self._first_feature, tiling.features)
        if math.prod(self._blocks) > 1:
            with (
                loops(builder, self._totals.shape[:-1]) as at,
                vector_loop(builder, axes[-1].tile, tiling.lanes) as last,
            ):
                builder.store(self._totals[*at, last], 0)
        with loops(builder, self._blocks) as (channel_block, *tap_blocks):
            channel = channel_block * tiling.channel_block
            taps = [block * axis.block for block, axis in zip(tap_blocks, axes, strict=True)]
            with builder.when(self._meets_source(taps)):
                start = self._origins, taps, channel
                stage(builder, self._problem.source, self._box, axes, tiling.lanes, start)
                with (
                    builder.loop(panels, stop=own_panels) as panel,
                    loops(builder, self._tile_counts(), self._own_tile_counts()) as tiles,
                    loops(builder, [axis.phases for axis in axes]) as phases,
                ):
                    self._register_tile(panel, phases, tiles, (channel, *taps))
        if are_finite := self._weights.are_finite:
            with (
                builder.loop(panels, stop=own_panels) as panel,
                builder.when(~Load(are_finite[self._panel(panel)])),
            ):
                self._sum_without_padding(panel)
        self._epilogue()
        return builder.finish()

    def _tile_counts(self) -> list[int]:
        return [axis.tile // axis.step for axis in self._axes]

    def _own_tile_counts(self) -> list[Index]:
        return list(map(Axis.steps, self._axes, self._origins))

    def _panel(self, panel: Index) -> tuple[Index, Index]:
        """Where a panel of this group lies among all of them."""
        tiling = self._tiling
        return self._group_box, self._feature_box * (
            tiling.feature_block // tiling.features
        ) + panel

    def _weight(
        self, panel: Index, i: Index, channel: Index, taps: Sequence[Index], at: Sequence[Index]
    ) -> Access:
        group = by_place(self._axes, at)[GROUP]
        return self._weights.packed[*self._panel(panel), channel, *taps, i, group]

    def _meets_source(self, first_taps: Sequence[Index]) -> Mask:
        """A transposed convolution skips the blocks of taps that would find only padding."""
        mask: Mask = ()
        for axis, origin, tap in zip(self._axes, self._origins, first_taps, strict=True):
            if axis.transposed and axis.blocks > 1:
                corner = axis.corner(origin, tap)
                mask += below(corner, axis.extent) + at_least(corner + axis.tile + axis.halo, 1)
        return mask

    def _register_tile(
        self, panel: Index, phases: Sequence[Index], tiles: Sequence[Index], firsts: Sequence[Index]
    ) -> None:
        """Add a block of channels and taps, which start at `firsts`, to one tile's totals."""
        builder, tiling, axes, lanes = self._builder, self._tiling, self._axes, self._tiling.lanes
        (first_channel, *first_taps), units = firsts, tiling.unrolled[1:]
        spots = [range(axis.step) for axis in axes[:-1]] + [range(0, axes[-1].step, lanes)]
        cells = list(itertools.product(range(tiling.features), itertools.product(*spots)))
        sums = builder.private(self._problem.dtype, (len(cells), lanes), "tile")
        own_taps = (
            (axis.taps_of(phase) - first) // unit
            for axis, phase, first, unit in zip(axes, phases, first_taps, units, strict=True)
        )
        rounds = [axis.block // unit for axis, unit in zip(axes, units, strict=True)]
        own_channels = self._problem.source.depth - first_channel

        def position(spot: Sequence[int], lane: Index) -> list[Index]:
            *others, last = (t * a.step + k for t, a, k in zip(tiles, axes, spot, strict=True))
            return [*others, last + lane]

        with builder.loop(lanes, VECTOR) as lane:
            for cell in range(len(cells)):
                builder.store(sums[cell, lane], 0)
            with (
                builder.loop(tiling.channel_block, stop=own_channels) as channel,
                loops(builder, rounds, own_taps) as numbers,
            ):
                load = functools.cache(builder.load)
                for within in itertools.product(*map(range, units)):
                    taps = [n * unit + k for n, unit, k in zip(numbers, units, within, strict=True)]
                    whole = (first + tap for first, tap in zip(first_taps, taps, strict=True))
                    window = list(map(Axis.weight, axes, phases, whole))
                    for cell, (i, spot) in enumerate(cells):
                        at = position(spot, lane)
                        pixel = load(self._box[channel, *in_box(axes, at, phases, taps)])
                        weight = load(self._weight(panel, i, first_channel + channel, window, at))
                        total = apply(Op.FMA, pixel, weight, Load(sums[cell, lane]))
                        builder.store(sums[cell, lane], total)
            for cell, (i, spot) in enumerate(cells):
                place = self._totals[panel * tiling.features + i, *phases, *position(spot, lane)]
                total = Load(sums[cell, lane])
                builder.store(place, total + Load(place) if math.prod(self._blocks) > 1 else total)

    def _sum_without_padding(self, panel: Index) -> None:
        """Replace a panel's totals. The zeros around the staged source turn infinities to NaN."""
        builder, problem, axes = self._builder, self._problem, self._axes
        with (
            builder.loop(self._tiling.features) as i,
            loops(builder, [axis.phases for axis in axes]) as phases,
            loops(builder, [axis.tile for axis in axes[:-1]]) as rows,
            vector_loop(builder, axes[-1].tile, self._tiling.lanes) as last,
        ):
            at = (*rows, last)
            total = self._totals[panel * self._tiling.features + i, *phases, *at]
            positions = [origin + k for origin, k in zip(self._origins, at, strict=True)]
            builder.store(total, 0)
            with (
                builder.loop(problem.source.depth) as channel,
                loops(builder, [a.taps for a in axes], map(Axis.taps_of, axes, phases)) as taps,
            ):
                elements = list(map(Axis.source, axes, positions, phases, taps))
                inside = sum(map(Axis.inside, axes, elements), ())
                pixel = problem.source.read(builder, by_place(axes, elements), channel, inside)
                window = list(map(Axis.weight, axes, phases, taps))
                weight: Expr = Load(self._weight(panel, i, channel, window, at))
                weight = apply(Op.SELECT, Holds(inside), weight, 0)
                builder.store(total, apply(Op.FMA, pixel, weight, Load(total)))

    def _epilogue(self) -> None:
        """Finish the totals in the order of the results, whichever axis ran along the lanes."""
        builder, problem, tiling = self._builder, self._problem, self._tiling
        # Each side of the box by its place: where it starts, its length, and that of the results.
        sides: dict[int, tuple[Index, int, Index]] = {
            axis.place: (origin * axis.phases, axis.tile * axis.phases, axis.results)
            for axis, origin in zip(self._axes, self._origins, strict=True)
        }
        feature_side, space = len(sides), range(2, len(sides))
        sides[feature_side] = self._first_feature, tiling.feature_block, problem.features
        channels = [GROUP, feature_side]
        order = [BATCH, *space, *channels] if problem.channels_last else [BATCH, *channels, *space]
        *outer, inner = [side for side in order if sides[side][1] > 1] or [BATCH]
        start, length, extent = sides[inner]
        lanes = min(tiling.lanes, length) if length & (length - 1) == 0 else tiling.lanes
        # Where one box has all of a side, its last vector overlaps, which costs less than a mask.
        overlaps = isinstance(extent, int) and extent <= length
        if isinstance(extent, int) and overlaps:
            lanes = min(lanes, 1 << (extent.bit_length() - 1))
        stops = [sides[side][2] - sides[side][0] for side in outer]
        with (
            loops(builder, [sides[side][1] for side in outer], stops) as steps,
            builder.loop(ceil_div(length, lanes), stop=ceil_div(extent - start, lanes)) as vector,
            builder.loop(lanes, VECTOR) as lane,
        ):
            step = (minimum(vector * lanes, extent - lanes) if overlaps else vector * lanes) + lane
            with builder.when(below(step, length) + below(start + step, extent)):
                within = (
                    dict.fromkeys(sides, 0) | dict(zip(outer, steps, strict=True)) | {inner: step}
                )
                phases = (within[axis.place] % axis.phases for axis in self._axes)
                positions = (within[axis.place] // axis.phases for axis in self._axes)
                total = Load(self._totals[within[feature_side], *phases, *positions])
                at = {side: sides[side][0] + within[side] for side in sides}
                channel = at[GROUP] * problem.features + at[feature_side]
                place = problem.result_at(at[BATCH], channel, [at[side] for side in space])
                result = total.cast(problem.node.types[0].dtype)
                problem.group.store_epilogue(builder, problem.node, place, [result])
