"""The kernels of a convolution's gradient by its weights.

Each weight's gradient is a dot product of the result's gradient with the shifted source. A group
takes a block of features, channels and taps, and a share of the boxes of positions. It stages both
operands for each box, and a register tile accumulates a vector for each of a few weights. A second
kernel adds up the groups' shares.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import attrs

from treadle.ir import (
    Buffer,
    Expr,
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
    product,
    specialise,
    tile_size,
    unflatten,
)
from treadle.ops import Window
from treadle.plugins.window._direct._axes import GROUP
from treadle.plugins.window._direct._problem import Problem
from treadle.plugins.window._direct._staging import (
    box_shape,
    by_place,
    in_box,
    loops,
    stage,
)
from treadle.plugins.window._direct._tiling import ENOUGH_GROUPS, Tiling
from treadle.schedule import vector_loop

VECTOR = LoopKind.VECTOR
_CHUNK = 8192  # weights that one group adds up


def gradient_kernels(problem: Problem, tiling: Tiling) -> list[Kernel]:
    summer = _Summer(problem, tiling)
    return [summer.kernel(), _add_shares(problem, summer.shares, tiling.lanes)]


def _add_shares(problem: Problem, shares: Buffer, lanes: int) -> Kernel:
    builder, result = KernelBuilder("totals"), problem.node.types[0]
    first = builder.group(ceil_div(result.size, _CHUNK)) * _CHUNK
    lanes = tile_size(result.size, lanes)
    with vector_loop(builder, _CHUNK, lanes, stop=result.size - first) as step:
        at = unflatten(first + step, result.shape)
        total = _sum([Load(shares[share, *at]) for share in range(specialise(shares.shape[0]))])
        problem.group.store_epilogue(builder, problem.node, at, [total.cast(result.dtype)])
    return builder.finish()


def _sum(terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return _sum(terms[:half]) + _sum(terms[half:]) if half else terms[0]


class _Summer:
    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self._problem, self._tiling, self._axes = problem, tiling, tiling.axes
        self._builder = builder = KernelBuilder("direct")
        axes, depth = tiling.axes, problem.source.depth
        group_tile = next(axis.tile for axis in axes if axis.place == GROUP)
        extents = (problem.node.groups, problem.features, depth, *(axis.taps for axis in axes))
        blocks = (group_tile, tiling.feature_block, tiling.channel_block, *(a.block for a in axes))
        counts = [ceil_div(extent, block) for extent, block in zip(extents, blocks, strict=True)]
        self._boxes = [1 if a.place == GROUP else ceil_div(a.positions, a.tile) for a in axes]
        shares, boxes = ceil_div(ENOUGH_GROUPS, math.prod(counts)), product(self._boxes)
        shares = min(shares, boxes) if isinstance(boxes, int) else shares
        self.shares = Buffer(problem.dtype, (shares, *problem.node.types[0].shape), label="shares")
        self._share = builder.group(shares)
        # Where this group's block of groups, features, channels and taps starts, and what is left.
        self._firsts = [builder.group(n) * block for n, block in zip(counts, blocks, strict=True)]
        self._left = [extent - first for extent, first in zip(extents, self._firsts, strict=True)]
        # Lanes that run across groups belong to different weights. Any others are added at the end.
        self._width = group_tile if axes[-1].place == GROUP else tiling.lanes
        self._totals = builder.private(problem.dtype, (*blocks[1:], self._width), "totals")
        shape = (tiling.channel_block, *box_shape(axes, tiling.lanes))
        self._source = builder.private(problem.dtype, shape, "box")
        self._plain = [attrs.evolve(a, extent=a.results, window=Window(1), block=1) for a in axes]
        shape = (tiling.feature_block, *box_shape(self._plain, tiling.lanes))
        self._gradient = builder.private(problem.dtype, shape, "gradient")

    def kernel(self) -> Kernel:
        builder, problem, tiling, axes = self._builder, self._problem, self._tiling, self._axes
        first_group, first_feature, first_channel, *first_taps = self._firsts
        with (
            loops(builder, self._totals.shape[:-1]) as at,
            vector_loop(builder, self._width, tiling.lanes) as lane,
        ):
            builder.store(self._totals[*at, lane], 0)
        boxes, units = product(self._boxes), (tiling.features, *tiling.unrolled)
        each = ceil_div(boxes, self.shares.shape[0])
        with builder.loop(each, stop=boxes - self._share * each) as number:
            box = unflatten(self._share * each + number, self._boxes)
            origins = [
                first_group if axis.place == GROUP else k * axis.tile
                for k, axis in zip(box, axes, strict=True)
            ]
            start = origins, first_taps, first_channel
            stage(builder, problem.source, self._source, axes, tiling.lanes, start)
            start = origins, [0] * len(axes), first_feature
            stage(builder, problem.gradient, self._gradient, self._plain, tiling.lanes, start)
            counts = map(ceil_div, self._totals.shape, units)
            own_vectors = ceil_div(self._left[0], tiling.lanes)
            with (
                loops(builder, counts, map(ceil_div, self._left[1:], units)) as tiles,
                builder.loop(self._width // tiling.lanes, stop=own_vectors) as vector,
            ):
                corner = [tile * unit for tile, unit in zip(tiles, units, strict=True)]
                self._register_tile(origins, corner, vector * tiling.lanes)
        self._store_share()
        return builder.finish()

    def _register_tile(
        self, origins: Sequence[Index], corner: Sequence[Index], first_lane: Index
    ) -> None:
        """Add a box to the totals of the features, channels and taps from `corner` on."""
        builder, tiling, axes, lanes = self._builder, self._tiling, self._axes, self._tiling.lanes
        shifts = [*itertools.product(*map(range, (tiling.features, *tiling.unrolled)))]
        if tiling.features**2 < len(shifts):  # the operand with fewer vectors stays in registers
            shifts.sort(key=lambda shift: shift[1:])
        cells = [[*map(operator.add, corner, shift)] for shift in shifts]
        sums = builder.private(self._problem.dtype, (len(cells), lanes), "tile")
        *own_rows, own_width = (a.positions - at for a, at in zip(axes, origins, strict=True))
        zeros = [0] * len(axes)

        def staged(number: Index, side: int, unit: int) -> Index:
            """Past the last feature or channel nothing was staged, so read the last one again."""
            is_ragged = (self._left[side] + self._firsts[side]) % unit != 0
            return minimum(number, self._left[side] - 1) if is_ragged else number

        def accumulate(rows: Sequence[Index], vector: Index, *, is_partial: bool) -> None:
            with builder.loop(lanes, VECTOR) as lane:
                at, load = (
                    (*rows, first_lane + vector * lanes + lane),
                    functools.cache(builder.load),
                )
                # There the gradient is zero, which must not meet an infinity in the source.
                mask: Mask = below(at[-1], own_width) if is_partial else ()
                for cell, (feature, channel, *taps) in enumerate(cells):
                    feature = staged(feature, 1, tiling.features)
                    channel = staged(channel, 2, tiling.unrolled[0])
                    factor = load(self._gradient[feature, *zeros, *at])
                    place = self._source[channel, *in_box(axes, at, zeros, taps)]
                    pixel = load(attrs.evolve(place, mask=mask))
                    total = apply(Op.FMA, pixel, factor, Load(sums[cell, lane]))
                    builder.store(sums[cell, lane], total)

        with builder.loop(lanes, VECTOR) as lane:
            for cell in range(len(cells)):
                builder.store(sums[cell, lane], 0)
        with loops(builder, [axis.tile for axis in axes[:-1]], own_rows) as rows:
            if axes[-1].place == GROUP:
                accumulate(rows, 0, is_partial=False)
            else:
                with builder.loop(axes[-1].tile // lanes, stop=own_width // lanes) as vector:
                    accumulate(rows, vector, is_partial=False)
                with builder.when(below(own_width, axes[-1].tile) + at_least(own_width % lanes, 1)):
                    accumulate(rows, own_width // lanes, is_partial=True)
        with builder.loop(lanes, VECTOR) as lane:
            for cell, at in enumerate(cells):
                total = self._totals[*at, first_lane + lane]
                builder.store(total, Load(total) + Load(sums[cell, lane]))

    def _store_share(self) -> None:
        builder, axes = self._builder, self._axes
        groups = self._width if axes[-1].place == GROUP else 1
        with loops(builder, (groups, *self._totals.shape[:-1]), self._left) as steps:
            lanes = [steps[0]] if axes[-1].place == GROUP else range(self._width)
            total = _sum([Load(self._totals[*steps[1:], lane]) for lane in lanes])
            group, feature, channel, *taps = (
                a + b for a, b in zip(self._firsts, steps, strict=True)
            )
            at = self._problem.weight_at(group, feature, channel, by_place(axes, taps)[2:])
            builder.store(self.shares[self._share, *at], total)
