"""The matrices of Winograd's minimal filtering, by the Cook-Toom construction.

The results of a filter `g` of three taps over data `d` are `results @ ((taps @ g) * (data @ d))`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from treadle.ir import Buffer, Expr, Index, KernelBuilder, Op, apply

Matrix: TypeAlias = Sequence[Sequence[float]]

# Beside infinity. For four results, these round about half as much as 1 and 2 would.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
SIZES = tuple(_POINTS)


class Filtering(NamedTuple):
    data: Matrix
    taps: Matrix
    results: Matrix


@functools.cache
def filtering(size: int) -> Filtering:
    points = np.array(_POINTS[size], float)
    others = [np.delete(points, k) for k in range(len(points))]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    data = [[*np.poly(rest)[::-1], 0] for rest in others] + [np.poly(points)[::-1]]
    taps = [*np.vander(points, 3, increasing=True) / scales[:, None], np.eye(3)[-1]]
    results = np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]).T
    return Filtering(np.array(data).tolist(), np.array(taps).tolist(), results.tolist())


def transform(
    builder: KernelBuilder,
    matrix: Matrix,
    between: Buffer,
    lane: Index,
    read: Callable[[Index, Index], Expr],
    write: Callable[[Index, Index, Expr], None],
) -> None:
    """Write `matrix @ x @ matrix.T`, for the `x` that `read` gives, by way of `between`."""
    count = len(matrix[0])
    with builder.loop(count) as j:
        column = [builder.let(read(i, j)) for i in range(count)]
        for i, row in enumerate(matrix):
            builder.store(between[i, j, lane], _combine(builder, row, column))
    with builder.loop(len(matrix)) as line:
        half = [builder.load(between[line, k, lane]) for k in range(count)]
        for k, row in enumerate(matrix):
            write(line, k, _combine(builder, row, half))


def _combine(builder: KernelBuilder, factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        total = total + value if factor == 1 else apply(Op.FMA, value, factor, total)
    return builder.let(total)
