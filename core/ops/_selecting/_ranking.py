"""Find the greatest or least elements of an axis, in order."""

from treadle._errors import InputError
from treadle.ir import Index, Op, Value, expect_at_most, holds
from treadle.ops._arithmetic import add, multiply
from treadle.ops._elementwise import arange, elementwise, size_value
from treadle.ops._indexing import pad, take_along_axis
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._selecting._keys import sort_keys
from treadle.ops._selecting._sorting import order_statistics, sort
from treadle.ops._views import (
    describe_extent,
    expand_dims,
    normalise_axis,
    reshape,
    swap_axes,
    view,
)

_BLOCKS = (1024, 256, 64, 32, 16)  # elements. The reduction of a shorter block gains too little.
_SYMBOLIC_BLOCK = 32


def top_k(
    source: Value, count: Index, axis: int = -1, *, largest: bool = True
) -> tuple[Value, Value]:
    """The `count` best elements along an axis and their positions, the best first.

    Of equal elements the earlier comes first, and NaN is greater than any number. If the count is
    small, one reduction reads the axis, and only about `2 * sqrt(length * count)` keys are ranked.
    """
    axis = normalise_axis(axis, len(source.shape))
    length, problem = source.shape[axis], "cannot take more elements than an axis has"
    if not (expect_at_most(0, count, problem) and expect_at_most(count, length, problem)):
        raise InputError(
            f"cannot take {describe_extent(count)} elements from an axis of length"
            f" {describe_extent(length)}"
        )
    if count == length:
        places = sort(_keys(source, largest), axis)[1]
        places = view(places, source.shape, lambda at: at)
        return take_along_axis(source, places, axis), places
    rows = swap_axes(source, axis, -1)
    if isinstance(count, int) and (block := _block_length(length, count)):
        hopeful = _in_best_blocks(rows, count, block, largest)
        best = _least(_keys(take_along_axis(rows, hopeful, -1), largest), count)
        places = take_along_axis(hopeful, best, -1)
    else:
        places = _least(_keys(rows, largest), count)
    places = swap_axes(places, axis, -1)
    return take_along_axis(source, places, axis), places


def _keys(source: Value, largest: bool) -> Value:
    """Integers of which the best element has the least."""
    keys = sort_keys(source)
    return elementwise(Op.NOT, keys) if largest else keys


def _least(keys: Value, count: Index) -> Value:
    return order_statistics(keys, arange(count), positions=True)


def _block_length(length: Index, count: int) -> int | None:
    """The length at which the blocks are about as many as the elements of the best ones."""
    if count == 0:
        return None
    if isinstance(length, int):
        fitting = (block for block in _BLOCKS if count * block * block <= 4 * length)
        return next(fitting, None) if length > 128 else None
    return _SYMBOLIC_BLOCK if holds(length - 8 * count * _SYMBOLIC_BLOCK) else None


def _in_best_blocks(rows: Value, count: int, block: int, largest: bool) -> Value:
    """Rising positions that include the `count` best: those of the `count` best blocks.

    A block is as good as its best element. So an element of any other block loses to one element
    from each of those. What is left after the last whole block is always included.
    """
    *others, length = rows.shape
    blocks = length // block
    split = view(rows, (*others, blocks, block), lambda at: (*at[:-2], at[-2] * block + at[-1]))
    best = _least(reduce(Fold(Op.MIN), _keys(split, largest), [-1]), count)
    chosen = pad(sort(best)[0], [*((0, 0) for _ in others), (0, 1)], fill=size_value(blocks))
    places = add(expand_dims(multiply(chosen, block), [-1]), arange(block))
    flat = reshape(places, (*others, (count + 1) * block))
    return view(flat, (*others, count * block + length % block), lambda at: at)
