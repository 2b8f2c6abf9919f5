"""NumPy's functions that find, or keep, the elements where a condition holds."""

from typing import Any

import numpy as np

from treadle import ops
from treadle.ir import Gather, Value, is_surely_equal
from treadle.plugins.numpy._functions._operands import (
    Converters,
    along,
    array_of,
    flat,
    need_option,
    need_rank,
    with_rank,
)
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._sizes import from_index


def _nonzero(trace: Trace, a: Any) -> tuple[Value, ...]:
    return ops.nonzero(trace.value(a, np.bool_))


def _flatnonzero(trace: Trace, a: Any) -> Value:
    mask = trace.value(a, np.bool_)
    return ops.compress(ops.reshape(ops.arange(mask.type.size), mask.shape), mask)


def _argwhere(trace: Trace, a: Any) -> Value:
    mask = trace.value(a, np.bool_)
    return ops.slice_axis(ops.stack(ops.nonzero(with_rank(mask, 1)), 1), 1, 0, len(mask.shape))


def _compress(trace: Trace, condition: Any, a: Any, axis: Any = None) -> Value:
    mask = need_rank(trace.value(condition, np.bool_), "the condition of compress", 1, 1)
    value, k = along(trace.value(a), axis)
    if is_surely_equal(mask.shape[0], value.shape[k]):
        return ops.compress(value, mask, k)
    return Gather(value, ops.nonzero(mask)[0], k).output()


def _extract(trace: Trace, condition: Any, arr: Any) -> Value:
    return _compress(trace, array_of(trace, flat(trace.value(condition))), arr)


def _trim_zeros(trace: Trace, filt: Any, trim: str = "fb") -> Any:
    need_option("trim", trim.lower(), "fb", "bf", "f", "b")
    need_option("for trim_zeros, ndim", np.ndim(filt), 1)
    (length,), kept = trace.value(filt).shape, array_of(trace, filt, np.bool_)
    places, size = array_of(trace, ops.arange(length)), from_index(trace, length)
    start = np.min(places, where=kept, initial=size) if "f" in trim.lower() else 0
    stop = np.max(places + 1, where=kept, initial=0) if "b" in trim.lower() else None
    return filt[start:stop]


CONVERTERS: Converters = {
    "nonzero": _nonzero,
    "flatnonzero": _flatnonzero,
    "argwhere": _argwhere,
    "compress": _compress,
    "extract": _extract,
    "trim_zeros": _trim_zeros,
}
