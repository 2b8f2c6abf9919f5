"""A product seen as the lines of a matrix, each of which meets a few vectors."""

from collections.abc import Sequence

import attrs

from treadle.ir import Buffer, Expr, Index, Kernel, KernelBuilder, Load, Map, Mask, Op, ceil_div
from treadle.plugins.matmul._problem import Problem, Side
from treadle.plugins.matmul._results import Results, depth_parts
from treadle.schedule import vector_loop

LINES = 4  # of the matrix that are read side by side
GROUP = 1 << 13  # multiplications in a group, if there are more
MOST_LINES = 4096  # of a group
LONGEST_SUM = 256  # terms that one accumulator adds in a row, which bounds its rounding
_ALONE = 1 << 15  # multiplications: about 4 us on Zen 3, which would not repay a second thread
_CHEAP = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.CAST)


def is_at_least(extent: Index, least: int) -> bool:
    """A symbolic extent counts as long."""
    return not isinstance(extent, int) or extent >= least


@attrs.frozen
class Product:
    problem: Problem
    lanes: int
    registers: int
    side: Side
    """Where the matrix stands."""
    vectors: int
    """How many stand on the other side."""

    @property
    def is_costly(self) -> bool:
        """Whether the matrix is computed by so many ops that the kernel should hold few copies."""
        matrix = self.problem.operands[0 if self.side == "left" else 1]
        maps = [n for n in self.problem.producers(matrix) if isinstance(n, Map)]
        return len(maps) > 4 or any(node.op not in _CHEAP for node in maps)

    @property
    def count(self) -> Index:
        """How many lines the matrix has. Each gives a result with each vector."""
        return self.problem.rows if self.side == "left" else self.problem.columns

    def place(self, line: Index, vector: Index) -> tuple[Index, Index]:
        """The row and the column of a result."""
        return (line, vector) if self.side == "left" else (vector, line)

    def matrix(
        self, builder: KernelBuilder, batch: Sequence[Index], line: Index, k: Index, mask: Mask = ()
    ) -> Expr:
        return self.problem.widened(self.side, builder, batch, line, k, mask)

    def vector(
        self, builder: KernelBuilder, batch: Sequence[Index], own: Index, k: Index, mask: Mask = ()
    ) -> Expr:
        side: Side = "right" if self.side == "left" else "left"
        return self.problem.widened(side, builder, batch, own, k, mask)

    def share(self, wanted: int, multiple: int) -> int:
        """How many lines a group takes: about as many as wanted, or all if they are cheap."""
        if isinstance(self.count, int):
            work = self.count * self.problem.depth * self.vectors
            is_cheap = isinstance(work, int) and work <= _ALONE and not self.is_costly
            wanted = self.count if is_cheap else min(wanted, self.count)
        return ceil_div(min(max(wanted, 1), MOST_LINES), multiple) * multiple

    def results(self, share: int) -> Results:
        parts = depth_parts(self.problem, ceil_div(self.count, share))
        return Results(self.problem, self.lanes, parts)

    def finish(
        self,
        builder: KernelBuilder,
        results: Results,
        group: tuple[Sequence[Index], Index, Index],
        totals: Buffer,
    ) -> list[Kernel]:
        """`group` is the batch, the part of the depth and the first line that the totals hold."""
        (batch, part, first), share = group, totals.shape[-1]
        lanes = self.lanes if is_at_least(share, self.lanes) else 1
        with (
            builder.loop(self.vectors) as vector,
            vector_loop(builder, share, lanes, stop=self.count - first) as i,
        ):
            total = Load(totals[vector, i])
            results.put(builder, batch, part, self.place(first + i, vector), total)
        return [builder.finish(), *results.kernels_after()]
