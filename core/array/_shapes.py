"""NumPy's functions that change the shape of an array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import ops
from treadle._errors import InputError, UnsupportedError
from treadle.array._operands import extents, need_option, whole_numbers
from treadle.array._trace import SymbolicInt, Trace, as_index
from treadle.ir import Gather, Value


def _reshape(trace: Trace, a: Any, /, shape: Any, order: str = "C") -> Value:
    need_option("order", order, "C", "F")
    value, target = trace.value(a), extents(shape)
    if order == "C":
        return ops.reshape(value, target)
    reversed_ = ops.reshape(ops.transpose(value, range(len(value.shape))[::-1]), target[::-1])
    return ops.transpose(reversed_, range(len(target))[::-1])


def _transpose(trace: Trace, a: Any, axes: Any = None) -> Value:
    return ops.transpose(
        trace.value(a), range(a.ndim)[::-1] if axes is None else whole_numbers(axes)
    )


def _swapaxes(trace: Trace, a: Any, axis1: int, axis2: int) -> Value:
    first, second = (ops.normalise_axis(axis, a.ndim) for axis in (axis1, axis2))
    return ops.transpose(
        trace.value(a), [{first: second, second: first}.get(k, k) for k in range(a.ndim)]
    )


def _gather(trace: Trace, table: Value, indices: Any, axis: int) -> Value:
    positions = trace.value(indices)
    if positions.dtype.kind == "b":
        raise UnsupportedError("a boolean index has no fixed shape; use np.where")
    if positions.dtype.kind == "f":
        raise InputError(f"an index must be an integer, not {positions.dtype}")
    return Gather(table, positions, ops.normalise_axis(axis, len(table.shape))).output()


def _getitem(trace: Trace, a: Any, key: Any) -> Value:
    keys = list(key) if isinstance(key, tuple) else [key]
    spare = a.ndim - sum(part is not None and part is not Ellipsis for part in keys)
    if spare < 0 or sum(part is Ellipsis for part in keys) > 1:
        raise InputError(f"too many indices for an array of rank {a.ndim}")

    def is_integer(part: Any) -> bool:
        return isinstance(part, int | np.integer | SymbolicInt) and not isinstance(part, bool)

    picks = [
        k for k, p in enumerate(keys) if not (p is None or p is Ellipsis or isinstance(p, slice))
    ]
    arrays = sum(not is_integer(keys[k]) for k in picks)
    if arrays > 1 or (arrays and picks[-1] - picks[0] >= len(picks)):
        raise UnsupportedError("only one index may be an array, with any integers next to it")
    value, axis = trace.value(a), 0
    for part in keys:
        rank = len(value.shape)
        if part is Ellipsis:
            axis += spare
        elif part is None:
            value, axis = ops.expand_dims(value, [axis]), axis + 1
        elif isinstance(part, slice):
            start, stop = (
                None if end is None else as_index(end) for end in (part.start, part.stop)
            )
            step = 1 if part.step is None else int(part.step)
            value, axis = ops.slice_axis(value, axis, start, stop, step), axis + 1
        elif is_integer(part):
            value = ops.take_one(value, axis, as_index(part))
        else:
            value = _gather(trace, value, part, axis)
            axis += len(value.shape) - rank + 1
    return value


def _full_like(trace: Trace, a: Any, fill_value: Any, dtype: Any = None) -> Value:
    return ops.broadcast_to(trace.value(fill_value, dtype or a.dtype), trace.value(a).shape)


CONVERTERS: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "ravel": lambda trace, a, order="C": _reshape(trace, a, -1, order),
    "expand_dims": lambda trace, a, axis: ops.expand_dims(trace.value(a), whole_numbers(axis)),
    "squeeze": lambda trace, a, axis=None: ops.squeeze(
        trace.value(a), None if axis is None else whole_numbers(axis)
    ),
    "broadcast_to": lambda trace, array, shape: ops.broadcast_to(
        trace.value(array), extents(shape)
    ),
    "transpose": _transpose,
    "swapaxes": _swapaxes,
    "getitem": _getitem,
    "full_like": _full_like,
    "zeros_like": lambda trace, a, dtype=None: _full_like(trace, a, 0, dtype),
    "ones_like": lambda trace, a, dtype=None: _full_like(trace, a, 1, dtype),
    "shape": lambda trace, a: getattr(a, "shape", ()),
    "ndim": lambda trace, a: getattr(a, "ndim", 0),
}
