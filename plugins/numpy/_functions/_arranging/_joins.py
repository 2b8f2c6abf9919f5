"""NumPy's functions that join, split, repeat and pad arrays."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import (
    Index,
    Value,
    expect_equal,
    is_equal,
    is_less,
    is_run_time,
    maximum,
    minimum,
    specialise,
)
from treadle.plugins.numpy._functions._operands import (
    Converters,
    array_of,
    cast_to,
    common_dtype,
    counts,
    extent,
    extents,
    flat,
    is_sequence,
    listed,
    need_option,
    need_rank,
    one_axis,
    promoted,
    whole,
    whole_numbers,
    with_rank,
    without_point,
)
from treadle.plugins.numpy._nesting import leaves_of
from treadle.plugins.numpy._tracer._base import Trace


def _concatenate(
    trace: Trace, arrays: Any, /, axis: Any = 0, *, dtype: Any = None, casting: str = "same_kind"
) -> Value:
    operands = list(arrays)
    if axis is None and operands:  # only then can one be a Python number, which adapts to the rest
        common = common_dtype(trace, *operands) if dtype is None else dtype
        for k, operand in enumerate(operands):
            if isinstance(trace.dtype(operand), type):
                operands[k] = array_of(trace, cast_to(trace, operand, common))
    parts = promoted(trace, operands, dtype, casting)
    return ops.concatenate(list(map(flat, parts)) if axis is None else parts, whole(axis or 0))


def _append(trace: Trace, arr: Any, values: Any, axis: Any = None) -> Value:
    return _concatenate(trace, (array_of(trace, arr), array_of(trace, values)), axis)


def _stack(
    trace: Trace, arrays: Any, axis: int = 0, *, dtype: Any = None, casting: str = "same_kind"
) -> Value:
    return ops.stack(promoted(trace, list(arrays), dtype, casting), whole(axis))


def _block(trace: Trace, arrays: Any) -> Value:
    def depth_of(item: Any) -> int:
        if type(item) is not tuple and not isinstance(item, list):
            return 0
        if type(item) is tuple or len(depths := set(map(depth_of, item))) != 1:
            raise InputError("block takes lists that are not empty, and are nested to one depth")
        return 1 + depths.pop()

    def joined(item: Any, depth: int) -> Value:
        if not depth:
            return with_rank(next(supply), rank)
        return ops.concatenate([joined(part, depth - 1) for part in item], -depth)

    depth, blocks = depth_of(arrays), promoted(trace, leaves_of(arrays))
    rank, supply = max(depth, *(len(block.shape) for block in blocks)), iter(blocks)
    return joined(arrays, depth)


def _as_3d(value: Value) -> Value:
    return ops.expand_dims(with_rank(value, 2), [2]) if len(value.shape) < 3 else value


def _as_column(value: Value) -> Value:
    return ops.reshape(value, [value.type.size, 1]) if len(value.shape) < 2 else value


def _joining(lift: Callable[[Value], Value], axis: int) -> Callable[..., Value]:
    def convert(trace: Trace, tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Value:
        parts = [lift(part) for part in promoted(trace, list(tup), dtype, casting)]
        return ops.concatenate(parts, min(axis, len(parts[0].shape) - 1))

    return convert


def _at_least(lift: Callable[[Value], Value]) -> Callable[..., Any]:
    def convert(trace: Trace, *arys: Any) -> Any:
        results = tuple(lift(trace.value(array)) for array in arys)
        return results[0] if len(results) == 1 else results

    return convert


def _split(
    evenly: bool, trace: Trace, ary: Any, indices_or_sections: Any, axis: int = 0
) -> list[Value]:
    value = trace.value(ary)
    length = value.shape[one_axis(value, axis)]
    if is_sequence(indices_or_sections):
        cuts: list[Index | None] = [0, *extents(indices_or_sections), None]
    else:
        if (sections := whole(without_point(indices_or_sections), "the number of sections")) < 1:
            raise InputError("the number of sections must be positive")
        problem = f"do not split evenly in {sections}"
        if evenly and not expect_equal(length % sections, 0, f"the elements {problem}"):
            raise InputError(f"{ops.describe_extent(length)} elements {problem}")
        spare = 0 if evenly else length % sections
        cuts = [k * (length // sections) + minimum(k, spare) for k in range(sections + 1)]
    return [ops.slice_axis(value, axis, start, stop) for start, stop in itertools.pairwise(cuts)]


def _split_along(axis: int, least_rank: int) -> Callable[..., list[Value]]:
    def convert(trace: Trace, ary: Any, indices_or_sections: Any) -> list[Value]:
        rank = len(need_rank(trace.value(ary), "this split", least_rank).shape)
        return _split(True, trace, ary, indices_or_sections, min(axis, rank - 1))

    return convert


def _unstack(trace: Trace, x: Any, /, *, axis: int = 0) -> tuple[Value, ...]:
    value = trace.value(x)
    count = specialise(value.shape[one_axis(value, axis)])
    return tuple(ops.take_one(value, axis, k) for k in range(count))


def _tile(trace: Trace, A: Any, reps: Any) -> Value:  # noqa: N803
    repeats = counts(reps, "a number of repeats")
    value = with_rank(trace.value(A), len(repeats))
    return ops.tile(value, [*[1] * (len(value.shape) - len(repeats)), *repeats])


def _part(value: Value, axis: int, start: Index, count: Index) -> Value:
    shape = (*value.shape[:axis], count, *value.shape[axis + 1 :])
    return ops.view(value, shape, lambda at: (*at[:axis], start + at[axis], *at[axis + 1 :]))


def _roll(trace: Trace, a: Any, shift: Any, axis: Any = None) -> Value:
    given = trace.value(a)
    value, axes = (flat(given), [0]) if axis is None else (given, whole_numbers(axis))
    shifts = extents(without_point(shift))
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise InputError(f"{len(shifts)} shifts do not fit {len(axes)} axes")
    for turn in range(max(len(shifts), len(axes)) if shifts and axes else 0):
        k = one_axis(value, axes[turn % len(axes)])
        length, step = value.shape[k], shifts[turn % len(shifts)]
        if is_run_time(length) or is_run_time(step):
            step = step % maximum(length, 1)
            ends = _part(value, k, length - step, step), _part(value, k, 0, length - step)
            value = ops.concatenate(ends, k)
            continue
        if is_equal(length, 0):
            continue
        if is_less(length, step) or is_less(step, -length):
            step = step % length
        # Two contiguous pieces vectorise, where an index with a remainder would not.
        ends = ops.slice_axis(value, k, -step, None), ops.slice_axis(value, k, None, -step)
        value = ops.reshape(ops.concatenate(ends, k), value.shape)
    return ops.reshape(value, given.shape)


def _pairs(given: Any, rank: int, name: str) -> list[list[Any]]:
    """A (before, after) pair for each axis, from one number, one pair or all of them."""
    rows = [listed(row) for row in listed(given)]
    if not any(map(is_sequence, listed(given))):
        rows = [listed(given)]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise InputError(f"{name} does not give a pair for each of {rank} axes")
    return [[row[0], row[-1]] for row in rows * (rank if len(rows) == 1 else 1)]


def _pad(
    trace: Trace,
    array: Any,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = None,
    reflect_type: str = "even",
) -> Value:
    need_option("mode", mode, "constant", "edge", "reflect", "symmetric", "wrap")
    need_option("reflect_type", reflect_type, "even")
    if mode != "constant" and constant_values is not None:
        raise InputError(f"the mode {mode!r} takes no constant_values")
    value = trace.value(array)
    rank = len(value.shape)
    if isinstance(pad_width, dict):
        by_axis = {one_axis(value, axis): listed(width) for axis, width in pad_width.items()}
        pad_width = [by_axis.get(axis, [0]) for axis in range(rank)]
    pairs = (counts(pair, "a width") for pair in _pairs(pad_width, rank, "pad_width"))
    widths = [(before, after) for before, after in pairs]
    if constant_values is None:
        return ops.pad(value, widths, mode)
    fills = _pairs(constant_values, rank, "constant_values")
    if all(fill is fills[0][0] for pair in fills for fill in pair):
        return (
            ops.pad(value, widths, fill=cast_to(trace, fills[0][0], value.dtype.numpy))
            if rank
            else value
        )
    for axis, side in itertools.product(range(rank), range(2)):  # later axes own the corners
        one: list[tuple[Index, Index]] = [(0, 0)] * rank
        one[axis] = (0, widths[axis][1]) if side else (widths[axis][0], 0)
        value = ops.pad(value, one, fill=cast_to(trace, fills[axis][side], value.dtype.numpy))
    return value


def _broadcast(values: list[Value]) -> tuple[Value, ...]:
    shape = ops.broadcast_shapes((), *(value.shape for value in values))
    return tuple(ops.broadcast_to(value, shape) for value in values)


def _meshgrid(
    trace: Trace, *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Any, ...]:
    need_option("indexing", indexing, "xy", "ij")
    need_option("copy", copy, True)
    places = list(range(len(xi)))
    if indexing == "xy":
        places[:2] = places[:2][::-1]
    grids = [
        ops.expand_dims(flat(trace.value(x)), [k for k in range(len(xi)) if k != place])
        for x, place in zip(xi, places, strict=True)
    ]
    return tuple(array_of(trace, grid) for grid in (grids if sparse else _broadcast(grids)))


def _triangle(upper: bool, trace: Trace, m: Any, k: Any = 0) -> Value:
    value = need_rank(trace.value(m), "a triangle", 1)
    if len(value.shape) == 1:  # NumPy takes a vector for each row of a square
        value = ops.broadcast_to(value, value.shape * 2)
    return ops.triangle(value, ops.size_value(extent(without_point(k), "k")), upper=upper)


def _diag(trace: Trace, v: Any, k: int = 0) -> Any:
    value, offset = need_rank(trace.value(v), "diag", 1, 2), extent(k, "k")
    if len(value.shape) == 2:
        return np.diagonal(v, k)
    row = ops.pad(value, [(maximum(offset, 0), maximum(-offset, 0))])
    numbers = ops.diagonal_numbers(row.shape * 2)
    return ops.where(ops.equal(numbers, ops.size_value(offset)), row, 0)


_AS_1D, _AS_2D = (functools.partial(with_rank, rank=rank) for rank in (1, 2))
CONVERTERS: Converters = {
    "concatenate": _concatenate,
    "stack": _stack,
    "hstack": _joining(_AS_1D, 1),
    "vstack": _joining(_AS_2D, 0),
    "dstack": _joining(_as_3d, 2),
    "column_stack": lambda trace, tup: _joining(_as_column, 1)(trace, tup),
    "block": _block,
    "append": _append,
    "atleast_1d": _at_least(_AS_1D),
    "atleast_2d": _at_least(_AS_2D),
    "atleast_3d": _at_least(_as_3d),
    "split": functools.partial(_split, True),
    "array_split": functools.partial(_split, False),
    "hsplit": _split_along(1, 1),
    "vsplit": _split_along(0, 2),
    "dsplit": _split_along(2, 3),
    "unstack": _unstack,
    "tile": _tile,
    "roll": _roll,
    "pad": _pad,
    "broadcast_arrays": lambda trace, *args: _broadcast([trace.value(x) for x in args]),
    "meshgrid": _meshgrid,
    "tril": functools.partial(_triangle, False),
    "triu": functools.partial(_triangle, True),
    "diag": _diag,
    "diagflat": lambda trace, v, k=0: _diag(trace, array_of(trace, flat(trace.value(v))), k),
}
