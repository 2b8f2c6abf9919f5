"""Find the distinct elements of an array, or its distinct slices."""

from typing import NamedTuple

from treadle.ir import DType, Gather, Index, Op, Value, product
from treadle.ops._arithmetic import bitwise_or, equal, isnan, subtract
from treadle.ops._control import loop
from treadle.ops._elementwise import arange, cast, elementwise, size_value
from treadle.ops._indexing import pad, put_along_axis, put_points
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce, scan
from treadle.ops._selecting._keys import sort_keys
from treadle.ops._selecting._masks import compress, nonzero
from treadle.ops._selecting._sorting import Sort
from treadle.ops._views import normalise_axis, reshape, view


class Unique(NamedTuple):
    """What `unique` finds. All but `values` are int64 vectors."""

    values: Value
    indices: Value
    """Where each value occurs first."""
    inverse: Value
    """For each element of the source, the place of its value."""
    counts: Value


def unique(
    source: Value, axis: int | None = None, *, by_value: bool = True, equal_nan: bool = True
) -> Unique:
    """`numpy.unique`: the distinct elements, or the distinct slices along an axis.

    They are sorted, or without `by_value` in the order in which they first occur.
    """
    if axis is None:
        source, axis = reshape(source, [source.type.size]), 0
    axis = normalise_axis(axis, len(source.shape))
    length, others = source.shape[axis], source.shape[:axis] + source.shape[axis + 1 :]
    moved = view(source, (length, *others), lambda at: (*at[1 : axis + 1], at[0], *at[axis + 1 :]))
    rows = reshape(moved, [length, product(others)])
    order = _lexical_order(rows)
    is_vector = len(source.shape) == 1  # whose values sort sooner than their positions
    in_order = (Sort(rows, 0, False) if is_vector else Gather(rows, order, 0)).output()
    previous = pad(in_order, [(1, -1), (0, 0)])  # to shift the keys instead would store them
    differs = elementwise(Op.NE, sort_keys(in_order), sort_keys(previous))
    if not equal_nan:
        differs = bitwise_or(differs, isnan(in_order))
    is_first = bitwise_or(reduce(Fold(Op.OR), differs, [1]), equal(arange(length), 0))

    (starts,) = nonzero(is_first)
    counts = subtract(pad(starts, [(-1, 1)], fill=size_value(length)), starts)
    indices = Gather(order, starts, 0).output()  # the sort is stable
    runs = subtract(scan(Fold(Op.ADD), cast(is_first, DType.INT64), 0), 1)
    inverse = put_points(order, [order], runs)
    if not by_value:
        by_occurrence = Sort(indices, 0, True).output()
        indices, counts = (Gather(part, by_occurrence, 0).output() for part in (indices, counts))
        places = put_along_axis(by_occurrence, by_occurrence, arange(starts.shape[0]), 0)
        inverse = Gather(places, inverse, 0).output()
    elif is_vector:
        return Unique(compress(reshape(in_order, [length]), is_first), indices, inverse, counts)
    return Unique(Gather(source, indices, axis).output(), indices, inverse, counts)


def _lexical_order(rows: Value) -> Value:
    """A stable argsort of the rows of a matrix: by the last column first, and the first last."""
    length, width = rows.shape
    if width == 1:
        return Sort(reshape(rows, [length]), 0, True).output()

    def by_column(trip: Index, order: Value) -> list[Value]:
        column = view(rows, [length], lambda at: (at[0], width - 1 - trip))
        moves = Sort(Gather(column, order, 0).output(), 0, True).output()
        return [Gather(order, moves, 0).output()]

    return loop(by_column, [arange(length)], trips=width)[0]
