"""Search contiguous rows on a CPU: `any`, `all`, and `argmin` or `argmax` of narrow integers.

To carry a position in each lane costs several times what the comparisons do. So a search takes
only the extreme of each block, and then looks for its position in the first block that had it.
It stops at a value that nothing can beat. True has all bits set, so `any` is such a maximum too.
"""

import contextlib
from collections.abc import Iterator

import attrs
import numpy as np

from treadle import ops
from treadle.ir import (
    Access,
    Assign,
    Buffer,
    Check,
    DeviceClass,
    DType,
    Expr,
    Gather,
    Graph,
    Index,
    IndexValue,
    Kernel,
    KernelBuilder,
    Let,
    Literal,
    LoopKind,
    Op,
    Permute,
    Reduce,
    State,
    Temp,
    Traits,
    Var,
    apply,
    below,
    ceil_div,
    minimum,
    unflatten,
)
from treadle.plugins.reduce._rows import ENOUGH_GROUPS, Rows
from treadle.schedule import Elements

_UNROLLED = 4  # vectors in a step
_STEPS = 16  # in a block. A longer one combines its lanes less often, but is longer to look through
_GROUP = 1 << 15  # elements, to repay claiming a group
_PARTS = 2 * ENOUGH_GROUPS  # of each row, if the rows are few and long
_NOWHERE = 127  # above the number of any vector in a block, and of any lane


def is_search(rows: Rows, traits: Traits) -> bool:
    group, (node,) = rows.group, rows.group.reductions
    match node:
        case Reduce(ops.Fold(Op.AND | Op.OR), [flags]) if flags.dtype is DType.BOOL:
            pass
        case Reduce(ops.ArgExtreme(), [x]) if x.dtype.kind in "iu" and x.dtype.itemsize <= 2:
            pass
        case _:
            return False
    domain, producers = group.domains[0], Graph(group.graph.inputs, node.operands).nodes
    return (
        traits.device_class is DeviceClass.CPU
        and not (isinstance(rows.length, int) and rows.length < _UNROLLED * rows.lanes(traits))
        and not rows.across_rows
        and group.contiguous(domain, domain.reduced) == domain.reduced
        and group.epilogue_refusal(node) is None
        # An element that is skipped must not be one that would have failed the call.
        and not any(isinstance(producer, Check | Gather) for producer in producers)
    )


def search_kernels(rows: Rows, traits: Traits) -> list[Kernel]:
    """One kernel, or for few long rows one that searches their parts and one that joins those."""
    (node,), lanes = rows.group.reductions, rows.lanes(traits)
    search = _Search(rows, node, lanes)
    builder = search.builder
    if not rows.are_few(traits):
        with _each_row(builder, rows.count, rows.length) as row:
            _finish(builder, rows, row, search.run(row, 0, search.blocks))
        return [builder.finish()]
    states = [Buffer(part.dtype, (rows.count, _PARTS), label="partial") for part in node.identity]
    row, part = builder.group(rows.count), builder.group(_PARTS)
    share = ceil_div(search.blocks, _PARTS)
    for buffer, found in zip(states, search.run(row, part * share, share), strict=True):
        builder.store(buffer[row, part], found)
    joiner = KernelBuilder("reduce")
    with _each_row(joiner, rows.count, _PARTS) as row:
        totals = tuple(_variable(joiner, empty) for empty in node.identity)
        with joiner.loop(_PARTS) as part:
            state = tuple(joiner.load(buffer[row, part]) for buffer in states)
            combined = [joiner.let(new) for new in node.reducer.combine(totals, state)]
            joiner.emit(*map(Assign, totals, combined))
        _finish(joiner, rows, row, totals)
    return [builder.finish(), joiner.finish()]


@contextlib.contextmanager
def _each_row(builder: KernelBuilder, count: Index, length: Index) -> Iterator[Index]:
    height = max(1, _GROUP // length) if isinstance(length, int) else 8
    first = builder.group(ceil_div(count, height)) * height
    with builder.loop(height, stop=count - first) as step, builder.when(below(first + step, count)):
        yield first + step


def _finish(builder: KernelBuilder, rows: Rows, row: Index, state: State) -> None:
    (node,) = rows.group.reductions
    results = [builder.let(result) for result in node.reducer.finish(state)]
    rows.group.store_epilogue(builder, node, unflatten(row, node.types[0].shape), results)


def _variable(builder: KernelBuilder, value: Expr) -> Temp:
    builder.emit(Let(temp := Temp(value.dtype, 1), value))
    return temp


@attrs.frozen
class _Search:
    rows: Rows
    node: Reduce
    lanes: int
    builder: KernelBuilder = attrs.Factory(lambda: KernelBuilder("reduce"))

    @property
    def op(self) -> Op:
        assert isinstance(self.node.reducer, ops.Fold | ops.ArgExtreme)
        return Op.MAX if self.node.reducer.op in (Op.MAX, Op.OR) else Op.MIN

    @property
    def dtype(self) -> DType:
        """That of the extremes. Flags from a comparison of wide types keep wide lanes."""
        if (own := self.node.operands[0].dtype) is not DType.BOOL:
            return own
        return DType.UINT8 if self.lanes >= 16 else DType.UINT32

    @property
    def limits(self) -> tuple[Literal, Literal]:
        """The value that beats nothing, and the one that nothing beats."""
        limits = np.iinfo(self.dtype.numpy)
        low, high = Literal(limits.min, self.dtype), Literal(limits.max, self.dtype)
        return (low, high) if self.op is Op.MAX else (high, low)

    @property
    def vectors(self) -> int:
        """Those of a block. Blocks of a known row are as short as still covers it."""
        if not isinstance(length := self.rows.length, int):
            return _STEPS * _UNROLLED
        step = _UNROLLED * self.lanes
        blocks = ceil_div(length, _STEPS * step)
        return min(ceil_div(length, blocks * step), length // step) * _UNROLLED

    @property
    def blocks(self) -> Index:
        return ceil_div(self.rows.length, self.vectors * self.lanes)

    def _start(self, block: Index) -> Index:
        """A last block of a known row overlaps the one before it, which costs less than a mask."""
        size, length = self.vectors * self.lanes, self.rows.length
        return minimum(block * size, length - size) if isinstance(length, int) else block * size

    def run(self, row: Index, first: Index, count: Index) -> State:
        """The reducer's state after `count` blocks of a row, from the block `first` on."""
        builder, (_, unbeatable), stop = self.builder, self.limits, self.blocks - first
        # The first vector is often enough, so it goes ahead as the block number -1.
        best = _variable(builder, self._extreme(row, self._start(first), 1))
        winner = _variable(builder, Literal(-1, DType.INT64))
        is_open = apply(Op.NE, best, unbeatable)
        with builder.when(is_open), builder.loop(count, stop=stop) as block, builder.when(is_open):
            found = self._extreme(row, self._start(first + block), self.vectors)
            with builder.when(best < found if self.op is Op.MAX else found < best):
                builder.emit(Assign(best, found), Assign(winner, IndexValue(block)))
        if not isinstance(self.node.reducer, ops.ArgExtreme):
            return (apply(Op.NE, best, 0),)
        position = _variable(builder, Literal(0, DType.INT64))
        with builder.when(winner < 0):
            builder.emit(Assign(position, self._position(row, self._start(first), 1, best)))
        with builder.when(winner >= 0):
            start = self._start(first + builder.index(winner, count))
            builder.emit(Assign(position, self._position(row, start, self.vectors, best)))
        return best, position.cast(self.node.reducer.positions)

    @contextlib.contextmanager
    def _elements(
        self, row: Index, start: Index, vectors: int
    ) -> Iterator[tuple[Expr, Index, Index]]:
        """Each element of some vectors, with its vector and its lane."""
        builder, length, copies = self.builder, self.rows.length, min(vectors, _UNROLLED)
        (operand,), axes = self.node.operands, self.node.axes
        with (
            builder.loop(vectors // copies) as step,
            builder.loop(copies, LoopKind.UNROLL) as copy,
            builder.loop(self.lanes, LoopKind.VECTOR) as lane,
        ):
            vector = step * copies + copy
            column = start + vector * self.lanes + lane
            kept = iter(unflatten(row, self.node.types[0].shape))
            reduced = iter(unflatten(column, [operand.shape[axis] for axis in axes]))
            at = tuple(next(reduced if k in axes else kept) for k in range(len(operand.shape)))
            with builder.when(() if isinstance(length, int) else below(column, length)):
                element = Elements(builder, self.rows.group.sources).get(operand, at)
                if element.dtype is DType.BOOL:
                    true = Literal(np.iinfo(self.dtype.numpy).max, self.dtype)
                    element = apply(Op.SELECT, element, true, 0)
                yield element, vector, lane

    def _filled(self, value: Expr) -> Buffer:
        buffer = self.builder.private(self.dtype, [self.lanes], "state")
        with self.builder.loop(self.lanes, LoopKind.VECTOR) as lane:
            self.builder.store(buffer[lane,], value)
        return buffer

    def _across_lanes(self, op: Op, buffer: Buffer) -> Expr:
        builder, lane, distance = self.builder, Var(self.lanes), self.lanes
        vector = builder.load(Access(buffer, (lane,), (), lane))
        while (distance := distance // 2) > 0:
            others = Permute(vector, tuple(k ^ distance for k in range(self.lanes)))
            vector = builder.let(apply(op, vector, others))
        return builder.let(Permute(vector, (0,)))

    def _extreme(self, row: Index, start: Index, vectors: int) -> Expr:
        builder, extremes = self.builder, self._filled(self.limits[0])
        with self._elements(row, start, vectors) as (element, _, lane):
            builder.store(extremes[lane,], apply(self.op, builder.load(extremes[lane,]), element))
        return self._across_lanes(self.op, extremes)

    def _position(self, row: Index, start: Index, vectors: int, wanted: Expr) -> Expr:
        """That of the first element that equals `wanted`: first its vector, and then its lane."""
        builder, nowhere = self.builder, Literal(_NOWHERE, self.dtype)
        firsts = self._filled(nowhere)
        with self._elements(row, start, vectors) as (element, vector, lane):
            found = apply(Op.SELECT, apply(Op.EQ, element, wanted), vector, nowhere)
            builder.store(firsts[lane,], apply(Op.MIN, builder.load(firsts[lane,]), found))
        first_vector = self._across_lanes(Op.MIN, firsts)
        with builder.loop(self.lanes, LoopKind.VECTOR) as lane:
            is_there = apply(Op.EQ, builder.load(firsts[lane,]), first_vector)
            builder.store(firsts[lane,], apply(Op.SELECT, is_there, lane, nowhere))
        first_lane = self._across_lanes(Op.MIN, firsts).cast(DType.INT64)
        return IndexValue(start) + first_vector.cast(DType.INT64) * self.lanes + first_lane
