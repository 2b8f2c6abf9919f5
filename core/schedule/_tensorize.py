"""Emit an intrinsic in place of the loops that it matches."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from treadle._errors import ScheduleError
from treadle.ir import (
    Access,
    AtomicAdd,
    Block,
    Buffer,
    Index,
    KernelBuilder,
    Load,
    LoopKind,
    Mask,
    Prefetch,
    Space,
    Statement,
    Store,
    Var,
    indices_of,
    instantiate,
    map_statements,
    map_values,
    nonnegative,
    simplify_mask,
    statements,
    stride,
    substitute,
    variables,
)
from treadle.schedule._elements import Element, Elements
from treadle.schedule._intrinsic import Intrinsic, Match, match
from treadle.schedule._stage import Role, Stage


def _whole_tile(guards: Mask, loops: Sequence[Var], problem: str) -> Mask:
    """The condition under which the guards hold in every iteration of the loops."""
    for guard in guards:
        if any((step := stride(guard, var)) is None or not nonnegative(-step) for var in loops):
            raise ScheduleError(f"{problem}: a merge lies between it and a split that overshoots")
    return simplify_mask(guards, {var: var.extent - 1 for var in loops})


@contextlib.contextmanager
def each_element(builder: KernelBuilder, indices: Sequence[Index]) -> Iterator[None]:
    """Open the loops of the variables among the indices, the last as a vector."""
    loops = [index for index in indices if isinstance(index, Var)]
    with contextlib.ExitStack() as stack:
        for var in loops:
            kind = LoopKind.VECTOR if var is loops[-1] else LoopKind.UNROLL
            stack.enter_context(builder.loop(var, kind))
        yield


@attrs.frozen
class Tile:
    """The innermost loops of a stage, matched to its intrinsic."""

    intrinsic: Intrinsic
    found: Match
    loops: dict[str, Var]
    whole: Mask
    """Where the tile lies inside the stage's domain."""
    elements: Callable[[KernelBuilder], Elements]
    problem: str
    """How a message about it begins."""

    @classmethod
    def of(
        cls,
        stage: Stage,
        loops: dict[str, Index],
        elements: Callable[[KernelBuilder], Elements],
    ) -> "Tile":
        assert stage.intrinsic
        axes, (at, guards) = stage.loops[stage.intrinsic_depth :], stage.coordinates(loops)
        problem = f"cannot tensorize axis {axes[0].name!r} of stage {stage.name!r}"
        is_innermost = all(axis.role is Role.TENSOR for axis in axes)
        if stage.attach_depth > stage.intrinsic_depth or not is_innermost:
            raise ScheduleError(f"{problem}: its loops must be innermost, and not shared")
        if stage.intrinsic.layouts and (reason := _subgroup_refusal(stage)):
            raise ScheduleError(f"{problem}: {reason}")
        found = match(stage.intrinsic, stage, axes, loops, at)
        own = {axis.name: var for axis in axes if isinstance(var := loops[axis.name], Var)}
        whole = _whole_tile(guards, list(own.values()), problem)
        return cls(stage.intrinsic, found, own, whole, elements, problem)

    @property
    def reduced(self) -> list[Var]:
        return [var for var in self.loops.values() if var not in self.found.result]

    def emit(self, builder: KernelBuilder) -> Access:
        """Gather the operands in private memory, and run the intrinsic. Gives its result."""
        call = self.intrinsic._call
        buffers = {
            buffer: Buffer(buffer.dtype, buffer.shape, Space.PRIVATE, "tile")
            for buffer in (*call.sources, *call.results, *call.kernel.allocations)
        }
        for position, (indices, element) in self._operands():
            with each_element(builder, indices):
                value = self.elements(builder).get(*element)
                builder.store(buffers[call.sources[position]][indices], value)
        result = self._run(builder, buffers, instantiate(call.kernel.body, {}, buffers))
        return result[self.found.result]

    def emit_fragments(self, builder: KernelBuilder, thread: Index, state: Access) -> None:
        """Gather this thread's fragments, and let the intrinsic reduce them into `state`, whose
        last index is the variable of its slots."""
        call, slot = self.intrinsic._call, state.indices[-1]
        buffers = {
            buffer: Buffer(buffer.dtype, buffer.shape[1:], Space.PRIVATE, "fragment")
            for buffer in (*call.sources, *call.results)
        }
        for position, (indices, (value, at, mask)) in self._operands():
            private = buffers[call.sources[position]]
            with builder.loop(private.size, LoopKind.VECTOR) as own:
                held = iteration_at(indices, self.intrinsic.layouts[position](thread, own))
                located = tuple(substitute(index, held) for index in at)
                element = self.elements(builder).get(value, located, simplify_mask(mask, held))
                builder.store(private[own], element)
        with each_element(builder, [slot]):
            builder.store(buffers[call.sources[-1]][slot], Load(state))
        scratch = {buffer: attrs.evolve(buffer) for buffer in call.kernel.allocations}
        body = instantiate(call.kernel.body, {call.kernel.threads[0]: thread}, scratch)
        result = self._run(builder, buffers, _own_rows(body, buffers))
        with each_element(builder, [slot]):
            builder.store(state, Load(result[slot]))

    def _operands(self) -> Iterator[tuple[int, tuple[tuple[Index, ...], Element]]]:
        for position, (indices, element) in self.found.operands.items():
            trial = KernelBuilder()
            self.elements(trial).get(*element)
            read = (index for s in statements(trial.finish().body) for index in indices_of(s))
            used = {var for index in read for var in variables(index)}
            for name, var in self.loops.items():
                if var in used and var not in indices:
                    raise ScheduleError(
                        f"{self.problem}: operand {position} changes along axis {name!r}, where the"
                        " intrinsic's stays the same"
                    )
            yield position, (indices, element)

    def _run(self, builder: KernelBuilder, buffers: Mapping[Buffer, Buffer], body: Block) -> Buffer:
        results = [buffers[buffer] for buffer in self.intrinsic._call.results]
        for private in results:
            indices = tuple(Var(extent) + 0 for extent in private.shape)
            with each_element(builder, indices):
                builder.store(private[indices], 0)
        builder.emit(*body)
        return results[self.intrinsic.implementation.outputs[0].index]


def iteration_at(indices: Sequence[Index], place: Sequence[Index]) -> dict[Var, Index]:
    """The iteration of the loops in which these indices are at that place."""
    return {var: at for var, at in zip(indices, place, strict=True) if isinstance(var, Var)}


def _subgroup_refusal(stage: Stage) -> str | None:
    if stage.space is Space.PRIVATE:
        return "a subgroup shares its results out, so compute it in local memory"
    for axis in stage.loops:
        if axis.role is Role.THREAD_X:
            return f"the subgroup takes thread.x, to which axis {axis.name!r} is bound"
        if axis.role is Role.VECTOR or (axis.reduces and axis.role is Role.THREAD_Y):
            return f"a subgroup cannot share out axis {axis.name!r}, marked {axis.role.value}"
    return None


def _own_rows(body: Block, buffers: Mapping[Buffer, Buffer]) -> Block:
    """The block with a thread's row of each array moved to its private buffer."""

    def moved(access: Access) -> Access:
        if access.buffer not in buffers:
            return access
        return attrs.evolve(access, buffer=buffers[access.buffer], indices=access.indices[1:])

    def move(original: Statement) -> Block:
        statement = map_values(original, lambda e: Load(moved(e.access)) if type(e) is Load else e)
        if isinstance(statement, Store | AtomicAdd | Prefetch):
            return (attrs.evolve(statement, access=moved(statement.access)),)
        return (statement,)

    return map_statements(body, move)
