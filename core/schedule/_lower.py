"""Turn scheduled stages into kernels.

A stage's results are stored by its own loops, not by its dimensions. A reader replays the
stage's splits and merges on the element that it wants. Along a loop that the two share, that
must give the current iteration; this one check makes `ComputeAt` sound.

Guards stay inside a stage's innermost loops, so none surrounds a place that needs a barrier.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from treadle._errors import ScheduleError
from treadle.ir import (
    SUBGROUP,
    Access,
    Buffer,
    DType,
    Expr,
    Holds,
    Index,
    IndexValue,
    Kernel,
    KernelBuilder,
    Load,
    LoopKind,
    Mask,
    Reduce,
    Space,
    State,
    Value,
    Var,
    at_most,
    flatten,
    minimum,
    nonnegative,
    simplify_mask,
    stride,
    substitute,
    variables,
)
from treadle.schedule._combine import Threads, combine_lanes, load_state, store_state
from treadle.schedule._elements import Element, Elements
from treadle.schedule._group import Group
from treadle.schedule._stage import THREAD_ROLES, Axis, Role, Stage
from treadle.schedule._tensorize import Tile, each_element, iteration_at

_LOOP_KINDS = {
    Role.SERIAL: LoopKind.SERIAL,
    Role.UNROLL: LoopKind.UNROLL,
    Role.VECTOR: LoopKind.VECTOR,
    Role.TENSOR: LoopKind.SERIAL,
}


@attrs.frozen
class _Storage:
    buffers: tuple[Buffer, ...]
    axes: tuple[str, ...]
    pinned: dict[str, Index]  # the only iteration of these axes that the buffers hold


@attrs.frozen
class _Placed:
    """A stage whose loops have been given variables."""

    stage: Stage
    loops: dict[str, Index]
    at: dict[str, Index]
    guards: Mask

    def indices(self, names: Sequence[str | None]) -> tuple[Index, ...]:
        return tuple(0 if name is None else self.at[name] for name in names)


def lower_stages(
    group: Group,
    stages: Sequence[Stage],
    producers: Mapping[Value, Stage],
    label: str,
    shuffles: bool,
) -> tuple[Kernel, ...]:
    visible: dict[Stage, _Storage] = {}
    return tuple(
        _Lowering(group, stages, producers, visible, KernelBuilder(label), shuffles).kernel(stage)
        for stage in stages
        if stage.parent is None
    )


@attrs.define
class _Lowering:
    group: Group
    stages: Sequence[Stage]
    producers: Mapping[Value, Stage]
    visible: dict[Stage, _Storage]
    builder: KernelBuilder
    shuffles: bool
    threads: dict[Role, tuple[Index, int]] = attrs.Factory(dict)  # variable and extent

    def kernel(self, root: Stage) -> Kernel:
        members = [root]
        for stage in reversed(self.stages):
            if stage.parent in members:
                members.append(stage)
        for role in THREAD_ROLES:
            bound = [axis for stage in members for axis in stage.loops if axis.role is role]
            if role is Role.THREAD_X:
                bound += [
                    Axis(stage.loops[stage.intrinsic_depth].name, SUBGROUP)
                    for stage in members
                    if stage.takes_subgroup
                    and set(bound).isdisjoint(stage.loops)  # or it is refused
                ]
            for axis in bound:
                if axis.extent != bound[0].extent:
                    raise ScheduleError(
                        f"axes {bound[0].name!r} and {axis.name!r} are both bound to"
                        f" {role.value}, but their extents differ"
                    )
            if bound and isinstance(extent := bound[0].extent, int):
                self.threads[role] = self.builder.thread(extent), extent
        self.stage(root, {})
        return self.builder.finish()

    def stage(self, stage: Stage, shared: dict[str, Index]) -> None:
        loops = dict(shared)
        for axis in stage.loops[len(shared) :]:
            if axis.role is Role.GROUP and stage.parent:
                raise ScheduleError(f"axis {axis.name!r} is bound to groups, so it must be shared")
            if axis.role is Role.GROUP:
                loops[axis.name] = self.builder.group(axis.extent)
            elif axis.role in THREAD_ROLES:
                loops[axis.name] = self.threads[axis.role][0]
            else:
                loops[axis.name] = Var(axis.extent) + 0
        placed = _Placed(stage, loops, *stage.coordinates(loops))
        storage = None if stage.is_output else self.allocate(placed)
        inside = set(self.visible)
        if stage.reduction and storage and stage.takes_subgroup:
            self.reduce_fragments(placed, stage.reduction, storage)
        elif stage.reduction and storage:
            self.reduce(placed, stage.reduction, storage)
        else:
            self.compute(placed, storage)
        for inner in set(self.visible) - inside:
            del self.visible[inner]
        if storage:
            self.visible[stage] = storage

    def allocate(self, placed: _Placed) -> _Storage:
        stage = placed.stage
        stored, pinned = [], {}
        for position, axis in enumerate(stage.loops):
            if axis.reduces:
                continue
            is_shared = position < stage.attach_depth
            role = stage.parent.loops[position].role if stage.parent and is_shared else axis.role
            # Along threads, private memory holds one iteration, and local memory all of them.
            is_pinned = stage.space is Space.PRIVATE if role in THREAD_ROLES else is_shared
            if is_pinned:
                pinned[axis.name] = placed.loops[axis.name]
            else:
                stored.append(axis)
                if stage.parent and not isinstance(axis.extent, int):
                    raise ScheduleError(
                        f"stage {stage.name!r} cannot keep axis {axis.name!r} in"
                        f" {stage.space.value} memory: its extent is not constant"
                    )
        dtypes = [value.dtype for value in stage.values]
        if stage.reduction and not stage.finishes:
            dtypes = [part.dtype for part in stage.reduction.identity]
        buffers = _buffers(dtypes, stored, stage.space, "staged" if stage.finishes else "partial")
        return _Storage(buffers, tuple(axis.name for axis in stored), pinned)

    @contextlib.contextmanager
    def nest(
        self, placed: _Placed, start: int, end: int, *, guarded: bool = True, resumed: bool = False
    ) -> Iterator[None]:
        """Open loops `start` to `end` of a stage, and compute the stages attached to them.

        A `resumed` nest goes on inside an earlier one, which has computed those at `start`.
        """
        stage, builder = placed.stage, self.builder
        children = [child for child in self.stages if child.parent is stage]
        for child in children:
            _check_attachment(child, stage)
        guards_from = max([start, *(c.attach_depth for c in children)]) if guarded else end + 1
        pending = list(placed.guards)
        with contextlib.ExitStack() as stack:
            for depth in range(start, end + 1):
                shared = {axis.name: placed.loops[axis.name] for axis in stage.loops[:depth]}
                for child in children:
                    if child.attach_depth == depth and not (resumed and depth == start):
                        self.stage(child, shared)
                unopened = [
                    placed.loops[a.name] for a in stage.loops[depth:] if a.role in _LOOP_KINDS
                ]
                if depth >= guards_from:
                    ready = tuple(g for g in pending if variables(g).isdisjoint(unopened))
                    pending = [guard for guard in pending if guard not in ready]
                    stack.enter_context(builder.when(ready))
                if depth < end and (axis := stage.loops[depth]).role in _LOOP_KINDS:
                    var = placed.loops[axis.name]
                    tighten = depth >= guards_from and axis.role is Role.SERIAL
                    stop = _stop(var, pending, unopened[1:]) if tighten else None
                    if isinstance(var, Var):
                        stack.enter_context(builder.loop(var, _LOOP_KINDS[axis.role], stop))
            yield

    def compute(self, placed: _Placed, storage: _Storage | None) -> None:
        stage = placed.stage
        indices = placed.indices(stage.dimensions)
        buffers = storage.buffers if storage else [self.group.results[v] for v in stage.values]
        place = placed.indices(storage.axes) if storage else indices

        def results() -> State:
            elements = self.elements(placed, self.builder)
            return tuple(elements.get(value, indices) for value in stage.values)

        def store(state: State) -> None:
            with self.one_writer(placed):
                store_state(self.builder, buffers, place, state)

        with self.nest(placed, stage.attach_depth, stage.intrinsic_depth):
            self.innermost(placed, results, store)

    def innermost(
        self, placed: _Placed, produce: Callable[[], State], consume: Callable[[State], None]
    ) -> None:
        """One iteration, or an intrinsic's worth of them."""
        stage, builder = placed.stage, self.builder
        if not stage.intrinsic:
            consume(produce())
            return
        tile = Tile.of(stage, placed.loops, functools.partial(self.elements, placed))
        with builder.when(tile.whole):
            result = tile.emit(builder)
            with (
                each_element(builder, tile.found.result),
                builder.when(simplify_mask(placed.guards, dict.fromkeys(tile.reduced, 0))),
            ):
                consume((builder.load(result),))
        if tile.whole:
            with (
                builder.when(~Holds(tile.whole)),
                self.nest(placed, stage.intrinsic_depth, len(stage.loops), resumed=True),
            ):
                consume(produce())

    def one_writer(self, placed: _Placed) -> contextlib.AbstractContextManager[None]:
        """Where several threads hold one result for shared memory, let the first store it."""
        stage = placed.stage
        if stage.space is Space.PRIVATE and not stage.is_output:
            return contextlib.nullcontext()
        spread = [placed.loops[axis.name] for axis in stage.loops if not axis.reduces]
        if stage.takes_subgroup:
            spread.append(self.threads[Role.THREAD_X][0])
        alike = [thread for thread, _ in self.threads.values() if thread not in spread]
        return self.builder.when(sum((at_most(thread, 0) for thread in alike), ()))

    @contextlib.contextmanager
    def bare_loops(self, placed: _Placed, axes: Sequence[Axis]) -> Iterator[None]:
        """Open the loops of some axes, with no attached stages and no guards."""
        with contextlib.ExitStack() as stack:
            for axis in axes:
                if isinstance(var := placed.loops[axis.name], Var):
                    stack.enter_context(self.builder.loop(var, _LOOP_KINDS[axis.role]))
            yield

    def reduce(self, placed: _Placed, node: Reduce, storage: _Storage) -> None:
        stage, builder, reducer = placed.stage, self.builder, node.reducer
        first, tile = _accumulators(stage)
        lanes = [axis for axis in stage.loops if axis.reduces and axis.role is Role.VECTOR]
        over_tile = functools.partial(self.bare_loops, placed, tile)
        identity = node.identity
        dtypes = [part.dtype for part in identity]
        states = _buffers(dtypes, tile + lanes, Space.PRIVATE, "state")
        here = placed.indices([axis.name for axis in tile + lanes])

        def absorb(incoming: State) -> None:
            state = reducer.combine(load_state(builder, states, here), incoming)
            store_state(builder, states, here, state)

        in_order = stage.runs_in_order and not (stage.partial or stage.intrinsic)
        with self.nest(placed, stage.attach_depth, first, guarded=False):
            with self.bare_loops(placed, tile + lanes):
                store_state(builder, states, here, identity)
            with self.nest(placed, first, stage.intrinsic_depth, resumed=True):
                if not in_order:
                    self.innermost(placed, lambda: self.incoming(placed, node), absorb)
                else:
                    element = self.element(placed, node)
                    state = reducer._absorb(load_state(builder, states, here), *element)
                    store_state(builder, states, here, state)
            here = here[: len(tile)]
            if lanes and isinstance(count := lanes[0].extent, int):
                with over_tile():
                    combine_lanes(builder, reducer, states, here, count)
            final = (*here, *[0] * len(lanes))
            if roles := [a.role for a in stage.loops if a.reduces and a.role in THREAD_ROLES]:
                threads = Threads(builder, reducer, list(self.threads.values()), over_tile)
                axes = [list(self.threads).index(role) for role in roles]
                scalar = all(axis.role is not Role.VECTOR for axis in tile)
                states, final = threads.combine(
                    states, final, len(tile), axes, self.shuffles and scalar
                )
            with self.one_writer(placed), over_tile():
                state = load_state(builder, states, final)
                results = reducer.finish(state) if stage.finishes else state
                store_state(builder, storage.buffers, placed.indices(storage.axes), results)

    def reduce_fragments(self, placed: _Placed, node: Reduce, storage: _Storage) -> None:
        """A reduction by a subgroup's intrinsic. A thread accumulates its fragment of each tile."""
        stage, builder, (thread, _) = placed.stage, self.builder, self.threads[Role.THREAD_X]
        tile = Tile.of(stage, placed.loops, functools.partial(self.elements, placed))
        first, axes = _accumulators(stage)
        axes = [axis for axis in axes if axis.role is not Role.TENSOR]
        (identity,), slots = node.identity, tile.intrinsic._call.sources[-1].shape[-1]
        slot = Var(slots) + 0
        states = Buffer(identity.dtype, (*(a.extent for a in axes), slots), Space.PRIVATE, "state")
        state = states[*placed.indices([axis.name for axis in axes]), slot]
        held = iteration_at(tile.found.result, tile.intrinsic.layouts[-1](thread, slot))
        loops = {name: substitute(index, held) for name, index in placed.loops.items()}
        own = _Placed(stage, loops, *stage.coordinates(loops))
        with self.nest(placed, stage.attach_depth, first, guarded=False):
            with self.bare_loops(placed, axes), each_element(builder, [slot]):
                builder.store(state, identity)
            with self.nest(placed, first, stage.intrinsic_depth, guarded=False, resumed=True):
                with builder.when(tile.whole):
                    tile.emit_fragments(builder, thread, state)
                if tile.whole:  # a partial tile keeps its loops
                    reduced = [a for a in stage.loops[stage.intrinsic_depth :] if a.reduces]
                    with (
                        builder.when(~Holds(tile.whole)),
                        self.bare_loops(placed, reduced),
                        each_element(builder, [slot]),
                        builder.when(own.guards),
                    ):
                        earlier = (builder.load(state),)
                        (combined,) = node.reducer.combine(earlier, self.incoming(own, node))
                        builder.store(state, combined)
            with (
                self.one_writer(placed),
                self.bare_loops(placed, axes),
                each_element(builder, [slot]),
            ):
                builder.store(storage.buffers[0][own.indices(storage.axes)], Load(state))

    def incoming(self, placed: _Placed, node: Reduce) -> State:
        """The state that one iteration of a reduction adds."""
        stage = placed.stage
        if stage.partial:
            names = [name for name in (*stage.kept_dimensions, *stage.partial.factored) if name]
            reads = self.locate(stage.partial, {name: placed.at[name] for name in names}, placed)
            return tuple(self.builder.let(Load(access)) for access in reads)
        return node.reducer.lift(*self.element(placed, node))

    def element(self, placed: _Placed, node: Reduce) -> tuple[State, Expr]:
        """The operands of a reduction in one iteration, and their position."""
        indices = placed.indices(placed.stage.dimensions)
        elements = self.elements(placed, self.builder)
        shape = node.operands[0].shape
        place = flatten(tuple(indices[k] for k in node.axes), tuple(shape[k] for k in node.axes))
        return tuple(elements.get(value, indices) for value in node.operands), IndexValue(place)

    def elements(self, placed: _Placed, builder: KernelBuilder) -> Elements:
        def stored(element: Element) -> Expr:
            producer = self.producers[element.value]
            pairs = zip(producer.kept_dimensions, element.indices, strict=True)
            reads = self.locate(producer, {name: index for name, index in pairs if name}, placed)
            access = reads[producer.values.index(element.value)]
            return Load(attrs.evolve(access, mask=element.mask))

        staged = {v: stored for v, stage in self.producers.items() if stage is not placed.stage}
        return Elements(builder, {**self.group.sources, **staged})

    def locate(self, producer: Stage, start: dict[str, Index], reader: _Placed) -> list[Access]:
        """Where the producer keeps the result that the reader wants."""
        problem = f"stage {reader.stage.name!r} cannot read stage {producer.name!r}"
        if producer not in self.visible:
            raise ScheduleError(f"{problem}, which is not computed at or above it")
        storage = self.visible[producer]
        known = producer.iteration(start, reader.stage, reader.at)
        for name, current in storage.pinned.items():
            if known[name] != current and producer.axis(name).extent != 1:
                raise ScheduleError(
                    f"{problem}: it needs other iterations of axis {name!r}. Compute it further"
                    " out or, if threads differ, in local memory"
                )
        return [buffer[tuple(known[name] for name in storage.axes)] for buffer in storage.buffers]


def _buffers(
    dtypes: Sequence[DType], axes: Sequence[Axis], space: Space, label: str
) -> tuple[Buffer, ...]:
    shape = tuple(axis.extent for axis in axes)
    return tuple(Buffer(dtype, shape, space, label) for dtype in dtypes)


def _accumulators(stage: Stage) -> tuple[int, list[Axis]]:
    """Where the reduced loops begin, and the kept loops inside them: each result has a state."""
    end = stage.intrinsic_depth
    first = next((k for k in range(end) if stage.loops[k].reduces), end)
    tile = [axis for axis in stage.loops[first:] if axis.role in _LOOP_KINDS and not axis.reduces]
    for axis in tile:
        if not isinstance(axis.extent, int):
            raise ScheduleError(
                f"axis {axis.name!r} of stage {stage.name!r} lies inside a reduced axis, so"
                " it needs a constant extent"
            )
    return first, tile


def _check_attachment(child: Stage, parent: Stage) -> None:
    place = f"axis {child.parent_axis!r} of {parent.name!r}"
    problem = f"stage {child.name!r} cannot be computed at {place}"
    if child.attach_depth < parent.attach_depth:
        raise ScheduleError(f"{problem}, which lies outside the place of {parent.name!r}")
    for position, axis in enumerate(parent.loops[: child.attach_depth]):
        own = child.loops[position] if position < len(child.loops) else None
        if own is None or own.reduces or (own.name, own.extent) != (axis.name, axis.extent):
            raise ScheduleError(f"{problem}: its loop {position} must be a kept axis {axis.name!r}")
        if axis.role in (Role.VECTOR, Role.TENSOR) or own.role not in (Role.SERIAL, axis.role):
            raise ScheduleError(f"{problem}: axis {axis.name!r} cannot be shared as it is marked")


def _stop(var: Index, guards: Sequence[Index], inner: Sequence[Index]) -> Index | None:
    """The first value of a loop's variable from which some guard fails in all inner iterations."""
    if not isinstance(var, Var):
        return None
    moving = [var, *(other for other in inner if isinstance(other, Var))]
    stop = var.extent
    for guard in guards:
        steps = [stride(guard, other) for other in moving]
        falling = all(step is not None and nonnegative(-step) for step in steps)
        if falling and isinstance(steps[0], int) and steps[0]:
            stop = minimum(stop, substitute(guard, dict.fromkeys(moving, 0)) // -steps[0] + 1)
    return stop
