"""Schedule a scan, with its producers and its epilogue.

A row is scanned a run at a time, and a carry holds all that came before the run, so rounding
errors grow with the number of runs and not with the length. Only a sum of floats gains by that,
and a product could overflow after a zero, so elsewhere each run starts from the carry. A long row
is cut into parts: one kernel finds their totals, and in the next each part starts from the totals
before it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import attrs

from treadle.ir import (
    Apply,
    Buffer,
    DeviceClass,
    Index,
    IndexValue,
    Kernel,
    KernelBuilder,
    Literal,
    LoopKind,
    Op,
    Scan,
    State,
    Temp,
    Traits,
    at_least,
    below,
    ceil_div,
    expressions,
    maximum,
    product,
    tile_size,
    unflatten,
)
from treadle.ops import Fold, LogSumExp
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.reduce._rows import lanes_for
from treadle.schedule import Elements, Group

_RUN = 128  # a longer run rounds more within itself, and a shorter one more in the carry
_LEAST_PART = 16384  # elements. A smaller part gives more groups, and more totals for each to add
_MOST_PARTS = 1024  # of a row of constant length
_THREADS = 256
_STRETCH = 4  # neighbouring elements that one thread takes when threads share a row


@attrs.frozen
class BlockedScan(Scheduler):
    """Lanes or threads run across rows. On a GPU, threads share a contiguous row instead."""

    name: ClassVar[str] = "scan"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or [type(node) for node in group.opaque] != [Scan]:
            return "it is not one scan with elementwise ops"
        return group.epilogue_refusal(group.opaque[0])

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        assert isinstance(node, Scan)
        shape = node.types[0].shape
        length, planes, width = shape[node.axis], shape[: node.axis], shape[node.axis + 1 :]
        part = _LEAST_PART
        while isinstance(length, int) and part * _MOST_PARTS < length:
            part *= 2
        parts = ceil_div(length, part)
        totals_shape = product(planes), maximum(parts - 1, 0), product(width)
        totals = [Buffer(state.dtype, totals_shape, label="totals") for state in node.identity]
        scan = _Scan(group, node, traits, tile_size(length, part), totals)
        first = [] if parts == 1 else [scan.kernel(maximum(parts - 1, 0), final=False)]
        yield [*first, scan.kernel(parts, final=True)]


@attrs.frozen
class _States:
    """An array of states."""

    builder: KernelBuilder
    buffers: Sequence[Buffer]

    def __getitem__(self, at: tuple[Index, ...]) -> State:
        return tuple(self.builder.load(buffer[at]) for buffer in self.buffers)

    def __setitem__(self, at: tuple[Index, ...], state: State) -> None:
        for buffer, part in zip(self.buffers, list(map(self.builder.let, state)), strict=True):
            self.builder.store(buffer[at], part)


@attrs.frozen
class _Row:
    """One part of one row, in the kernel that is being built."""

    scan: "_Scan"
    builder: KernelBuilder
    plane: Index
    part: Index
    column: Index

    def _indices(self, offset: Index) -> tuple[Index, ...]:
        shape, axis = self.scan.node.types[0].shape, self.scan.node.axis
        outer = unflatten(self.plane, shape[:axis])
        inner = unflatten(self.column, shape[axis + 1 :])
        return (*outer, self.part * self.scan.part + offset, *inner)

    def read(self, offset: Index) -> State:
        node, indices = self.scan.node, self._indices(offset)
        elements = Elements(self.builder, self.scan.group.sources)
        operands = tuple(elements.get(value, indices) for value in node.operands)
        return node.reducer.lift(operands, IndexValue(indices[node.axis]))

    def write(self, offset: Index, state: State) -> None:
        node = self.scan.node
        results = node.reducer.finish(tuple(map(self.builder.let, state)))
        self.scan.group.store_epilogue(self.builder, node, self._indices(offset), results)

    def total(self, part: Index) -> tuple[Index, ...]:
        return self.plane, part, self.column


@attrs.frozen
class _Scan:
    group: Group
    node: Scan
    traits: Traits
    part: int
    totals: list[Buffer]

    @property
    def identity(self) -> State:
        """An empty sum is 0.0, but no prefix is empty, and only -0.0 leaves -0.0 as it is."""
        state = self.node.identity
        return (Literal(-0.0, state[0].dtype),) if self.node.reducer == Fold(Op.ADD) else state

    def _states(self, builder: KernelBuilder, make: Callable[..., Buffer], *shape: int) -> _States:
        return _States(builder, [make(p.dtype, shape, "state") for p in self.node.identity])

    def kernel(self, parts: Index, *, final: bool) -> Kernel:
        """The results if `final`, and else the total of each part."""
        builder, (planes, _, width) = KernelBuilder("scan"), self.totals[0].shape
        part, threads = builder.group(parts), min(_THREADS, self.traits.max_threads)
        on_gpu = self.traits.device_class is DeviceClass.GPU
        if on_gpu and width == 1 and self.part > 4 * _STRETCH:
            row = _Row(self, builder, builder.group(planes), part, 0)
            self._along_row(row, min(threads, self.part // _STRETCH), final=final)
        elif not (final or on_gpu) and width == 1 and self.commutes:
            self._total_in_lanes(_Row(self, builder, builder.group(planes), part, 0))
        else:
            self._across_rows(builder, part, parts, final=final)
        return builder.finish()

    @property
    def commutes(self) -> bool:
        """Whether a total may take its elements in any order."""
        reducer = self.node.reducer
        return isinstance(reducer, Fold | LogSumExp) and reducer != Fold(Op.MUL)

    def _total_in_lanes(self, row: _Row) -> None:
        """The total of a whole part of a contiguous row."""
        builder, combine = row.builder, self.node.reducer.combine
        lanes = self.group.lanes(self.traits)
        states, run = (self._states(builder, builder.private, lanes) for _ in range(2))
        each_lane = functools.partial(builder.loop, lanes, LoopKind.VECTOR)
        with each_lane() as lane:
            states[lane,] = self.identity
        with builder.loop(self.part // (_RUN * lanes)) as number:
            with each_lane() as lane:
                run[lane,] = self.identity
            with builder.loop(_RUN) as step, each_lane() as lane:
                run[lane,] = combine(run[lane,], row.read((number * _RUN + step) * lanes + lane))
            with each_lane() as lane:
                states[lane,] = combine(states[lane,], run[lane,])
        total = states[0,]
        for number in range(1, lanes):
            total = tuple(map(builder.let, combine(total, states[number,])))
        _States(builder, self.totals)[row.total(row.part)] = total

    def _across_rows(
        self, builder: KernelBuilder, part: Index, parts: Index, *, final: bool
    ) -> None:
        """Each lane or thread scans a row of its own."""
        planes, _, width = self.totals[0].shape
        across = width != 1
        count = width if across else planes
        plane = builder.group(planes) if across else 0
        if self.traits.device_class is DeviceClass.GPU:
            lanes, vectors, block = 1, 1, tile_size(count, min(_THREADS, self.traits.max_threads))
            first = builder.group(ceil_div(count, block)) * block + builder.thread(block)
        else:  # rows that lie apart still overlap their chains of dependent operations
            lanes = lanes_for(count, self.group.lanes(self.traits)) if across else 1
            whole = ceil_div(count, lanes)
            vectors = whole if isinstance(whole, int) and 0 < whole < 8 else 4
            first = builder.group(ceil_div(count, lanes * vectors)) * lanes * vectors

        @contextlib.contextmanager
        def rows() -> Iterator[tuple[_Row, tuple[Index, ...]]]:
            with (
                builder.loop(vectors, LoopKind.UNROLL) as vector,
                builder.loop(lanes, LoopKind.VECTOR) as lane,
                builder.when(below(first + vector * lanes + lane, count)),
            ):
                number = first + vector * lanes + lane
                place = (plane, part, number) if across else (number, part, 0)
                yield _Row(self, builder, *place), (vector, lane)

        carry, run = (self._states(builder, builder.private, vectors, lanes) for _ in range(2))
        combine, totals = self.node.reducer.combine, _States(builder, self.totals)
        with rows() as (row, at):
            carry[at] = self.identity
        if final and parts != 1:
            with builder.loop(parts - 1, stop=part) as earlier, rows() as (row, at):
                carry[at] = combine(carry[at], totals[row.total(earlier)])
        length, remaining = min(_RUN, self.part), self._remaining(part)
        in_order = self.part <= _RUN or not self._adds_floats()

        def prefix(at: tuple[Index, ...]) -> State:
            return run[at] if in_order else combine(carry[at], run[at])

        with builder.loop(self.part // length, stop=ceil_div(remaining, length)) as run_number:
            with rows() as (row, at):
                run[at] = carry[at] if in_order else self.identity
            start = run_number * length
            with builder.loop(length, stop=remaining - start) as step, rows() as (row, at):
                run[at] = combine(run[at], row.read(start + step))
                if final:
                    row.write(start + step, prefix(at))
            with rows() as (row, at):
                carry[at] = prefix(at)
        if not final:
            with rows() as (row, at):
                totals[row.total(part)] = carry[at]

    def _adds_floats(self) -> bool:
        left, right = (tuple(Temp(part.dtype) for part in self.identity) for _ in range(2))
        steps = (e for part in self.node.reducer.combine(left, right) for e in expressions(part))
        sums = (e for e in steps if isinstance(e, Apply) and e.op in (Op.ADD, Op.SUB, Op.FMA))
        return any(e.dtype.kind == "f" for e in sums)

    def _remaining(self, part: Index) -> Index:
        """How many elements of a row lie at or after the start of a part."""
        return self.node.types[0].shape[self.node.axis] - part * self.part

    def _along_row(self, row: _Row, threads: int, *, final: bool) -> None:
        """Each thread scans a stretch, and a Hillis-Steele scan joins the stretches' totals."""
        builder, identity, combine = row.builder, self.identity, self.node.reducer.combine
        rounds = threads.bit_length() - 1
        threads = 2**rounds
        thread, length = builder.thread(threads), threads * _STRETCH
        remaining = self._remaining(row.part)
        carry, own = (self._states(builder, builder.private) for _ in range(2))
        prefixes = self._states(builder, builder.private, _STRETCH)
        shared = self._states(builder, builder.local, threads)
        totals = _States(builder, self.totals)
        carry[()] = identity
        if final and (parts := self.totals[0].shape[1]) != 0:
            with builder.loop(parts, stop=row.part) as earlier:
                carry[()] = combine(carry[()], totals[row.total(earlier)])
        with builder.loop(self.part // length, stop=ceil_div(remaining, length)) as number:
            start = number * length + thread * _STRETCH
            count = remaining - start
            own[()] = identity
            with builder.loop(_STRETCH, LoopKind.UNROLL) as k, builder.when(below(k, count)):
                own[()] = combine(own[()], row.read(start + k))
                prefixes[k,] = own[()]
            shared[thread,] = own[()]
            for distance in (2**k for k in range(rounds)):
                with builder.when(at_least(thread, distance)):
                    own[()] = combine(shared[thread - distance,], own[()])
                shared[thread,] = own[()]
            if final:
                own[()] = carry[()]
                with builder.when(at_least(thread, 1)):
                    own[()] = combine(own[()], shared[thread - 1,])
                with builder.loop(_STRETCH, LoopKind.UNROLL) as k, builder.when(below(k, count)):
                    row.write(start + k, combine(own[()], prefixes[k,]))
            carry[()] = combine(carry[()], shared[threads - 1,])
        if not final:
            with builder.when(below(thread, 1)):
                totals[row.total(row.part)] = carry[()]
