"""ATen's max-pools whose windows are not evenly spaced, their gradients, and unpooling."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import (
    DType,
    Gather,
    Index,
    Literal,
    Op,
    Reducer,
    State,
    Value,
    apply,
    ceil_div,
    minimum,
    product,
    specialise,
)
from treadle.ops import add, less, less_equal, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Table, filled, per_axis, require, typed
from treadle.plugins.torch._steps import Call

converts = Table()


@attrs.frozen
class _Winner(Reducer):
    """The greatest element with its position: the first of equal ones, or else the last NaN."""

    name: ClassVar[str] = "pool-winner"

    def identity(self, dtypes: Sequence[DType]) -> State:
        nowhere = Literal(ops.finite_range(dtypes[1])[1], dtypes[1])
        return *ops.Fold(Op.MAX).identity(dtypes[:1]), nowhere

    def combine(self, left: State, right: State) -> State:
        (a, here), (b, there) = left, right
        is_first, is_last = here < there, there <= here
        wins = (b < a) | (apply(Op.EQ, a, b) & is_first)
        wins |= apply(Op.NE, a, a) & (apply(Op.EQ, b, b) | is_last)
        return apply(Op.SELECT, wins, a, b), apply(Op.SELECT, wins, here, there)


def _narrow(positions: Value, count: Index) -> Value:
    return (
        ops.cast(positions, DType.INT32) if isinstance(count, int) and count < 2**31 else positions
    )


def _planes(x: Value, rank: int) -> Value:
    return ops.reshape(x, [*x.shape[:-rank], product(x.shape[-rank:])])


def _adaptive_max_pool(rank: int, call: Call, x: Value, size: Sequence[Index]) -> Sequence[Value]:
    counts, space = per_axis(size, rank), [*map(specialise, x.shape[-rank:])]
    pairs = list(zip(counts, space, strict=True))
    if 0 in counts:
        return [filled((*x.shape[:-rank], *counts), 0, DType.INT64)] * 2
    if all(n % m == 0 for m, n in pairs):
        return ops.max_pool(x, [ops.Window(n // m, n // m) for m, n in pairs], last_nan=True)
    # One axis after another. The maxima have cheaper reductions, for when they are all that is
    # needed.
    maxima = winners = ops.widen(x)
    places = ops.reshape(_narrow(ops.arange(product(space)), product(space)), space)
    for axis, count in enumerate(counts, start=len(x.shape) - rank):
        maxima = ops.reduce(ops.Fold(Op.MAX), _windows(maxima, axis, count), [axis + 1])
        both = [
            _windows(ops.broadcast_to(y, winners.shape), axis, count) for y in (winners, places)
        ]
        winners, places = ops.reduce_many(_Winner(), both, [axis + 1])
    return maxima if 1 in call.unused else winners, places


def _windows(x: Value, axis: int, count: int) -> Value:
    """The axis as windows and their elements. A short window repeats its last element."""
    extent = specialise(x.shape[axis])
    longest = max(ceil_div((k + 1) * extent, count) - k * extent // count for k in range(count))

    def locate(at: Sequence[Index]) -> list[Index]:
        start, end = at[axis] * extent // count, ceil_div((at[axis] + 1) * extent, count)
        return [*at[:axis], minimum(start + at[axis + 1], end - 1), *at[axis + 2 :]]

    return ops.view(x, [*x.shape[:axis], count, longest, *x.shape[axis + 1 :]], locate)


def _window_starts(samples: Value, extent: Index, size: int, count: int) -> Value:
    """Along one axis, for each plane. ATen rounds each step to the dtype of the samples."""
    room = typed(extent - size, DType.INT64)
    step = ops.divide(ops.cast(room, samples.dtype), max(count - 1, 1))
    numbers, samples = ops.arange(count), ops.expand_dims(samples, [-1])
    here, first = (
        ops.cast(multiply(place, step), DType.INT64)
        for place in (add(ops.cast(numbers, samples.dtype), samples), samples)
    )
    starts = where(ops.equal(numbers, count - 1), room, subtract(here, first))
    inside = ops.bitwise_and(less_equal(0, starts), less_equal(starts, room))
    return require(starts, inside, "a random sample puts a window outside its input")


def _fractional_max_pool(
    rank: int, call: Call, x: Value, window: Sequence[int], size: Sequence[int], samples: Value
) -> Sequence[Value]:
    lead, space = x.shape[:-rank], x.shape[-rank:]
    taps, counts, planes = per_axis(window, rank), per_axis(size, rank), product(lead)
    samples = ops.view(samples, (*lead, rank), lambda at: at if len(at) == 3 else [0, *at])
    samples = ops.reshape(samples, [planes, rank])
    # The corners of the windows, and then their elements: (planes, taps, windows).
    corners = within = typed(0, DType.INT64)
    for axis, extent in enumerate(space):
        own = ops.take_one(samples, 1, 1 - axis if rank == 2 else axis)
        starts = _window_starts(own, extent, taps[axis], counts[axis])
        starts = ops.expand_dims(starts, [1 + k for k in range(rank) if k != axis])
        steps = ops.along_axis(ops.arange(taps[axis]), axis, rank)
        corners = add(multiply(corners, typed(extent, DType.INT64)), starts)
        within = add(multiply(within, typed(extent, DType.INT64)), steps)
    corners = _narrow(ops.reshape(corners, [planes, 1, product(counts)]), x.type.size)
    places = add(corners, _narrow(ops.reshape(within, [product(taps), 1]), x.type.size))
    firsts = _narrow(ops.along_axis(ops.arange(planes, 0, product(space)), 0, 3), x.type.size)
    patches = Gather(ops.reshape(x, [x.type.size]), add(places, firsts), 0).output()
    found = ops.reduce_many(_Winner(), [ops.widen(patches), places], [1])
    return [ops.reshape(part, (*lead, *counts)) for part in found]


def _spread(values: Value, places: Value, space: Sequence[Index], op: Op | None) -> Value:
    """Zeros, with the values of each plane at their places in it."""
    rank, lead = len(space), values.shape[: -len(space)]
    zeros = filled([*lead, product(space)], 0, values.dtype)
    spread = ops.put_along_axis(zeros, _planes(places, rank), _planes(values, rank), -1, op)
    return ops.reshape(spread, [*lead, *space])


def _gradient(rank: int, call: Call, gradient: Value, x: Value, *rest: Value) -> Value:
    return _spread(gradient, rest[-1], x.shape[-rank:], Op.ADD)


@converts("max_unpool2d max_unpool3d")
def _unpool(call: Call, x: Value, places: Value, space: Sequence[Index], *_: object) -> Value:
    inside = ops.bitwise_and(
        less_equal(0, places), less(places, typed(product(space), DType.INT64))
    )
    return _spread(x, require(places, inside, "Found an invalid max index"), space, None)


for _rank in (2, 3):
    converts(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
    converts(f"fractional_max_pool{_rank}d")(functools.partial(_fractional_max_pool, _rank))
    for _kind in ("adaptive", "fractional"):
        converts(f"{_kind}_max_pool{_rank}d_backward")(functools.partial(_gradient, _rank))
