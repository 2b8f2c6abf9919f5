"""Insert a barrier wherever two threads of a group may touch one element out of order.

The walk carries the accesses made since the last barrier. A statement that conflicts with one
gets a barrier before it, outside any loop or branch that it opens. Then the walk goes inside,
unless threads may diverge there. What no barrier can fix is left for the checker to refuse.
"""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import (
    AtomicAdd,
    Barrier,
    BindIndex,
    Block,
    Buffer,
    For,
    Hazard,
    Holds,
    If,
    Index,
    Kernel,
    Let,
    LoopKind,
    Mask,
    Space,
    Statement,
    Stop,
    StopIfFailed,
    Store,
    Temp,
    While,
    accesses,
    below,
    interval,
    nonnegative,
    statements,
    written_buffers,
)
from treadle.pipeline import Context, KernelPass
from treadle.plugins.barrier._ownership import owner
from treadle.plugins.barrier._uniformity import Uniformity

_STOPS = BindIndex | StopIfFailed | Stop


@attrs.frozen
class InsertBarriers(KernelPass):
    """Order every read after write, write after read and write after write within a group."""

    name: ClassVar[str] = "barriers"

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        # A thread that may stop would miss a barrier, so such a kernel must be safe without any.
        if kernel.thread_count == 1 or any(isinstance(s, _STOPS) for s in statements(kernel.body)):
            return kernel
        body, _ = _Inserter(kernel).block(kernel.body, (), {})
        owner.cache_clear()  # the next kernel has other variables
        return attrs.evolve(kernel, body=body)


@attrs.frozen(cache_hash=True)
class _SharedAccess:
    """An access to shared memory, with the range of its offset and the thread that makes it."""

    buffer: Buffer
    writes: bool
    atomic: bool
    span: tuple[float, float]
    owner: tuple[Index, ...] | None

    def hazard(self, later: "_SharedAccess") -> Hazard | None:
        if (
            self.buffer is not later.buffer
            or not (self.writes or later.writes)
            or (self.atomic and later.atomic)
            or self.span[1] < later.span[0]
            or later.span[1] < self.span[0]
            or (self.owner is not None and self.owner == later.owner)
        ):
            return None
        if self.writes:
            return Hazard.WRITE_AFTER_WRITE if later.writes else Hazard.READ_AFTER_WRITE
        return Hazard.WRITE_AFTER_READ


Pending = dict[_SharedAccess, None]  # a set with a fixed order, so that the output never varies


class _Inserter:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.shared = {b for b in written_buffers(kernel.body) if b.space is not Space.PRIVATE}
        self.uniformity = Uniformity(kernel)

    def own_accesses(self, statement: Statement, facts: Mask) -> Iterator[_SharedAccess]:
        for access, writes in accesses(statement):
            if access.buffer in self.shared:
                known, shape = facts + access.mask, access.buffer.shape
                thread = owner(access.offset, shape, known, self.kernel.threads, self.kernel.groups)
                atomic = writes and isinstance(statement, AtomicAdd)
                yield _SharedAccess(access.buffer, writes, atomic, interval(access.offset), thread)

    def all_accesses(self, statement: Statement, facts: Mask) -> Iterator[_SharedAccess]:
        yield from self.own_accesses(statement, facts)
        for block, inside in _arms(statement, facts):
            for inner in block:
                yield from self.all_accesses(inner, inside)

    def separated(self, block: Block, facts: Mask) -> Iterator[Statement]:
        """The block, with room for a barrier where a write conflicts with its own operands.

        `tile[t] = tile[63 - t]` becomes `v = tile[63 - t]` and `tile[t] = v`.
        """
        for statement in block:
            if isinstance(statement, Store | AtomicAdd) and statement.access.buffer in self.shared:
                *reads, write = self.own_accesses(statement, facts)
                if any(read.hazard(write) for read in reads):
                    temp = Temp(statement.value.dtype, statement.value.lanes)
                    yield Let(temp, statement.value)
                    statement = attrs.evolve(statement, value=temp)
            yield statement

    def block(self, block: Block, facts: Mask, pending: Pending) -> tuple[Block, Pending]:
        result: list[Statement] = []
        for statement in self.separated(block, facts):
            if isinstance(statement, Barrier):
                pending = {}
            accessed = dict.fromkeys(self.all_accesses(statement, facts))
            hazards = {(a.buffer, h): None for a in pending for b in accessed if (h := a.hazard(b))}
            if hazards:
                result.append(Barrier(tuple(hazards)))
                pending = {}
            statement, pending = self.inside(statement, facts, pending, accessed)
            result.append(statement)
        return tuple(result), pending

    def inside(
        self, statement: Statement, facts: Mask, pending: Pending, accessed: Pending
    ) -> tuple[Statement, Pending]:
        """The statement with its inner barriers, and what is pending after it."""
        match statement:
            case _ if not accessed or self.uniformity.diverges(statement):
                pass
            case If(condition):
                tested = dict.fromkeys(self.own_accesses(statement, facts))
                (body, a), (otherwise, b) = (
                    self.block(*arm, tested) for arm in _arms(statement, facts)
                )
                return If(condition, body, otherwise), pending | a | b
            case For(var, body, kind, stop) if kind is not LoopKind.VECTOR:
                ((_, inner),) = _arms(statement, facts)
                body, carried = self.block(body, inner, {})
                if var.extent != 1:  # again, now following an earlier iteration
                    body, carried = self.block(body, inner, carried)
                runs = nonnegative(var.extent - 1) and (stop is None or nonnegative(stop - 1))
                cleared = runs and any(isinstance(s, Barrier) for s in body)
                return For(var, body, kind, stop), carried if cleared else pending | carried
            case While(flag, body):
                body, carried = self.block(body, facts, {})
                body, carried = self.block(body, facts, carried)
                return While(flag, body), pending | carried
        return statement, pending | accessed


def _arms(statement: Statement, facts: Mask) -> list[tuple[Block, Mask]]:
    """The blocks in a statement, each with what is known to hold there."""
    match statement:
        case For(var, body, _, stop):
            return [(body, facts if stop is None else facts + below(var, stop))]
        case While(_, body):
            return [(body, facts)]
        case If(condition, body, otherwise):
            mask = condition.mask if isinstance(condition, Holds) else ()
            return [(body, facts + mask), (otherwise, facts)]
    return []
