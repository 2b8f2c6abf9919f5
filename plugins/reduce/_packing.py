"""Schedule `x[mask]` on a CPU as one pass, a block at a time.

A block that is all selected is copied in vectors, and one with nothing selected is skipped. In any
other, every element is stored at the next free place, and only a selected one moves that place on.
So a mask that is true at random causes no branch that the processor could guess wrong.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import ClassVar

import attrs

from treadle.ir import (
    Assign,
    BindIndex,
    DeviceClass,
    DType,
    Expr,
    Index,
    IndexValue,
    Kernel,
    KernelBuilder,
    Let,
    Literal,
    LoopKind,
    Map,
    Op,
    Temp,
    Traits,
    Value,
    Var,
    apply,
    at_most,
    ceil_div,
    product,
    unflatten,
)
from treadle.ops import Compress
from treadle.pipeline import Candidate, Scheduler
from treadle.schedule import Elements, Group, vector_loop

_BLOCK = 32  # elements. A longer block costs less to count, but is more often mixed.
_SHORT_ROWS = (2, 3, 4)  # elements, such as a complex number's parts or a point's coordinates
_FEW_COLUMNS = 16  # a loop along such short rows would cost more than their elements
_ROW_BLOCK = 512  # rows of few columns, which stay in the cache from one column to the next


def _places_in_row(node: Compress) -> list[tuple[int, ...]] | None:
    """The last indices of what one element of the mask selects, if that is little."""
    if node.source.shape == node.mask.shape:
        return [()]
    width = node.source.shape[-1]
    if node.axis == 0 and node.source.shape[:-1] == node.mask.shape and width in _SHORT_ROWS:
        assert isinstance(width, int)
        return [(k,) for k in range(width)]
    return None


def _selects_few_columns(node: Compress) -> bool:
    width = node.source.shape[-1] if node.source.shape[node.axis :] == node.mask.shape else None
    return node.axis > 0 and len(node.mask.shape) == 1 and width in range(1, _FEW_COLUMNS + 1)


@attrs.frozen
class Packing(Scheduler):
    """A selection of single elements or of short rows by a mask, or of a few columns, on a CPU."""

    name: ClassVar[str] = "compress"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or len(group.opaque) != 1:
            return "it is not one op with elementwise producers"
        if not isinstance(node := group.opaque[0], Compress):
            return "it is not a compress"
        producers = (n for n in group.graph.nodes if isinstance(n, Map) and n.types[0].shape)
        if any(producer.op not in node.quick_ops for producer in producers):
            return "one of its producers is worth a kernel that runs in vectors"
        is_short = _places_in_row(node) is not None or _selects_few_columns(node)
        if not is_short or group.graph.outputs != node.outputs:
            return "it selects long slices, or has other outputs"
        if node.source.type.size == 0 or node.count == 0:
            return "it has nothing to store"
        return "one thread of a GPU is too slow" if traits.device_class is DeviceClass.GPU else None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        assert isinstance(node, Compress)
        if row := _places_in_row(node):
            yield [_Packer(group, node, row, group.lanes(traits)).kernel()]
        else:
            yield [_by_columns(group, node)]


def _by_columns(group: Group, node: Compress) -> Kernel:
    """`x[..., mask]`: threads share the rows, and copy a block of them a column at a time."""
    builder, place, result = (
        KernelBuilder("compress"),
        Temp(DType.INT64),
        group.results[node.output()],
    )
    *others, width = node.source.shape
    rows = product(others)
    top = builder.group(ceil_div(rows, _ROW_BLOCK)) * _ROW_BLOCK
    builder.emit(Let(place, Literal(0, DType.INT64)))
    with (
        builder.loop(width) as column,
        builder.when(Elements(builder, group.sources).get(node.mask, (column,))),
    ):
        builder.emit(BindIndex(free := Var(node.count), place, node.failure))
        with builder.loop(_ROW_BLOCK, stop=rows - top) as row:
            at = unflatten(top + row, others)
            element = Elements(builder, group.sources).get(node.source, (*at, column))
            builder.store(result[(*at, free + 0)], element)
        builder.emit(Assign(place, place + 1))
    builder.check(apply(Op.EQ, place, IndexValue(node.count)), node.failure.message)
    return builder.finish()


@attrs.frozen
class _Packer:
    group: Group
    node: Compress
    row: list[tuple[int, ...]]
    lanes: int
    builder: KernelBuilder = attrs.Factory(lambda: KernelBuilder("compress"))
    place: Temp = attrs.Factory(lambda: Temp(DType.INT64, 1))
    """How many elements have been selected so far."""

    def kernel(self) -> Kernel:
        builder, node = self.builder, self.node
        builder.emit(Let(self.place, Literal(0, DType.INT64)))
        with contextlib.ExitStack() as loops:
            row = [loops.enter_context(builder.loop(extent)) for extent in node.mask.shape[:-1]]
            length = product(node.mask.shape[-1:])
            start = loops.enter_context(builder.loop(ceil_div(length, _BLOCK))) * _BLOCK

            def at(offset: Index) -> tuple[Index, ...]:
                return (*row, start + offset)[: len(node.mask.shape)]

            # A last block that is not whole goes one by one, as if its mask were mixed.
            builder.emit(Let(selected := Temp(DType.INT64, 1), Literal(1, DType.INT64)))
            with builder.when(at_most(start + _BLOCK, length)):
                builder.emit(Assign(selected, self._count(at)))
                with builder.when(apply(Op.EQ, selected, _BLOCK)):
                    self._copy(at)
            with (
                builder.when((selected > 0) & (selected < _BLOCK)),
                builder.loop(_BLOCK, stop=length - start) as offset,
            ):
                self._step(at(offset))
        builder.check(apply(Op.EQ, self.place, IndexValue(node.count)), node.failure.message)
        return builder.finish()

    def _get(self, value: Value, at: tuple[Index, ...]) -> Expr:
        return Elements(self.builder, self.group.sources).get(value, at)

    def _free(self) -> Index:
        self.builder.emit(BindIndex(free := Var(self.node.count), self.place, self.node.failure))
        return free + 0

    def _count(self, at: Callable[[Index], tuple[Index, ...]]) -> Expr:
        builder, lanes = self.builder, self.lanes
        counts = builder.private(DType.INT32, [lanes], "counts")
        with builder.loop(lanes, LoopKind.VECTOR) as lane:
            builder.store(counts[lane,], 0)
        with builder.loop(_BLOCK // lanes) as vector, builder.loop(lanes, LoopKind.VECTOR) as lane:
            one = self._get(self.node.mask, at(vector * lanes + lane)).cast(DType.INT32)
            builder.store(counts[lane,], builder.load(counts[lane,]) + one)
        total = functools.reduce(operator.add, (builder.load(counts[k,]) for k in range(lanes)))
        return total.cast(DType.INT64)

    def _copy(self, at: Callable[[Index], tuple[Index, ...]]) -> None:
        builder, node, free = self.builder, self.node, self._free()
        with (
            builder.when(at_most(free + _BLOCK, node.count)),
            vector_loop(builder, _BLOCK, self.lanes if len(self.row) == 1 else 1) as offset,
        ):
            self._store(free + offset, [self._get(node.source, at(offset) + k) for k in self.row])
        builder.emit(Assign(self.place, self.place + _BLOCK))

    def _store(self, place: Index, row: list[Expr]) -> None:
        for k, element in zip(self.row, row, strict=True):
            self.builder.store(self.group.results[self.node.output()][(place, *k)], element)

    def _step(self, at: tuple[Index, ...]) -> None:
        builder, node, elements = (
            self.builder,
            self.node,
            Elements(self.builder, self.group.sources),
        )
        row = [elements.get(node.source, at + k) for k in self.row]
        is_selected = elements.get(node.mask, at)
        with builder.when(self.place < IndexValue(node.count)):  # true until the last selected one
            self._store(self._free(), row)
        builder.emit(Assign(self.place, self.place + is_selected.cast(DType.INT64)))
