"""Give complex arrays to a program of real ones, as views with the parts along a last axis."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle.ir import Array
from treadle.ir._graphs._without_complex import as_complex, as_parts
from treadle.runtime._memory._arrays import Argument, BorrowedArray, DeviceArray


def interleaved(array: Argument) -> Argument:
    """A complex array as a real one on the same memory. Any other array is returned as it is."""
    if array.dtype.kind != "c":
        return array
    if not isinstance(array, DeviceArray):
        return as_parts(array)
    dtype = np.empty(0, array.dtype).real.dtype
    changes: dict[str, Any] = {"shape": (*array.shape, 2), "dtype": dtype}
    if isinstance(array, BorrowedArray):
        changes["strides"] = (*array.strides, dtype.itemsize)
    elif array.device.runs_graphs:  # its memory is an array of its own type
        changes["memory"] = as_parts(array._memory)
    return attrs.evolve(array, **changes)


def _complex(parts: Array | DeviceArray) -> Argument:
    if not isinstance(parts, DeviceArray):
        return as_complex(parts)
    memory = as_complex(parts._memory) if parts.device.runs_graphs else parts._memory
    return DeviceArray(
        parts.device, parts.shape[:-1], np.dtype(f"c{2 * parts.dtype.itemsize}"), memory
    )


@attrs.frozen
class ComplexPorts:
    """Runs a program from `without_complex` on the arrays of the graph that it was made from."""

    _run: Callable[[Sequence[Argument], tuple[int, ...], Container[int]], list[Any]]
    _complex_outputs: Sequence[int]
    _writes: Mapping[int, int]

    def __call__(
        self, arguments: Sequence[Argument], sizes: tuple[int, ...], kept: Container[int] = ()
    ) -> list[Any]:
        given = [interleaved(argument) for argument in arguments]
        outputs = self._run(given, sizes, kept)
        for position in self._complex_outputs:
            written = self._writes.get(position)
            if written is not None and outputs[position] is given[written]:
                outputs[position] = arguments[written]
            else:
                outputs[position] = _complex(outputs[position])
        return outputs
