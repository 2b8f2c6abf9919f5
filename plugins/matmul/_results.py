"""Where a kernel on a CPU puts its sums: through the epilogue, or aside for a second kernel.

The second kernel is needed in two cases. If a product has few results and a long depth, threads
share it by taking a part of the depth each, and the parts' sums remain to be added. If the product
is symmetric, only its upper triangle is computed, and the lower one remains to be filled in.
"""

import functools
from collections.abc import Sequence

import attrs

from treadle.ir import (
    Buffer,
    Expr,
    Index,
    Kernel,
    KernelBuilder,
    Load,
    Mask,
    at_least,
    below,
    ceil_div,
    maximum,
    minimum,
    product,
    tile_size,
)
from treadle.plugins.matmul._problem import Problem
from treadle.schedule import vector_loop

ENOUGH_GROUPS = 16
_LEAST_DEPTH = 256  # of a part, so that storing its sums costs little beside computing them
_LEAST_WORK = 1 << 18  # multiplications in a part, which repay the second launch
_TILE = 32  # the side of a square that stays in the cache while it is read by columns


def depth_parts(problem: Problem, groups: Index) -> int:
    """Into how many parts to cut the depth, if the results alone make so many groups."""
    depth, groups = problem.depth, groups * product(problem.batch)
    work = product((*problem.batch, problem.rows, depth, problem.columns))
    if not (work and isinstance(work, int) and isinstance(depth, int) and isinstance(groups, int)):
        return 1
    most = min(ENOUGH_GROUPS // groups, depth // _LEAST_DEPTH, work // groups // _LEAST_WORK)
    if most < 2:
        return 1
    most += most * groups % 2  # two threads would take as long for three groups as for four
    return ceil_div(depth, _longest_part(depth, most))  # so that none is empty


def _longest_part(depth: int, parts: int) -> int:
    """Parts start at whole vectors and cache lines."""
    return ceil_div(depth, parts * _TILE) * _TILE


@attrs.frozen(slots=False)
class Results:
    problem: Problem
    lanes: int
    parts: int = 1
    is_mirrored: bool = False

    @property
    def _are_final(self) -> bool:
        return self.parts == 1 and not self.is_mirrored

    @functools.cached_property
    def _sums(self) -> Buffer:
        problem = self.problem
        shape = (*problem.batch, self.parts, problem.rows, problem.columns)
        return Buffer(problem.accumulator, shape, label="sums")

    def open_part(self, builder: KernelBuilder) -> tuple[Index, Index, Index]:
        """Add the parts to the grid. Gives a group's part, with its start and its length."""
        depth, part = self.problem.depth, builder.group(self.parts)
        longest = self.longest_part
        return part, part * longest, minimum(longest, depth - part * longest)

    @property
    def longest_part(self) -> Index:
        depth = self.problem.depth
        return (
            _longest_part(depth, self.parts) if isinstance(depth, int) and self.parts > 1 else depth
        )

    def put(
        self,
        builder: KernelBuilder,
        batch: Sequence[Index],
        part: Index,
        at: tuple[Index, Index],
        total: Expr,
    ) -> None:
        """Take the sum over one part of the depth, for the row and column `at`."""
        if self._are_final:
            self.problem.finish(builder, batch, *at, total)
        else:
            builder.store(self._sums[*batch, part, *at], total)

    def kernels_after(self) -> list[Kernel]:
        if self._are_final:
            return []
        problem, builder = self.problem, KernelBuilder("finish")
        is_column = problem.columns == 1  # its elements are then taken as one line
        lines, length = (1, problem.rows) if is_column else (problem.rows, problem.columns)
        height, width = tile_size(lines, _TILE), tile_size(length, _TILE)
        lanes = min(self.lanes, width)
        batch = [builder.group(extent) for extent in problem.batch]
        top = builder.group(ceil_div(lines, height)) * height
        first = builder.group(ceil_div(length, width)) * width
        totals = builder.private(problem.accumulator, (width,), "totals")

        def place(line: Index, j: Index) -> tuple[Index, Index]:
            return (first + j, 0) if is_column else (line, first + j)

        def add_parts(line: Index, where: Mask, *, mirrors: bool) -> None:
            with (
                builder.when(where),
                builder.loop(self.parts) as part,
                vector_loop(builder, width, lanes, stop=length - first) as j,
            ):
                row, column = place(line, j)
                if mirrors:
                    row, column = minimum(row, column), maximum(row, column)
                part_sum = Load(self._sums[*batch, part, row, column])
                builder.store(totals[j], Load(totals[j]) + part_sum)

        with builder.loop(height, stop=lines - top) as i:
            with vector_loop(builder, width, lanes) as j:
                builder.store(totals[j], 0)
            if self.is_mirrored:
                add_parts(top + i, at_least(first, top + i), mirrors=False)
                add_parts(top + i, below(first, top + i), mirrors=True)
            else:
                add_parts(top + i, (), mirrors=False)
            with vector_loop(builder, width, lanes, stop=length - first) as j:
                problem.finish(builder, batch, *place(top + i, j), Load(totals[j]))
        return [builder.finish()]
