"""LU and Cholesky factors, and substitution, on stacks as `_stacks` holds them."""

from treadle import ops
from treadle.ir import DType, Index, Op, Value
from treadle.ops import add, divide, elementwise, equal, less, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import filled
from treadle.plugins.torch._ops._linalg._stacks import (
    around,
    column,
    diagonal,
    numbers,
    repeat,
    row,
    transposed,
)


def rows_at(x: Value, places: Value) -> Value:
    """The rows of each matrix that its column of `places` names."""
    return ops.take_along_axis(x, ops.broadcast_to(places, (places.shape[0], *x.shape[1:])), 0)


def _exchanged(x: Value, k: Index, other: Value) -> Value:
    places = numbers(x, 0)
    moved = where(equal(places, other), row(x, k), x)
    return where(equal(places, ops.size_value(k)), rows_at(x, other), moved)


def first_failure(has_failed: Value) -> Value:
    """LAPACK's `info` for a column of bools: the first true place, counted from 1, or else 0."""
    if has_failed.shape[0] == 0:
        return filled(has_failed.shape[2:], 0, DType.INT64)
    first = ops.reduce(ops.ArgExtreme(Op.MAX), ops.cast(has_failed, DType.UINT8), [0, 1])
    return where(ops.reduce(ops.Fold(Op.OR), has_failed, [0, 1]), add(first, 1), 0)


def lu(a: Value) -> tuple[Value, Value]:
    """LAPACK's `getrf`: both factors in one matrix, and the row that each step took, from 0."""

    def eliminate(k: Index, a: Value, pivots: Value) -> list[Value]:
        here, rows = ops.size_value(k), numbers(a, 0)
        sizes = where(less(rows, here), -1, elementwise(Op.ABS, column(a, k)))
        best = ops.reduce(ops.ArgExtreme(Op.MAX), sizes, [0], keepdims=True)
        a, top = _exchanged(a, k, best), rows_at(a, best)
        pivot = column(top, k)
        factors = divide(column(a, k), where(equal(pivot, 0), 1, pivot))
        below = around(numbers(a, 1), k, a, factors, subtract(a, multiply(factors, top)))
        pivots = where(equal(numbers(pivots, 0), here), best, pivots)
        return [where(less(here, rows), below, a), pivots]

    blank = filled(diagonal(a).shape, 0, DType.INT64)
    factors, pivots = repeat(eliminate, blank.shape[0], a, blank)
    return factors, pivots


def permutation(pivots: Value, height: Index, *, inverse: bool = False) -> Value:
    """A column of the row that lands at each place after the exchanges, or after undoing them."""
    count = pivots.shape[0]

    def exchange(trip: Index, places: Value) -> list[Value]:
        k = count - 1 - trip if inverse else trip
        return [_exchanged(places, k, row(pivots, k))]

    places = ops.along_axis(ops.arange(height), 0, 3)
    return repeat(exchange, count, ops.broadcast_to(places, (height, *pivots.shape[1:])))[0]


def substitute(a: Value, b: Value, *, upper: bool, unit: bool = False) -> Value:
    """Solve with one triangle of `a`. With `unit`, its diagonal is taken to be ones."""
    order = a.shape[0]

    def solve_row(trip: Index, x: Value) -> list[Value]:
        k = order - 1 - trip if upper else trip
        solved = row(x, k) if unit else divide(row(x, k), row(column(a, k), k))
        rest = subtract(x, multiply(column(a, k), solved))
        before, after = (rest, x) if upper else (x, rest)
        return [around(numbers(x, 0), k, before, solved, after)]

    return repeat(solve_row, order, b)[0]


def lu_solve(factors: Value, pivots: Value, b: Value, *, transpose: bool = False) -> Value:
    """LAPACK's `getrs`, which solves with the factored matrix or with its transpose."""
    if 0 in b.shape:
        return b
    places = permutation(pivots, b.shape[0], inverse=transpose)
    if transpose:
        x = substitute(transposed(factors), b, upper=False)
        return rows_at(substitute(transposed(factors), x, upper=True, unit=True), places)
    x = substitute(factors, rows_at(b, places), upper=False, unit=True)
    return substitute(factors, x, upper=True)


def cholesky(a: Value) -> Value:
    """The lower factor, from the lower triangle. What lies above the diagonal has no meaning.

    The first diagonal element that is not positive tells where `a` is not positive definite.
    """

    def eliminate(k: Index, a: Value) -> list[Value]:
        factors = divide(column(a, k), elementwise(Op.SQRT, row(column(a, k), k)))
        rest = subtract(a, multiply(factors, transposed(factors)))
        return [around(numbers(a, 1), k, a, factors, rest)]

    return repeat(eliminate, a.shape[0], a)[0]
