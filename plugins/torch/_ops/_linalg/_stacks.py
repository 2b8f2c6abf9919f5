"""Stacks of small matrices, held as (rows, columns, matrices) so that vectors run along the stack.

Factorisations loop over the diagonal, and each trip works on whole matrices, with selects in place
of triangular ranges. That gives everything that LAPACK reports, on any device.
"""

from collections.abc import Callable, Sequence

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Op, Value, minimum, product
from treadle.ops import equal, less, where
from treadle.plugins.torch._steps import Call

# Each trip is a pass over memory. torch's LAPACK is 2 to 3 times as fast for a stack of order 8,
# and for one tall matrix, where there is no stack for vectors to run along.
LARGEST_ORDER, _LONGEST_SIDE = 5, 16


def require_small(call: Call, matrix: Value) -> None:
    """Refuse the op unless the matrix is real and small."""
    if matrix.dtype not in (DType.FLOAT32, DType.FLOAT64):
        raise UnsupportedError(f"it cannot be compiled for {matrix.dtype}")
    sides = [n for n in matrix.shape[-2:] if isinstance(n, int)]
    is_fixed = len(sides) == 2 and not {-2, -1} & set(call.symbolic_axes)
    if not is_fixed or min(sides) > LARGEST_ORDER or max(sides) > _LONGEST_SIDE:
        raise UnsupportedError(f"it needs matrices of a fixed order of at most {LARGEST_ORDER}")


def batch_of(*matrices: Value) -> tuple[Index, ...]:
    return ops.broadcast_shapes(*(x.shape[:-2] for x in matrices))


def stacked(x: Value, batch: Sequence[Index]) -> Value:
    """From torch's (*batch, rows, columns)."""
    x = ops.broadcast_to(x, [*batch, *x.shape[-2:]])
    return ops.transpose(ops.reshape(x, [product(batch), *x.shape[-2:]]), [1, 2, 0])


def unstacked(x: Value, batch: Sequence[Index]) -> Value:
    return ops.reshape(ops.transpose(x, [2, 0, 1]), [*batch, *x.shape[:2]])


def stacked_vectors(x: Value, batch: Sequence[Index]) -> Value:
    """From torch's (*batch, length), as columns."""
    return stacked(ops.expand_dims(x, [-1]), batch)


def unstacked_vectors(x: Value, batch: Sequence[Index]) -> Value:
    return ops.squeeze(unstacked(x, batch), [-1])


def transposed(x: Value) -> Value:
    return ops.swap_axes(x, 0, 1)


def row(x: Value, k: Index) -> Value:
    return ops.view(x, (1, *x.shape[1:]), lambda at: (k, at[1], at[2]))


def column(x: Value, k: Index) -> Value:
    return transposed(row(transposed(x), k))


def diagonal(x: Value) -> Value:
    """As a column."""
    shape = minimum(x.shape[0], x.shape[1]), 1, x.shape[2]
    return ops.view(x, shape, lambda at: (at[0], at[0], at[2]))


def numbers(x: Value, axis: int) -> Value:
    """The number of each row, or of each column."""
    return ops.along_axis(ops.arange(x.shape[axis]), axis, 3)


def around(places: Value, k: Index, before: Value, at: Value, after: Value) -> Value:
    """One of three values, according to how each place compares with `k`."""
    here = ops.size_value(k)
    return where(less(places, here), before, where(equal(places, here), at, after))


def down_columns(op: Op, x: Value) -> Value:
    return ops.reduce(ops.Fold(op), x, [0], keepdims=True)


def identity(shape: Sequence[Index], dtype: DType) -> Value:
    """A stack of this shape, with ones on the diagonals."""
    ones = ops.cast(equal(ops.diagonal_numbers(shape[:2]), 0), dtype)
    return ops.broadcast_to(ops.expand_dims(ones, [-1]), shape)


def repeat(step: Callable[..., Sequence[Value]], trips: Index, *initial: Value) -> list[Value]:
    """`ops.loop`, whose body need not make sense for empty matrices."""
    if trips == 0 or all(0 in x.shape for x in initial):
        return list(initial)
    return ops.loop(step, initial, trips=trips)
