"""Gaussian elimination and Cholesky's method as loops over the pivots, for one small matrix.

A trip works on the whole matrix, with selects in place of triangular ranges. So the graph is the
same few nodes at every order, and one `sequential` kernel can hold it with the loop around it.
"""

from treadle.ir import Index, Iota, Op, Value, axes_of, specialise
from treadle.ops._arithmetic import divide, equal, less, less_equal, multiply, subtract, where
from treadle.ops._composites import concatenate
from treadle.ops._control import loop
from treadle.ops._elementwise import elementwise, size_value, triangle
from treadle.ops._indexing import take_points
from treadle.ops._linalg._pivots import Outcome, cancel, is_noise
from treadle.ops._reducing._reducers import ArgExtreme, Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import slice_axis, view


def _positions(like: Value, axis: int) -> Value:
    axes = axes_of(like.shape)
    return Iota(axes, axes[axis] + 0).output()


def _row(matrix: Value, k: Index) -> Value:
    return view(matrix, matrix.shape[1:], lambda at: (k, at[0]))


def _column(matrix: Value, k: Index) -> Value:
    """It keeps its second axis, so that it broadcasts along the rows."""
    return view(matrix, (matrix.shape[0], 1), lambda at: (at[0], k))


def _entry(array: Value, *at: Index) -> Value:
    return view(array, (), lambda _: at)


def _diagonal(matrix: Value) -> Value:
    return view(matrix, matrix.shape[:1], lambda at: (at[0], at[0]))


def _any(flags: Value) -> Value:
    return reduce(Fold(Op.OR), flags, range(len(flags.shape)))


def _triangulate(matrix: Value, *, keeps_determinant: bool = False) -> Value:
    """Eliminate below the diagonal with partial pivoting. What is left there has no meaning.

    Columns past the square part are right-hand sides. With `keeps_determinant`, an exchange of two
    rows also negates one of them.
    """

    def eliminate(k: Index, rows: Value) -> list[Value]:
        here, number, column = size_value(k), _positions(rows, 0), _column(rows, k)
        sizes = where(less(_positions(column, 0), here), -1, elementwise(Op.ABS, column))
        best = _entry(reduce(ArgExtreme(Op.MAX), sizes, [0]), 0)
        top = take_points(rows, [best])
        if keeps_determinant:
            top = where(equal(best, here), top, elementwise(Op.NEG, top))
        exchanged = where(equal(number, best), _row(rows, k), rows)
        pivot = _entry(top, k)
        factors = divide(_column(exchanged, k), where(equal(pivot, 0), 1, pivot))
        below = cancel(exchanged, multiply(factors, top))
        return [where(less(number, here), rows, where(equal(number, here), top, below))]

    return loop(eliminate, [matrix], trips=matrix.shape[0] - 1)[0]


def solve(a: Value, b: Value) -> Outcome:
    order, upper = a.shape[0], _triangulate(concatenate([a, b], 1))

    def substitute(trip: Index, x: Value) -> list[Value]:
        k = order - 1 - trip
        here, number = size_value(k), _positions(x, 0)
        solved = divide(_row(x, k), _entry(upper, k, k))
        above = subtract(x, multiply(_column(upper, k), solved))
        return [where(less(number, here), above, where(equal(number, here), solved, x))]

    (x,) = loop(substitute, [slice_axis(upper, 1, order, None)], trips=order)
    diagonal, square = _diagonal(upper), triangle(slice_axis(upper, 1, 0, order), upper=True)
    return Outcome(x, _any(equal(diagonal, 0)), _any(is_noise(diagonal, square)))


def pivots(a: Value) -> list[Value]:
    """Numbers whose product is the determinant."""
    upper = _triangulate(a, keeps_determinant=True)
    return [_entry(upper, k, k) for k in range(specialise(a.shape[0]))]


def cholesky(a: Value) -> Outcome:
    """The lower factor."""

    def eliminate(k: Index, rows: Value) -> list[Value]:
        factors = divide(_column(rows, k), _entry(rows, k, k))
        mirrored = view(rows, rows.shape[1:], lambda at: (at[0], k))
        rest = cancel(rows, multiply(factors, mirrored))
        return [where(less(size_value(k), _positions(rows, 1)), rest, rows)]

    # Its lower triangle is `L @ D` of `a = L @ D @ L.T`, so the square roots can wait.
    (scaled,) = loop(eliminate, [a], trips=a.shape[0] - 1)
    squares = _diagonal(scaled)
    lower = triangle(divide(scaled, elementwise(Op.SQRT, squares)), upper=False)
    return Outcome(lower, _any(less_equal(squares, 0)), _any(is_noise(squares, _diagonal(a))))
