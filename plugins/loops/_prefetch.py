"""Fetch a later row while the loops over this one compute.

A softmax reads its row, computes for a long time without touching memory, and then writes. The
hardware prefetches only while loads miss, so without hints the three phases would add up.
"""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import (
    Access,
    BindIndex,
    Block,
    Buffer,
    CheckIndex,
    DeviceClass,
    For,
    If,
    Index,
    Kernel,
    LoopKind,
    Prefetch,
    Space,
    Statement,
    Var,
    While,
    accesses,
    ceil_div,
    expressions,
    map_statements,
    product,
    statements,
    stride,
    substitute,
    variables,
)
from treadle.pipeline import Context, KernelPass

_LINE_BYTES = 64
_CACHED_BYTES = 1 << 20  # a buffer this small is likely to be in a core's cache already
_AHEAD = 2  # rows. The end of the very next one would come too late: 16% slower on Zen 4
_LONGEST_ROW = 64 << 10  # bytes; a longer one would leave the cache before it is used


@attrs.frozen
class PrefetchRows(KernelPass):
    """On a CPU, where several loops pass over each row, let the longest prefetch a later row."""

    name: ClassVar[str] = "prefetch-rows"

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        if context.traits.device_class is not DeviceClass.CPU or kernel.threads:
            return kernel
        if any(
            isinstance(s, Prefetch | CheckIndex | BindIndex | While)
            for s in statements(kernel.body)
        ):
            return kernel
        return attrs.evolve(kernel, body=tuple(map(_with_hints, kernel.body)))


def _with_hints(rows: Statement) -> Statement:
    if not isinstance(rows, For):
        return rows
    passes = [loop for loop in _passes(rows.body) if isinstance(loop.var.extent, int)]
    if len(passes) < 2:
        return rows
    longest = max(passes, key=_work)
    hints: dict[tuple[Buffer, Index], Block] = {}
    for loop in passes:
        for access in (access for s in statements(loop.body) for access, _ in accesses(s)):
            if found := _later_row(access, rows.var, loop):
                start, length = found
                hints[start.buffer, start.offset] = _hints(start, length, longest.var)
    added = tuple(hint for block in hints.values() for hint in block)

    def extend(statement: Statement) -> Block:
        if isinstance(statement, For) and statement.var is longest.var:
            return (attrs.evolve(statement, body=added + statement.body),)
        return (statement,)

    return attrs.evolve(rows, body=map_statements(rows.body, extend))


def _passes(block: Block) -> Iterator[For]:
    """The serial loops that hold no other serial loop, and lie in no loop of the block."""
    for statement in block:
        if isinstance(statement, For):
            inner = [s.kind for s in statements(statement.body) if isinstance(s, For)]
            if statement.kind is LoopKind.SERIAL and LoopKind.SERIAL not in inner:
                yield statement
        elif isinstance(statement, If):
            yield from _passes(statement.body)


def _work(loop: For) -> int:
    """How many expressions the whole loop evaluates."""
    straight = [s for s in loop.body if not isinstance(s, For)]
    own = sum(len(list(expressions(s))) for s in statements(straight))
    inner = sum(_work(s) for s in loop.body if isinstance(s, For))
    return (own + inner) * (loop.var.extent if isinstance(loop.var.extent, int) else 1)


def _later_row(access: Access, row: Var, loop: For) -> tuple[Access, int] | None:
    """Where the row to fetch starts and how long it is, if `loop` streams through this one."""
    buffer, step = access.buffer, stride(access.offset, loop.var)
    size = buffer.dtype.itemsize
    if (
        buffer.space is not Space.GLOBAL
        or access.lane is None
        or stride(access.offset, access.lane) != 1
        or row not in variables(access.offset)
        or not (isinstance(step, int) and isinstance(loop.var.extent, int))
        or not 0 < step * loop.var.extent * size <= _LONGEST_ROW
        or (isinstance(buffer.size, int) and buffer.size * size <= _CACHED_BYTES)
    ):
        return None
    inner = [s.var for s in statements([loop]) if isinstance(s, For)]
    if step != access.lanes * product(v.extent for v in inner[1:]):
        return None
    at: dict[Var, Index] = {**dict.fromkeys([*inner, access.lane], 0), row: row + _AHEAD}
    start = Access(buffer, tuple(substitute(index, at) for index in access.indices))
    return start, step * loop.var.extent


def _hints(start: Access, length: int, trip: Var) -> Block:
    """Hints for `length` elements from `start`, in equal shares for each value of `trip`."""
    assert isinstance(trip.extent, int)
    share, line = ceil_div(length, trip.extent), _LINE_BYTES // start.buffer.dtype.itemsize
    *outer, last = start.indices
    places = (last + trip * share + offset for offset in range(0, share, line))
    return tuple(Prefetch(Access(start.buffer, (*outer, place))) for place in places)
