"""Sort many short rows side by side: one in each lane of a CPU's vector, or in each GPU thread.

A tile of rows is read into a private array as integer keys, through the group's views, so the
windows of a median filter are never stored. Batcher's merge exchange (Knuth's algorithm 5.2.2M)
then sorts it with no branch. Each of its passes is a loop, so the code hardly grows with the rows.
"""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import (
    Buffer,
    DeviceClass,
    DType,
    Expr,
    Index,
    Kernel,
    KernelBuilder,
    LoopKind,
    Op,
    Traits,
    Value,
    apply,
    at_least,
    below,
    ceil_div,
    product,
    tile_size,
    unflatten,
)
from treadle.ops import OrderStatistics, Sort
from treadle.pipeline import Candidate, Scheduler
from treadle.schedule import Elements, Group

_LONGEST = {DeviceClass.CPU: 4096, DeviceClass.GPU: 256}  # elements in a row
_UNROLLED = 16  # elements. A tile of such rows stays in registers.
_LEAST_RUN = 32  # rows that lanes run along. With fewer, the last vector would waste much.
_CHUNK = 8192  # elements in a CPU group, to repay claiming it
_THREADS = 64


@attrs.frozen
class SortingNetwork(Scheduler):
    """A sort or the order statistics of short rows, with their producers."""

    name: ClassVar[str] = "sorting-network"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or len(group.opaque) != 1:
            return "it is not one op with elementwise producers"
        if not isinstance(node := group.opaque[0], Sort | OrderStatistics):
            return "it is not a sort"
        if group.graph.outputs != node.outputs:
            return "a sort takes no epilogue and has no other outputs"
        if node.source.type.size == 0 or node.types[0].size == 0:
            return "it has nothing to store"
        length, longest = node.source.shape[node.axis], _LONGEST[traits.device_class]
        if not isinstance(length, int) or length > longest:
            return f"its rows are not sure to have at most {longest} elements"
        return None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        assert isinstance(node, Sort | OrderStatistics)
        yield [_Sorter(group, node, traits).kernel()]


def _passes(length: int) -> Iterator[tuple[int, int, int]]:
    """Knuth's `p`, `d` and `r`: a pass orders elements `i` and `i + d` wherever `i & p == r`."""
    powers = [1 << k for k in reversed(range((length - 1).bit_length()))]
    for bit in powers:
        yield bit, bit, 0
        yield from ((bit, power - bit, bit) for power in powers if power > bit)


def _to_key(element: Expr, key: DType, *, merges_zeros: bool) -> Expr:
    """A signed integer in the order of the elements. Every NaN gets the greatest."""
    greatest = 2 ** (8 * key.itemsize - 1) - 1
    if element.dtype.kind == "u" and element.dtype.itemsize == key.itemsize:
        return apply(Op.XOR, element.bitcast(key), -1 - greatest)
    if element.dtype.kind != "f":
        return element.cast(key)
    bits = element.cast(element.dtype.accumulator).bitcast(key)
    size = bits & greatest
    signed = apply(Op.SELECT, bits < 0, -size if merges_zeros else ~size, size)
    return apply(Op.SELECT, apply(Op.NE, element, element), greatest, signed)


def _from_key(key: Expr, dtype: DType) -> Expr:
    greatest = 2 ** (8 * key.dtype.itemsize - 1) - 1
    if dtype.kind == "u" and dtype.itemsize == key.dtype.itemsize:
        return apply(Op.XOR, key, -1 - greatest).bitcast(dtype)
    if dtype.kind != "f":
        return key.cast(dtype)
    bits = apply(Op.SELECT, key < 0, apply(Op.XOR, key, greatest), key)
    return bits.bitcast(dtype.accumulator).cast(dtype)


class _Sorter:
    """The other axes are split in two. Lanes or threads run along the inner ones, as `columns`."""

    def __init__(self, group: Group, node: Sort | OrderStatistics, traits: Traits) -> None:
        self._group, self._node, self._traits = group, node, traits
        self._builder = builder = KernelBuilder("sort")
        shape, axis = node.source.shape, node.axis
        length = shape[axis]
        assert isinstance(length, int)
        self._length = length
        self._kind = LoopKind.UNROLL if length <= _UNROLLED else LoopKind.SERIAL
        self._outer, self._inner = [*shape[:axis], *shape[axis + 1 :]], list[Index]()
        while self._outer and isinstance(run := product(self._inner), int) and run < _LEAST_RUN:
            self._inner.insert(0, self._outer.pop())
        self._columns = product(self._inner)
        key = DType.INT64 if node.source.dtype.itemsize == 8 else DType.INT32
        is_cpu = traits.device_class is DeviceClass.CPU
        self._lanes = tile_size(self._columns, traits.lanes(key)) if is_cpu else 1
        self._keys = builder.private(key, [length, self._lanes], "keys")
        self._tiles: list[Buffer] = [self._keys]
        if node.positions:
            self._tiles.append(builder.private(key, [length, self._lanes], "places"))

    def kernel(self) -> Kernel:
        builder, columns, lanes = self._builder, self._columns, self._lanes
        row = builder.group(product(self._outer))
        if self._traits.device_class is DeviceClass.GPU:
            threads = tile_size(columns, min(_THREADS, self._traits.max_threads))
            column = builder.group(ceil_div(columns, threads)) * threads + builder.thread(threads)
            with builder.when(below(column, columns)):
                self._sort_tile(row, column)
        else:
            tiles = tile_size(ceil_div(columns, lanes), ceil_div(_CHUNK, self._length * lanes))
            start = builder.group(ceil_div(columns, tiles * lanes)) * tiles * lanes
            with builder.loop(tiles, stop=ceil_div(columns - start, lanes)) as tile:
                self._sort_tile(row, start + tile * lanes)
        return builder.finish()

    def _sort_tile(self, row: Index, first: Index) -> None:
        builder, node, length = self._builder, self._node, self._length
        with (
            builder.when(at_least(first + self._lanes - 1, self._columns)),
            builder.loop(length, self._kind) as k,
            builder.loop(self._lanes, LoopKind.VECTOR) as lane,
        ):
            for tile in self._tiles:  # lanes past the last row are sorted too
                builder.store(tile[k, lane], 0)
        with self._elements(row, first, length) as (k, lane, at):
            element = self._get(node.source, at)
            key = _to_key(element, self._keys.dtype, merges_zeros=node.positions)
            builder.store(self._keys[k, lane], key)
            if node.positions:
                builder.store(self._tiles[1][k, lane], k)
        for bit, distance, offset in _passes(length):
            blocks, rest = divmod(max(length - distance - offset, 0), 2 * bit)
            with (
                builder.loop(blocks * bit + min(rest, bit), self._kind) as pair,
                builder.loop(self._lanes, LoopKind.VECTOR) as lane,
            ):
                low = pair + pair // bit * bit + offset
                self._order(low, low + distance, lane)
        result = self._group.results[node.output()]
        with self._elements(row, first, result.shape[node.axis]) as (k, lane, at):
            if isinstance(node, OrderStatistics):
                k = builder.index(self._get(node.ranks, at), length)
            found = builder.load(self._tiles[-1][k, lane])
            builder.store(result[at], _from_key(found, result.dtype))

    @contextlib.contextmanager
    def _elements(
        self, row: Index, first: Index, count: Index
    ) -> Iterator[tuple[Index, Index, tuple[Index, ...]]]:
        """Loop over a tile: a place along the axis, a lane, and all the indices of that element."""
        builder, axis = self._builder, self._node.axis
        is_short = isinstance(count, int) and count <= _UNROLLED
        with (
            builder.loop(self._lanes, LoopKind.VECTOR) as lane,
            builder.when(below(first + lane, self._columns)),
            builder.loop(count, self._kind if is_short else LoopKind.SERIAL) as k,
        ):
            others = (*unflatten(row, self._outer), *unflatten(first + lane, self._inner))
            yield k, lane, (*others[:axis], k, *others[axis:])

    def _get(self, value: Value, at: tuple[Index, ...]) -> Expr:
        return Elements(self._builder, self._group.sources).get(value, at)

    def _order(self, low: Index, high: Index, lane: Index) -> None:
        """Exchange two elements if they are out of order. Their places settle a tie."""
        builder = self._builder
        pairs = [[builder.load(tile[k, lane]) for k in (low, high)] for tile in self._tiles]
        (a, b), (here, there) = pairs[0], pairs[-1]
        if not self._node.positions:
            builder.store(self._keys[low, lane], apply(Op.MIN, a, b))
            builder.store(self._keys[high, lane], apply(Op.MAX, a, b))
            return
        swaps = builder.let((b < a) | (apply(Op.EQ, a, b) & (there < here)))
        for tile, (x, y) in zip(self._tiles, pairs, strict=True):
            change = builder.let(apply(Op.SELECT, swaps, apply(Op.XOR, x, y), 0))
            builder.store(tile[low, lane], apply(Op.XOR, x, change))
            builder.store(tile[high, lane], apply(Op.XOR, y, change))
