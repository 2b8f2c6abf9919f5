"""A few rows times a transposed matrix, as in a linear layer, computed as its own transpose.

Packing the large matrix would transpose all of it. On the left it is read where it lies, and only
the small operand and the results are transposed.
"""

from collections.abc import Sequence

import attrs

from treadle import ops
from treadle.ir import Expr, Index, KernelBuilder, Traits, ceil_div, unflatten
from treadle.plugins.matmul._problem import Problem

_RATIO = 8  # of the depth and the columns to the rows, from which it pays on Zen 3
_MOST_PADDING = 1.34


@attrs.frozen
class _Transposed(Problem):
    def finish(
        self, builder: KernelBuilder, batch: Sequence[Index], row: Index, column: Index, total: Expr
    ) -> None:
        rows = unflatten(column, self.node.types[0].shape[len(batch) : -1])
        at = self.place(batch, rows, row)
        self.group.store_epilogue(builder, self.node, at, [total.cast(self.dtype)])


def transposed(problem: Problem, traits: Traits) -> Problem | None:
    """The product with its operands exchanged, if that is faster."""
    rows, depth, columns = problem.rows, problem.depth, problem.columns
    if not (isinstance(rows, int) and isinstance(depth, int) and isinstance(columns, int)):
        return None
    # A narrow matrix widens faster on the right, a vector at a time.
    if not problem.is_transposed or problem.dtype is not problem.accumulator:
        return None
    width = 2 * traits.lanes(problem.dtype)
    if not 0 < rows * _RATIO <= min(depth, columns):
        return None
    if ceil_div(rows, width) * width > rows * _MOST_PADDING:
        return None
    left, right = problem.operands
    left = ops.reshape(left, (*problem.batch, rows, depth))
    return _Transposed(problem.group, problem.node, (ops.swap_axes(right), ops.swap_axes(left)))
