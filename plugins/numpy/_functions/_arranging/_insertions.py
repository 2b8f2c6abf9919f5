"""NumPy's functions that repeat, delete and insert slices. The data may say which."""

import itertools
from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import (
    Gather,
    Index,
    Op,
    Value,
    expect_at_most,
    is_run_time,
    is_surely_equal,
    product,
    specialise,
)
from treadle.plugins.numpy._functions._operands import (
    Converters,
    along,
    array_of,
    cast_to,
    checked,
    counts,
    fitted,
    is_float,
    is_known,
    is_sequence,
    known,
    need_at_most,
    need_equal,
    need_rank,
    need_shape,
    repeated,
    with_rank,
    without_point,
)
from treadle.plugins.numpy._tracer._base import Trace, tracers_in
from treadle.plugins.numpy._tracer._sizes import from_index

_FEW_PLACES = 7  # up to so many known positions, the slices between them are joined


def _is_data(operand: Any) -> bool:
    """Whether only the running program knows it."""
    return not all(leaf._is_known() for leaf in tracers_in(operand))


def _integers(trace: Trace, given: Any, name: str) -> Any:
    numbers = array_of(trace, need_rank(trace.value(given), name, 0, 1))
    if is_float(numbers) and trace.value(numbers).type.size != 0:
        raise InputError(f"{name} must be integers, not {numbers.dtype}")
    return numbers.astype(np.int64)


def _repeat(trace: Trace, a: Any, repeats: Any, axis: Any = None) -> Value:
    value, k = along(with_rank(trace.value(a), 1), axis)
    shape = value.shape
    if is_sequence(repeats) and _is_data(repeats):
        return Gather(value, _repeated_places(trace, repeats, shape[k]), k).output()
    given = repeats if is_known(repeats) or not is_sequence(repeats) else known(repeats, "repeats")
    times = counts(without_point(given), "a number of repeats")
    if len(times) == 1:
        wide = [*shape[: k + 1], times[0], *shape[k + 1 :]]
        copies = ops.broadcast_to(ops.expand_dims(value, [k + 1]), wide)
        return ops.reshape(copies, [*shape[:k], shape[k] * times[0], *shape[k + 1 :]])
    problem = f"{len(times)} repeats do not fit axis {k} of {ops.describe_shape(shape)}"
    need_equal(len(times), shape[k], problem)
    places = np.repeat(np.arange(len(times)), np.array(times, np.intp))
    return Gather(value, trace.value(places), k).output()


def _repeated_places(trace: Trace, repeats: Any, length: Index) -> Value:
    """Each position as often as `repeats` says. That is the number of runs that have ended."""
    times = np.broadcast_to(_integers(trace, repeats, "repeats"), from_index(trace, length))
    total = checked(np.sum(times), np.all(times >= 0), "a number of repeats cannot be negative")
    count = ops.run_time_size(trace.value(total))
    ends = ops.bin_totals(trace.value(np.cumsum(times)), count + 1)
    return ops.scan(ops.Fold(Op.ADD), ops.view(ends, [count], lambda at: at), 0)


def _positions(trace: Trace, obj: Any, length: Index, spare: int) -> Any:
    """Indices as counted from the front. They may be up to `length - 1 + spare`."""
    size = from_index(trace, length)
    if isinstance(obj, slice):
        return array_of(trace, ops.arange(length))[obj]
    if trace.dtype(obj) == np.bool_:
        return np.flatnonzero(array_of(trace, obj))
    places = _integers(trace, obj, "the positions")
    is_inside = (places >= -size) & (places < size + spare)
    places = checked(places, is_inside, "a position is out of range", IndexError)
    return np.where(places < 0, places + size, places)


def _delete(trace: Trace, arr: Any, obj: Any, axis: Any = None) -> Value:
    table, k = along(trace.value(arr), axis)
    length = table.shape[k]
    if not (is_run_time(length) or _is_data(obj)):
        which = obj if isinstance(obj, slice) or np.size(obj) == 0 else known(obj, "what to delete")
        try:
            rest = np.delete(np.arange(specialise(length)), which)
        except (IndexError, ValueError) as error:
            raise InputError(str(error)) from None
        gaps = np.flatnonzero(np.diff(rest) != 1) + 1
        if rest.size and gaps.size <= _FEW_PLACES:
            runs = [(int(run[0]), int(run[-1]) + 1) for run in np.split(rest, gaps)]
            return ops.concatenate([ops.slice_axis(table, k, *run) for run in runs], k)
        return Gather(table, trace.value(rest), k).output()
    if not isinstance(obj, slice) and trace.dtype(obj) == np.bool_:
        mask = need_shape(trace.value(obj), (length,), "the booleans of delete")
        return ops.compress(table, ops.elementwise(Op.NOT, mask), k)
    places = _positions(trace, obj, length, 0)
    if not places.ndim:
        need_at_most(1, length, "cannot delete from an empty axis")
        kept = array_of(trace, ops.arange(length - 1))
        return Gather(table, trace.value(kept + (kept >= places)), k).output()
    return ops.compress(table, ops.equal(ops.bin_totals(trace.value(places), length), 0), k)


def _insert(trace: Trace, arr: Any, obj: Any, values: Any, axis: Any = None) -> Value:
    table, k = along(trace.value(arr), axis)
    length, new = table.shape[k], cast_to(trace, values, table.dtype.numpy)
    places = _positions(trace, obj, length, 1)
    count = trace.value(places).type.size
    if is_block := is_surely_equal(count, 1):  # all the values go in at one place
        block = array_of(trace, with_rank(new, len(table.shape)))
        new = trace.value(block if places.ndim else np.moveaxis(block, 0, k))
        count = new.shape[k]
    new = fitted(new, (*table.shape[:k], count, *table.shape[k + 1 :]))
    if cuts := _few_positions(obj, length):
        blocks = [new] if is_block else [ops.slice_axis(new, k, n, n + 1) for n in range(len(cuts))]
        return _between_slices(table, k, cuts, blocks)
    if is_block:
        place, at = np.reshape(places, ()), array_of(trace, ops.arange(length + count))
        old, added = from_index(trace, length), from_index(trace, count)
        later = np.where(at < place + added, at - place + old, at - added)
        sources = np.where(at < place, at, later)
        return Gather(ops.concatenate([table, new], k), trace.value(sources), k).output()
    places[np.argsort(places)] += array_of(trace, ops.arange(count))
    is_new = array_of(trace, ops.bin_totals(trace.value(places), length + count))
    sources = np.cumsum(1 - is_new) - 1
    sources[places] = array_of(trace, ops.arange(count, length))
    return Gather(ops.concatenate([table, new], k), trace.value(sources), k).output()


def _few_positions(obj: Any, length: Index) -> list[int]:
    """The positions as Python's slices take them, if they are few, known and can be ordered."""
    if isinstance(obj, slice) or is_run_time(length) or any(True for _ in tracers_in(obj)):
        return []
    given = np.asarray(obj)
    if given.dtype.kind not in "iu" or given.size > _FEW_PLACES:
        return []
    positions: list[int] = given.ravel().tolist()
    for position in positions:
        if not expect_at_most(abs(position), length, "a position is out of range"):
            return []  # so that the call fails as it does for other positions
    if isinstance(length, int):
        return [position + length if position < 0 else position for position in positions]
    return positions if len({position < 0 for position in positions}) == 1 else []


def _between_slices(table: Value, axis: int, cuts: list[int], blocks: list[Value]) -> Value:
    order = sorted(range(len(cuts)), key=cuts.__getitem__)
    edges = [None, *(cuts[n] for n in order), None]
    parts: list[Value] = []
    slices = [ops.slice_axis(table, axis, *ends) for ends in itertools.pairwise(edges)]
    for before, n in zip(slices, order, strict=False):
        parts += before, blocks[n]
    return ops.concatenate([*parts, slices[-1]], axis)


def _resize(trace: Trace, a: Any, new_shape: Any) -> Value:
    value, shape = trace.value(a), counts(new_shape, "an extent")
    if is_surely_equal(value.type.size, 0) or product(shape) == 0:
        return ops.broadcast_to(ops.constant(0, value.dtype), shape)
    return repeated(value, shape)


CONVERTERS: Converters = {
    "repeat": _repeat,
    "delete": _delete,
    "insert": _insert,
    "resize": _resize,
}
