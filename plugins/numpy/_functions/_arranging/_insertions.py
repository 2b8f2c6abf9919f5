"""NumPy's functions that repeat, delete and insert slices. The data may say which."""

from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import Gather, Index, Op, Value, is_run_time, is_surely_equal, product, specialise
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
    if is_surely_equal(trace.value(places).type.size, 1):  # all the values go in at one place
        block = array_of(trace, with_rank(new, len(table.shape)))
        new = trace.value(block if places.ndim else np.moveaxis(block, 0, k))
        count = new.shape[k]
        places = np.reshape(places, ()) + array_of(trace, ops.arange(count))
    else:
        (count,), order = trace.value(places).shape, np.argsort(places)
        places[order] += array_of(trace, ops.arange(count))
    new = fitted(new, (*table.shape[:k], count, *table.shape[k + 1 :]))
    is_new = array_of(trace, ops.bin_totals(trace.value(places), length + count))
    sources = np.cumsum(1 - is_new) - 1
    sources[places] = array_of(trace, ops.arange(count, length))
    return Gather(ops.concatenate([table, new], k), trace.value(sources), k).output()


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
