"""Run the threads of a group one after another, in a loop that is cut at each barrier."""

import attrs

from treadle import IRError
from treadle.ir import (
    Access,
    Assign,
    Barrier,
    Block,
    Buffer,
    CheckIndex,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Load,
    Space,
    Statement,
    Store,
    Temp,
    Var,
    While,
    instantiate,
    map_accesses,
    map_statements,
    map_values,
    statements,
)


def serialise_threads(kernel: Kernel) -> Kernel:
    """The kernel with one thread. All threads must reach each barrier, as the race check shows."""
    threads = kernel.threads
    extents = tuple(var.extent for var in threads)
    if not _has_barrier(kernel.body):
        return attrs.evolve(kernel, threads=(), body=_for_each(threads, kernel.body))
    # What a thread holds across a barrier moves to an array with a place for each thread.
    spilled: dict[object, Buffer] = {
        buffer: Buffer(buffer.dtype, extents + buffer.shape, Space.PRIVATE)
        for buffer in kernel.allocations
        if buffer.space is Space.PRIVATE
    }

    def moved(access: Access) -> Access:
        if access.buffer not in spilled:
            return access
        return attrs.evolve(access, buffer=spilled[access.buffer], indices=threads + access.indices)

    def place(temp: Temp) -> Access:
        lane = Var(temp.lanes) if temp.lanes > 1 else None
        return Access(spilled[temp], (*threads, lane or 0), (), lane)

    def read(expr: Expr) -> Expr:
        return Load(place(expr)) if isinstance(expr, Temp) and expr in spilled else expr

    def relocate(original: Statement) -> Block:
        statement = map_values(map_accesses(original, moved), read)
        if isinstance(statement, Let | Assign) and statement.temp in spilled:
            return (Store(place(statement.temp), statement.value),)
        return (statement,)

    def cut(block: Block, bindings: Block) -> Block:
        """`bindings` repeat the checked indices that are in scope, for each new thread loop."""
        result: list[Statement] = []
        region, start = [], bindings
        for statement in block:
            if isinstance(statement, CheckIndex):
                kept = Temp(statement.value.dtype)
                spilled[kept] = Buffer(kept.dtype, (*extents, 1), Space.PRIVATE)
                rebind = relocate(attrs.evolve(statement, value=kept))
                region += [*relocate(Let(kept, statement.value)), *rebind]
                bindings += rebind
            elif not _has_barrier((statement,)):
                if isinstance(statement, Let):
                    temp = statement.temp
                    spilled[temp] = Buffer(temp.dtype, (*extents, temp.lanes), Space.PRIVATE)
                region += map_statements((statement,), relocate)
            else:
                result += _for_each(threads, (*start, *region)) if region else ()
                region, start = [], bindings
                match statement:
                    case For(_, body):
                        inner: Statement = attrs.evolve(statement, body=cut(body, bindings))
                    case If(condition, body, otherwise):
                        arms = cut(body, bindings), cut(otherwise, bindings)
                        (inner,) = relocate(If(condition, *arms))
                    case While(flag, body):
                        inner = While(read(flag), cut(body, bindings))
                    case Barrier():
                        continue
                    case _:
                        raise IRError(f"cannot cut {type(statement).__name__} at its barriers")
                result += _as_first_thread(threads, (*bindings, inner))
        return (*result, *(_for_each(threads, (*start, *region)) if region else ()))

    body = cut(kernel.body, ())
    allocations = (*(b for b in kernel.allocations if b not in spilled), *spilled.values())
    return attrs.evolve(kernel, threads=(), allocations=allocations, body=body)


def _has_barrier(block: Block) -> bool:
    return any(isinstance(statement, Barrier) for statement in statements(block))


def _for_each(threads: tuple[Var, ...], block: Block) -> Block:
    """Loops over the threads, with variables of their own."""
    own = {var: Var(var.extent) for var in threads}
    block = instantiate(block, own) if own else block
    for var in reversed(own.values()):
        block = (For(var, block),)
    return block


def _as_first_thread(threads: tuple[Var, ...], block: Block) -> Block:
    return instantiate(block, dict.fromkeys(threads, 0))
