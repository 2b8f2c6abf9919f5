"""Report the failure of the earliest trip, although the trips run at once.

The error word keeps whichever failure comes first in time. So each share of the trips notes its own
failure in an array and stops, and a later kernel raises the first that it finds there.
"""

from collections.abc import Callable, Hashable

import attrs

from treadle.ir import (
    NEVER,
    Access,
    Assert,
    BindIndex,
    Block,
    CheckIndex,
    DType,
    Expr,
    Holds,
    If,
    IndexValue,
    Literal,
    Op,
    Permute,
    Statement,
    Stop,
    StopIfFailed,
    Store,
    Var,
    apply,
    map_statements,
    statements,
)

_Check = Assert | BindIndex | CheckIndex
_NEVER_TRUE, _NEVER_INSIDE = Literal(False, DType.BOOL), Literal(-(2**63), DType.INT64)


def any_lane(flags: Expr, let: Callable[[Expr], Expr] = lambda value: value) -> Expr:
    """Whether any lane of a bool vector is true."""
    distance = flags.lanes
    while (distance := distance // 2) > 0:
        flags = let(flags | Permute(flags, tuple(k ^ distance for k in range(flags.lanes))))
    return Permute(flags, (0,)) if flags.lanes > 1 else flags


def _kind(check: _Check) -> Hashable:
    """Checks of one kind raise the same error."""
    if isinstance(check, CheckIndex):
        return check.failure or check.var.extent
    return check.failure


def kinds_of_failure(block: Block) -> dict[Hashable, Statement]:
    """For each error that the block can raise, a statement that is sure to raise it."""
    found: dict[Hashable, Statement] = {}
    for check in statements(block):
        if isinstance(check, CheckIndex):
            fresh = Var(check.var.extent)
            found[_kind(check)] = attrs.evolve(check, var=fresh, value=_NEVER_INSIDE, mask=())
        elif isinstance(check, Assert | BindIndex):
            found[_kind(check)] = Assert(_NEVER_TRUE, check.failure)
    return found


def with_noted_failures(block: Block, note: Access) -> Block:
    """In place of failing, the block stores 1 for the first of its kinds of failure, and so on."""
    numbers = {kind: number for number, kind in enumerate(kinds_of_failure(block), 1)}

    def replace(check: Statement) -> Block:
        if isinstance(check, StopIfFailed):
            return ()
        if not isinstance(check, _Check):
            return (check,)
        noting = (Store(note, Literal(numbers[_kind(check)], note.buffer.dtype)), Stop())
        if isinstance(check, Assert):
            return (If(any_lane(~check.value), noting),)
        extent, value = IndexValue(check.var.extent), check.value.cast(DType.INT64)
        if isinstance(check, BindIndex):
            return If((value < 0) | (value >= extent), noting), check
        is_outside = (value < (-extent if check.value.dtype.kind == "i" else 0)) | (value >= extent)
        is_outside = is_outside & Holds(check.mask) if check.mask else is_outside
        return If(is_outside, noting), attrs.evolve(check, mask=NEVER)

    return (Store(note, Literal(0, note.buffer.dtype)), *map_statements(block, replace))


def raising(block: Block, noted: Expr) -> Block:
    """Statements that raise what `with_noted_failures` has noted for the block."""
    failing = enumerate(kinds_of_failure(block).values(), 1)
    return tuple(If(apply(Op.EQ, noted, number), (statement,)) for number, statement in failing)
