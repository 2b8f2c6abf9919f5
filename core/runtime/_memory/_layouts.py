"""Read strided arguments in place, as views of their storage.

Strides and offsets are sizes of the program. So it is compiled for each order and direction of an
argument's axes, and not for each stride.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from treadle._forks import ProcessLock
from treadle.ir import (
    Array,
    Constant,
    DType,
    Graph,
    Index,
    Input,
    Map,
    Op,
    Size,
    TensorType,
    Value,
    View,
    axes_of,
)
from treadle.runtime._memory._arrays import Argument, BorrowedArray, DeviceArray

_SMALLEST = 64 << 10  # bytes. Copying a smaller host array never adds up to the time of a compile.
_LAYOUTS_KEPT = 32


class _Layout(NamedTuple):
    """What a program knows about where an argument's elements lie."""

    axes: tuple[tuple[int, bool, bool], ...]
    """Innermost first, each axis that moves: whether it runs backwards, and leaves a gap."""
    shifted: bool
    bytewise: bool
    """Whether elements are misaligned or byte-swapped, so that the storage is read as bytes."""
    swapped: bool

    @property
    def is_dense(self) -> bool:
        return not self.shifted and not any(gap for _, _, gap in self.axes)


Run: TypeAlias = Callable[[Sequence[Argument], tuple[int, ...], Container[int]], list[Any]]
Build: TypeAlias = Callable[[Graph, Sequence[Argument], tuple[int, ...]], Run]
_Key: TypeAlias = tuple[tuple[int, _Layout], ...]


def _suits_a_view(array: Array) -> bool:
    """NumPy swaps and aligns bytes faster than a kernel that reads them one by one."""
    flags = array.flags
    strided = not flags.c_contiguous and flags.aligned and array.dtype.isnative
    return strided and array.nbytes >= _SMALLEST


def _storage(array: Argument) -> tuple[_Layout, Argument, list[int]] | None:
    """The layout, the flat storage and the values of the new sizes; None if it is to be copied."""
    offset, itemsize, swapped = 0, array.dtype.itemsize, not array.dtype.isnative
    if isinstance(array, BorrowedArray) and not array._is_plain:
        offset = array.offset + array._reach[0]
    elif not (isinstance(array, np.ndarray) and _suits_a_view(array)):
        return None
    steps = [(abs(s), k) for k, s in enumerate(array.strides) if s and array.shape[k] > 1]
    bytewise = swapped or any(step % itemsize for step in (offset, *(s for s, _ in steps)))
    unit, axes = 1 if bytewise else itemsize, []
    values = [offset // unit] if offset else []
    dense, end = itemsize, offset + itemsize
    for stride, k in sorted(steps):
        axes.append((k, array.strides[k] < 0, stride != dense))
        if stride != dense:
            values.append(stride // unit)
        dense, end = stride * array.shape[k], end + stride * (array.shape[k] - 1)
    layout = _Layout(tuple(axes), bool(offset), bytewise, swapped)
    if not layout.is_dense:
        values.append(end // unit)
    if isinstance(array, BorrowedArray):
        dtype = np.dtype(np.uint8) if bytewise else array.dtype
        return layout, DeviceArray(array.device, (end // unit,), dtype, array._memory), values
    lowest = array[tuple(slice(-1, None) if s < 0 else slice(1) for s in array.strides)]
    flat = np.lib.stride_tricks.as_strided(lowest.view(f"u{unit}"), (end // unit,), (unit,))
    return layout, flat.view(array.dtype), values


def _view(argument: Value, layout: _Layout, sizes: list[Size]) -> tuple[Value, Value]:
    """An input for the storage, and the argument in terms of it. It appends the new sizes."""

    def size(label: str) -> Size:
        sizes.append(Size(label))
        return sizes[-1]

    axes, dtype = axes_of(argument.shape), argument.dtype
    position: Index = size("offset") if layout.shifted else 0
    dense: Index = dtype.itemsize if layout.bytewise else 1
    for k, backwards, gap in layout.axes:
        stride, extent = size("stride") if gap else dense, argument.shape[k]
        position += stride * (extent - 1 - axes[k] if backwards else axes[k])
        dense = stride * extent
    stored = TensorType(
        DType.UINT8 if layout.bytewise else dtype, (dense if layout.is_dense else size("storage"),)
    )
    assert isinstance(argument.node, Input)
    storage = Input(stored, label=argument.node.label).output()
    if not layout.bytewise:
        return storage, View(storage, axes, (position,)).output()
    bits = DType(f"uint{8 * dtype.itemsize}")

    def byte(k: int) -> Value:
        shift = np.array(8 * (dtype.itemsize - 1 - k if layout.swapped else k), bits.numpy)
        shifts = View(Constant(TensorType(bits, ()), shift.tobytes()).output(), axes, ()).output()
        wide = Map(Op.CAST, (View(storage, axes, (position + k,)).output(),), bits).output()
        return Map(Op.SHL, (wide, shifts)).output()

    whole = functools.reduce(
        lambda a, b: Map(Op.OR, (a, b)).output(), map(byte, range(dtype.itemsize))
    )
    return storage, Map(Op.BITCAST, (whole,), dtype).output()


@attrs.define
class Layouts:
    """A graph's programs, one for each layout of its arguments that has been seen."""

    _graph: Graph
    _fixed: Container[int]
    _build: Build
    _shares_host_memory: bool
    _programs: dict[_Key, Run] = attrs.Factory(dict)
    _lock: ProcessLock = attrs.Factory(ProcessLock)
    _read: dict[int, Value] = attrs.field(init=False)

    @_read.default
    def _arguments_read(self) -> dict[int, Value]:
        graph = self._graph
        read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        arguments = [value for k, value in enumerate(graph.inputs) if k not in self._fixed]
        return {k: value for k, value in enumerate(arguments) if value in read}

    def __call__(
        self, arguments: Sequence[Argument], sizes: tuple[int, ...], kept: Container[int] = ()
    ) -> list[Any]:
        key, arguments, sizes = self._flatten(arguments, sizes)
        return self._program(key, arguments, sizes)(arguments, sizes, kept)

    def strided(
        self, arguments: Sequence[Argument], sizes: tuple[int, ...]
    ) -> tuple[Run, Sequence[Argument], tuple[int, ...]] | None:
        """The program for a call and what to give it, unless the plain program serves."""
        key, arguments, sizes = self._flatten(arguments, sizes)
        return (self._program(key, arguments, sizes), arguments, sizes) if key else None

    def _flatten(
        self, arguments: Sequence[Argument], sizes: tuple[int, ...]
    ) -> tuple[_Key, list[Argument], tuple[int, ...]]:
        key, flat = [], list(arguments)
        for k in self._read:
            # A device with its own memory needs a copy anyway, which had better be compact.
            in_place = self._shares_host_memory or isinstance(flat[k], DeviceArray)
            if in_place and (found := _storage(flat[k])):
                layout, flat[k], values = found
                key.append((k, layout))
                sizes += tuple(values)
        return tuple(key), flat, sizes

    def _program(self, key: _Key, arguments: Sequence[Argument], sizes: tuple[int, ...]) -> Run:
        if found := self._programs.get(key):
            return found
        with self._lock():
            if key not in self._programs:
                if len(self._programs) >= _LAYOUTS_KEPT:
                    del self._programs[next(iter(self._programs))]
                self._programs[key] = self._build(self._rewritten(key), arguments, sizes)
            return self._programs[key]

    def _rewritten(self, key: _Key) -> Graph:
        graph, sizes = self._graph, list(self._graph.sizes)
        views = {self._read[k]: _view(self._read[k], layout, sizes) for k, layout in key}
        pairs = [views.get(value, (value, value)) for value in graph.inputs]
        outputs = graph.rewrite(lambda _: None, [view for _, view in pairs]).outputs
        return Graph(tuple(storage for storage, _ in pairs), outputs, tuple(sizes))
