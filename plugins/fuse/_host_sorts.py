"""Hand long sorts to NumPy where the device is a CPU. Its vector sorts beat generated code.

Only its sort and its partition of plain numbers are that fast. So a stable argsort packs each key
and its position into one integer, and several ranks are found by one partition after another.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import attrs
import numpy as np

from treadle import ops
from treadle.ir import (
    Array,
    DeviceClass,
    DType,
    Graph,
    HostCall,
    Node,
    TensorType,
    Value,
    View,
    nonnegative,
)
from treadle.pipeline import Context, GraphPass
from treadle.schedule import Group

_NETWORK = 512  # elements in a row. Up to here a sorting network is the faster, if it has the rows.
_LEAST_ROWS = 16
_CHUNK = 2**16  # elements of several rows, which stay in the cache from their copy to their sort
_THREADED = 2**17  # elements. A shorter sort takes about as long as to start a thread.
_SPARSE = 16  # elements for each rank. With fewer, a sort is faster than partitions.


@attrs.frozen
class HostSort(HostCall):
    """`ops.Sort` of the last axis by NumPy, or with one array of `ranks`, `ops.OrderStatistics`.

    For `positions`, the source must hold unsigned integers. No rank may be negative.
    """

    name: ClassVar[str] = "host_sort"

    source: Value
    ranks: tuple[Value, ...]
    positions: bool

    def infer(self) -> tuple[TensorType, ...]:
        shape = (self.source, *self.ranks)[-1].shape
        return (TensorType(DType.INT64 if self.positions else self.source.dtype, shape),)

    def compute_into(self, results: Sequence[Array], operands: Sequence[Array]) -> None:
        self.compute_on_threads(results, operands, 1)

    def compute_on_threads(
        self, results: Sequence[Array], operands: Sequence[Array], threads: int
    ) -> None:
        if results[0].size == 0:
            return
        arrays = [array.reshape(-1, array.shape[-1]) for array in (*results, *operands)]
        rows, length = arrays[1].shape
        threads = max(1, min(threads, 2 * rows * length // _THREADED))
        step, each = max(1, _CHUNK // length), max(1, threads // rows)
        chunks = ([array[k : k + step] for array in arrays] for k in range(0, rows, step))
        _run([functools.partial(self._sort_rows, each, *chunk) for chunk in chunks], threads)

    def _sort_rows(
        self, threads: int, result: Array, source: Array, ranks: Array | None = None
    ) -> None:
        wanted = None if ranks is None else _distinct(ranks)
        if self.positions:
            ordered = _stable_order(source, wanted, threads, result if ranks is None else None)
        else:
            ordered = result if ranks is None else np.empty_like(source)
            ordered[...] = source
            _arrange(ordered, wanted, threads)
        # NumPy copies nothing if the two are the same memory.
        result[...] = ordered if ranks is None else np.take_along_axis(ordered, ranks, 1)


def _run(tasks: Sequence[Callable[[], None]], threads: int) -> None:
    """NumPy lets other threads run while it sorts."""
    if threads == 1 or len(tasks) == 1:
        for task in tasks:
            task()
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda task: task(), tasks))


def _distinct(ranks: Array) -> Array:
    ordered = np.sort(ranks, None)
    return ordered.compress(np.append(True, ordered[1:] != ordered[:-1]))


def _arrange(rows: Array, wanted: Array | None, threads: int) -> None:
    """Sort each row in place, or at least put the right elements at the rising ranks `wanted`."""
    length = rows.shape[1]
    if (wanted is not None and not wanted.size) or _is_sorted(rows):
        return
    if wanted is not None and wanted.size * _SPARSE > length:
        wanted = None
    if rows.itemsize == 1:
        rows.sort(kind="stable")  # a radix sort
    elif wanted is not None:
        pivot = wanted[np.abs(wanted - length // 2).argmin()]
        rows.partition(pivot)
        _arrange(rows[:, :pivot], wanted[wanted < pivot], threads)
        _arrange(rows[:, pivot + 1 :], wanted[wanted > pivot] - pivot - 1, threads)
    elif threads > 1 and length >= _THREADED:
        share = threads // 2
        rows.partition(pivot := length * share // threads)
        parts = (rows[:, :pivot], share), (rows[:, pivot:], threads - share)
        _run([functools.partial(_arrange, part, None, own) for part, own in parts], 2)
    else:
        rows.sort()


def _is_sorted(rows: Array) -> bool:
    """A look at the start settles it for almost any rows that are not."""
    return all((part[:, :-1] <= part[:, 1:]).all() for part in (rows[:1, :32], rows))


def _stable_order(keys: Array, wanted: Array | None, threads: int, room: Array | None) -> Array:
    """An argsort of each row that is right at least at `wanted`. It may be made in `room`."""
    if keys.itemsize == 1:
        return np.argsort(keys, kind="stable")  # a radix sort
    least, length = keys.min(), keys.shape[1]
    key_bits, place_bits = int(keys.max() - least).bit_length(), (length - 1).bit_length()
    dropped = max(0, key_bits + place_bits - 64)
    if key_bits + place_bits < 32:
        packed = np.empty(keys.shape, np.uint32)
    else:
        packed = np.empty(keys.shape, np.uint64) if room is None else room.view(np.uint64)
    for start in range(0, length, _CHUNK):
        part = packed[:, start : start + _CHUNK]
        part[...] = keys[:, start : start + _CHUNK] - least
        if dropped:
            part >>= dropped
        part <<= place_bits
        part |= np.arange(start, start + part.shape[1], dtype=part.dtype)
    _arrange(packed, None if dropped else wanted, threads)
    ties = (packed[:, 1:] ^ packed[:, :-1]) < 2**place_bits if dropped else None
    packed &= 2**place_bits - 1
    order = packed.view(f"i{packed.itemsize}")
    if ties is not None and ties.any():
        _settle_ties(keys, order, ties)
    return order


def _settle_ties(keys: Array, order: Array, ties: Array) -> None:
    """Neighbours in `order` whose high bits were equal are put in the order of their whole keys."""
    is_tied = np.zeros(order.shape, bool)
    is_tied[:, 1:] = ties
    is_tied[:, :-1] |= ties
    for row in np.flatnonzero(ties.any(1)):
        places = order[row][is_tied[row]]
        whole = keys[row].take(places)
        if not _is_sorted(whole[None]):
            order[row][is_tied[row]] = places.take(np.argsort(whole, kind="stable"))


def _suits_a_network(node: ops.Sort | ops.OrderStatistics, context: Context) -> bool:
    """Overlapping windows always do, since NumPy would need a copy of each."""
    if not context.scheduler_for(Group(Graph.of(node))):
        return False
    length, size, base = node.source.shape[node.axis], node.source.type.size, node.source
    while isinstance(base.node, View):
        base = base.node.source
    is_few = nonnegative(_LEAST_ROWS * length - size - 1) and nonnegative(size - _NETWORK)
    is_short = nonnegative(_NETWORK - length)
    return not is_few and (is_short or not nonnegative(4 * base.type.size - size))


@attrs.frozen
class HostSorts(GraphPass):
    """On a CPU, replace each sort of a long axis by a host call of NumPy's."""

    name: ClassVar[str] = "host-sorts"

    def run(self, graph: Graph, context: Context) -> Graph:
        def on_host(node: Node) -> Sequence[Value] | None:
            if not isinstance(node, ops.Sort | ops.OrderStatistics):
                return None
            if _suits_a_network(node, context):
                return None
            source, *ranks = (ops.swap_axes(value, node.axis, -1) for value in node.inputs)
            # This checks the ranks, and counts the negative ones from the start.
            ranks = [ops.take_points(ops.arange(source.shape[-1]), [each]) for each in ranks]
            if node.positions:
                source = source if source.dtype.kind == "u" else ops.sort_keys(source)
            elif source.dtype.itemsize == 2:  # which NumPy sorts with no vectors
                source = ops.cast(
                    source, DType.FLOAT32 if source.dtype.kind == "f" else DType.INT32
                )
            result = HostSort(source, tuple(ranks), node.positions).output()
            return [ops.swap_axes(ops.cast(result, node.types[0].dtype), node.axis, -1)]

        return graph if context.traits.device_class is DeviceClass.GPU else graph.rewrite(on_host)
