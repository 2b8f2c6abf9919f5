"""NumPy's objects that are only indexed: `x.flat`, `np.r_`, `np.c_`, `np.mgrid` and `np.ogrid`."""

import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import is_surely_equal
from treadle.plugins.numpy._functions._grids import grid
from treadle.plugins.numpy._functions._operands import array_of, repeated
from treadle.plugins.numpy._nesting import leaves_of
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace, Tracer, tracers_in
from treadle.plugins.numpy._tracer._eager_calls import call_eagerly

BUILDERS = (np.r_, np.c_, np.mgrid, np.ogrid)
_OVERLAP = (
    "the values for x.flat[...] or np.fill_diagonal are a view of elements that the same write"
    " changes before it reads them. Pass a copy of the values."
)


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: compare(self[:], other[:] if type(other) is Flat else other)


@attrs.define(eq=False, repr=False)
class Flat:
    _array: TracedArray
    index: int = 0
    """The next element of an iteration. As in NumPy, to subscript it starts that again."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.flatiter

    @property
    def base(self) -> TracedArray:
        return self._array

    @property
    def coords(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.index, tuple(map(int, self._array.shape)))))

    def copy(self) -> Any:
        return self._array.flatten()

    def __repr__(self) -> str:
        return f"<numpy.flatiter object at {id(self):#x}>"

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __len__(self) -> int:
        return int(self._array.size)

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self._array.flatten()[self.index - 1]

    def __getitem__(self, key: Any) -> Any:
        self.index = 0
        return self._array.flatten()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.index, flat = 0, self._array.flatten()
        if type(value) is Flat:
            value = value._array.ravel()
        if np.ndim(value) and np.ndim(target := flat[key]):
            values = array_of(flat._trace, value, flat.dtype)
            if is_surely_equal(values._value.type.size, 0):
                return
            if isinstance(value, TracedArray) and self._array._memory.shares_root(value._memory):
                values = self._checked_for_overlap(key, value)
            value = _repeated_over(target, values)
        flat[key] = value
        self._array[...] = flat.reshape(self._array.shape)

    def _checked_for_overlap(self, key: Any, values: TracedArray) -> Any:
        """NumPy makes no copy of these values, so it would read some that it has just written."""
        trace, memory = values._trace, self._array._memory
        written = np.ravel(np.ravel(array_of(trace, memory.offsets()))[key])
        read = _repeated_over(written, array_of(trace, values._memory.offsets()))
        steps = array_of(trace, ops.arange(trace.value(written).type.size))
        never = ops.broadcast_to(trace.value(steps.size), [memory.root.value.type.size])
        first_change = array_of(trace, never)
        np.minimum.at(first_change, written, np.where(read == written, steps.size, steps))
        is_intact = trace.value(np.all(first_change[read] >= steps))
        return array_of(trace, ops.check(trace.value(values), is_intact, _OVERLAP))


def _repeated_over(target: Any, values: Any) -> Any:
    """Values for `flat` are not broadcast. They are taken in order, as often as it takes."""
    trace = values._trace
    return array_of(trace, repeated(trace.value(values), trace.value(target).shape))


@attrs.frozen
class Builder:
    """Stands for one of `BUILDERS`, and gives traced arrays."""

    _trace: Trace
    _real: Any

    def __getitem__(self, key: Any) -> Any:
        trace, real = self._trace, self._real
        given = key if isinstance(key, tuple) else (key,)
        if real in (np.mgrid, np.ogrid) and not all(map(_has_known_ends, given)):
            grids = grid(trace, given, sparse=real is np.ogrid)
            return grids if isinstance(key, tuple) else grids[0]
        parts = tuple(map(_settled, given))
        if not any(isinstance(leaf, Tracer) for leaf in leaves_of(parts)):
            whole = parts if isinstance(key, tuple) else parts[0]
            return call_eagerly(trace, real.__getitem__, (whole,), {})
        if any(isinstance(part, str) for part in parts):
            raise UnsupportedError("a directive of np.r_ cannot be compiled; use np.concatenate")
        parts = tuple(np.r_[part] if isinstance(part, slice) else part for part in parts)
        kinds = map(trace.dtype, parts)
        dtype = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))
        arrays = [np.atleast_1d(TracedArray(trace, trace.value(part, dtype))) for part in parts]
        if real is np.c_:
            return np.concatenate([a[:, None] if a.ndim == 1 else a for a in arrays], axis=-1)
        return np.concatenate(arrays)


def _has_known_ends(part: Any) -> bool:
    ends = (part.start, part.stop, part.step) if isinstance(part, slice) else ()
    return all(end._is_known() for end in tracers_in(ends))


def _settled(part: Any) -> Any:
    if not isinstance(part, slice):
        return part
    ends = part.start, part.stop, part.step
    return slice(*(end._concrete() if isinstance(end, Tracer) else end for end in ends))
