"""Turn private arrays into variables, which is the only way to be sure that they get registers."""

from collections import defaultdict
from typing import ClassVar

import attrs

from treadle.ir import (
    Access,
    Assign,
    Block,
    Buffer,
    Expr,
    Holds,
    Kernel,
    Let,
    Literal,
    Load,
    Op,
    Permute,
    Space,
    Statement,
    Store,
    Temp,
    accesses,
    apply,
    map_statements,
    map_values,
    statements,
    substitute,
    terms,
    variables,
)
from treadle.pipeline import Context, KernelPass


@attrs.frozen
class PromoteRegisters(KernelPass):
    """Turn a private array into one variable for each vector, if its indices are constant."""

    name: ClassVar[str] = "promote-registers"
    after: ClassVar[tuple[str, ...]] = ("treadle/unroll",)

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        uses: dict[Buffer, list[tuple[Access, bool]]] = defaultdict(list)
        pinned = set()  # what anything but a plain store writes must stay in memory
        for statement in statements(kernel.body):
            for access, writes in accesses(statement):
                if access.buffer.space is Space.PRIVATE:
                    uses[access.buffer].append((access, writes))
                if writes and not isinstance(statement, Store):
                    pinned.add(access.buffer)
        widths = {b: w for b, found in uses.items() if b not in pinned and (w := _width(found))}
        registers: dict[tuple[Buffer, int], Temp] = {}

        def register(access: Access) -> tuple[Temp, tuple[int, ...]]:
            width, offsets = widths[access.buffer], _offsets(access)
            key = access.buffer, offsets[0] // width
            temp = registers.setdefault(key, Temp(access.buffer.dtype, width))
            return temp, tuple(offset % width for offset in offsets)

        def read(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or expr.access.buffer not in widths:
                return expr
            temp, choice = register(expr.access)
            chosen = temp if choice == tuple(range(temp.lanes)) else Permute(temp, choice)
            return _masked(expr.access, chosen, Literal(0, temp.dtype))

        def rewrite(original: Statement) -> Block:
            statement = map_values(original, read)
            if not isinstance(statement, Store) or statement.access.buffer not in widths:
                return (statement,)
            temp, _ = register(statement.access)
            return (Assign(temp, _masked(statement.access, statement.value, temp)),)

        body = map_statements(kernel.body, rewrite)
        declared = tuple(Let(temp, Literal(0, temp.dtype)) for temp in registers.values())
        allocations = tuple(buffer for buffer in kernel.allocations if buffer not in widths)
        return attrs.evolve(kernel, allocations=allocations, body=declared + body)


def _masked(access: Access, value: Expr, otherwise: Expr) -> Expr:
    if not access.mask:
        return value
    return apply(Op.SELECT, Holds(access.mask, access.lane), value, otherwise)


def _offsets(access: Access) -> list[int]:
    """The constant offset of each lane, or nothing if they are not constant."""
    offset, lane = access.offset, access.lane
    coefficients = dict(terms(offset))
    start, step = coefficients.pop((), 0), coefficients.pop((lane,), 0) if lane else 0
    if not coefficients:
        return [start + step * k for k in range(access.lanes)]
    if not variables(offset) <= {lane}:
        return []
    offsets = [substitute(offset, {lane: k} if lane else {}) for k in range(access.lanes)]
    constants = [offset for offset in offsets if isinstance(offset, int)]
    return constants if constants == offsets else []


def _width(uses: list[tuple[Access, bool]]) -> int | None:
    """The lanes of a register such that each store fills one, and each load stays within one."""
    width = max(access.lanes for access, _ in uses)
    for access, writes in uses:
        if not (offsets := _offsets(access)):
            return None
        whole = [offsets[0] // width * width + lane for lane in range(width)]
        fits = offsets == whole if writes else set(offsets) <= set(whole)
        if not fits:
            return None
    return width
