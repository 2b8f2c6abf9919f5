"""NumPy's objects that are only indexed: `x.flat`, `np.r_`, `np.c_`, `np.mgrid` and `np.ogrid`."""

import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from treadle._errors import UnsupportedError
from treadle.array._dispatch import call_on_host
from treadle.array._nesting import leaves_of
from treadle.array._trace import StandIn, Trace
from treadle.array._traced import TracedArray

BUILDERS = (np.r_, np.c_, np.mgrid, np.ogrid)


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: compare(self[:], other[:] if type(other) is Flat else other)


@attrs.frozen(eq=False)
class Flat:
    _array: TracedArray

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __len__(self) -> int:
        return int(self._array.size)

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self._array.flatten()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        flat = self._array.flatten()
        flat[key] = value
        self._array[...] = flat.reshape(self._array.shape)


@attrs.frozen
class Builder:
    """Stands for one of `BUILDERS`, and gives traced arrays."""

    _trace: Trace
    _real: Any

    def __getitem__(self, key: Any) -> Any:
        trace, real = self._trace, self._real
        parts = tuple(map(_settled, key if isinstance(key, tuple) else [key]))
        if not any(isinstance(leaf, StandIn) for leaf in leaves_of(parts)):
            whole = parts if isinstance(key, tuple) else parts[0]
            return call_on_host(trace, real.__getitem__, (whole,), {})
        if any(isinstance(part, str) for part in parts):
            raise UnsupportedError("a directive of np.r_ cannot be compiled; use np.concatenate")
        parts = tuple(np.r_[part] if isinstance(part, slice) else part for part in parts)
        kinds = map(trace.dtype, parts)
        dtype = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))
        arrays = [np.atleast_1d(TracedArray(trace, trace.value(part, dtype))) for part in parts]
        if real is np.c_:
            return np.concatenate([a[:, None] if a.ndim == 1 else a for a in arrays], axis=-1)
        return np.concatenate(arrays)


def _settled(part: Any) -> Any:
    if not isinstance(part, slice):
        return part
    ends = part.start, part.stop, part.step
    return slice(*(end._now() if isinstance(end, StandIn) else end for end in ends))
