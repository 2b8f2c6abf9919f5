"""Keep a kernel inside its buffers, whatever its author forgot."""

from collections.abc import Iterator

import attrs

from treadle.ir._indices._addressing import NEVER, Mask, simplify_mask
from treadle.ir._indices._index import Index, Var, nonnegative
from treadle.ir._kernels._expr import Access, Expr, Holds, Literal, Load
from treadle.ir._kernels._kernel import (
    AtomicAdd,
    Block,
    CheckIndex,
    For,
    If,
    Kernel,
    Statement,
    Store,
)
from treadle.ir._kernels._walk import branch, map_values
from treadle.ir._types import DType

_OUTSIDE = Literal(-(2**63), DType.INT64)


def check_bounds(kernel: Kernel) -> Kernel:
    """Mask each access that is not proved to be in range, and fail the call where it is not."""
    return attrs.evolve(kernel, body=_block(kernel.body, ()))


def _block(block: Block, facts: Mask) -> Block:
    return tuple(new for statement in block for new in _statement(statement, facts))


def _statement(original: Statement, facts: Mask) -> Block:
    checks: list[Statement] = []

    def guard(access: Access) -> Access:
        doubts = dict(_doubts(access, facts))
        for condition, extent in doubts.items():
            failure = Holds(simplify_mask((*access.mask, -1 - condition)))
            check = branch(failure, (CheckIndex(Var(extent), _OUTSIDE),))
            checks.extend([For(access.lane, check)] if access.lane else check)
        return attrs.evolve(access, mask=simplify_mask((*access.mask, *doubts)))

    def guard_load(expr: Expr) -> Expr:
        return Load(guard(expr.access)) if isinstance(expr, Load) else expr

    match statement := map_values(original, guard_load):
        case Store(access) | AtomicAdd(access):
            statement = attrs.evolve(statement, access=guard(access))
        case For(var, body, kind, stop):
            below_stop = () if stop is None else (stop - 1 - var,)
            statement = For(var, _block(body, facts + below_stop), kind, stop)
        case If(condition, body, otherwise):
            holds = condition.mask if isinstance(condition, Holds) else ()
            statement = If(condition, _block(body, facts + holds), _block(otherwise, facts))
    return (*checks, statement)


def _doubts(access: Access, facts: Mask) -> Iterator[tuple[Index, Index]]:
    """Each condition for being in range that the facts do not imply, with its axis's extent."""
    known = (0, *facts, *access.mask)
    for index, extent in zip(access.indices, access.buffer.shape, strict=True):
        for condition in (index, extent - 1 - index):
            if access.mask != NEVER and not any(nonnegative(condition - fact) for fact in known):
                yield condition, extent
