"""Gaussian elimination and Cholesky's method as straight code, for stacks of tiny matrices.

Each entry of a matrix is a value of its own, which has the batch's shape, and selects do the
pivoting. So one matrix stays in registers, and a batch is an elementwise kernel that works on a
vector of matrices at a time. The graph grows with the cube of the order.
"""

import functools
from collections.abc import Iterable
from typing import TypeAlias

from treadle.ir import Op, Value, specialise
from treadle.ops._arithmetic import (
    bitwise_or,
    divide,
    equal,
    less,
    less_equal,
    multiply,
    subtract,
    where,
)
from treadle.ops._composites import stack
from treadle.ops._elementwise import constant, elementwise
from treadle.ops._linalg._pivots import Outcome, cancel, is_noise
from treadle.ops._views import broadcast_to, reshape, view

_Rows: TypeAlias = list[list[Value]]


def _rows(matrix: Value) -> _Rows:
    def entry(i: int, j: int) -> Value:
        return view(matrix, matrix.shape[:-2], lambda batch: (*batch, i, j))

    height, width = map(specialise, matrix.shape[-2:])
    return [[entry(i, j) for j in range(width)] for i in range(height)]


def _matrix(rows: _Rows) -> Value:
    entries = stack([entry for row in rows for entry in row], -1)
    return reshape(entries, (*entries.shape[:-1], len(rows), len(rows[0])))


def _any(flags: Iterable[Value]) -> Value:
    return functools.reduce(bitwise_or, flags)


def _triangulate(rows: _Rows) -> Value:
    """Eliminate below the diagonal, in place. What is left there has no meaning.

    Columns past the square part are right-hand sides. Gives whether the exchanges were odd.
    """
    order, is_odd = len(rows), constant(False)
    for k, top in enumerate(rows[:-1]):
        for row in rows[k + 1 :]:
            is_larger = less(elementwise(Op.ABS, top[k]), elementwise(Op.ABS, row[k]))
            is_odd = elementwise(Op.NE, is_odd, is_larger)
            for j in range(k, len(row)):
                top[j], row[j] = where(is_larger, row[j], top[j]), where(is_larger, top[j], row[j])
        pivot = where(equal(top[k], 0), 1, top[k])  # below a zero there are only zeros
        for row in rows[k + 1 :]:
            factor = divide(row[k], pivot)
            for j in range(k + 1, len(row)):
                row[j] = (cancel if j < order else subtract)(row[j], multiply(factor, top[j]))
    return is_odd


def solve(a: Value, b: Value) -> Outcome:
    rows = [left + right for left, right in zip(_rows(a), _rows(b), strict=True)]
    _triangulate(rows)
    x = [row[len(rows) :] for row in rows]
    for k in reversed(range(len(rows))):
        x[k] = [divide(entry, rows[k][k]) for entry in x[k]]
        for i in range(k):
            pairs = zip(x[i], x[k], strict=True)
            x[i] = [subtract(entry, multiply(rows[i][k], known)) for entry, known in pairs]
    zeros = [equal(row[k], 0) for k, row in enumerate(rows)]
    doubts = [is_noise(row[k], above[k]) for k, row in enumerate(rows) for above in rows[:k]]
    return Outcome(_matrix(x), _any(zeros), _any(doubts or zeros))


def pivots(a: Value) -> list[Value]:
    """Numbers whose product is the determinant."""
    is_odd = _triangulate(rows := _rows(a))
    first, *others = (row[k] for k, row in enumerate(rows))
    return [where(is_odd, elementwise(Op.NEG, first), first), *others]


def cholesky(a: Value) -> Outcome:
    """The lower factor."""
    rows, faults, doubts = _rows(a), [], []
    for i, row in enumerate(rows):
        given = row[i]
        for j in range(i):
            for k in range(j):
                row[j] = subtract(row[j], multiply(row[k], rows[j][k]))
            row[j] = divide(row[j], rows[j][j])
            row[i] = cancel(row[i], multiply(row[j], row[j]))
        faults.append(less_equal(row[i], 0))
        doubts.append(is_noise(row[i], given))
        row[i] = elementwise(Op.SQRT, row[i])
        row[i + 1 :] = [broadcast_to(constant(0, a.dtype), a.shape[:-2])] * (len(rows) - i - 1)
    return Outcome(_matrix(rows), _any(faults), _any(doubts))
