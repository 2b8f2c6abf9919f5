"""Keep a kernel inside its buffers, whatever its author forgot."""

from collections.abc import Iterator

import attrs

from treadle.ir._indices._addressing import NEVER, Mask, below, simplify_mask
from treadle.ir._indices._index import Index, Var, nonnegative
from treadle.ir._kernels._children import rebuild
from treadle.ir._kernels._expr import Access, Holds, Literal
from treadle.ir._kernels._kernel import Block, CheckIndex, For, If, Kernel, Prefetch, Statement
from treadle.ir._kernels._walk import branch, map_accesses
from treadle.ir._types import DType

_OUTSIDE = Literal(-(2**63), DType.INT64)


def check_bounds(kernel: Kernel) -> Kernel:
    """Mask each access that is not proved to be in range, and fail the call where it is not."""
    return attrs.evolve(kernel, body=_block(kernel.body, ()))


def _block(block: Block, facts: Mask) -> Block:
    return tuple(new for statement in block for new in _statement(statement, facts))


def _statement(original: Statement, facts: Mask) -> Block:
    if isinstance(original, Prefetch):  # it may be out of range
        return (original,)
    checks: list[Statement] = []

    def guard(access: Access) -> Access:
        unproved = dict(_unproved(access, facts))
        for condition, extent in unproved.items():
            failure = Holds(simplify_mask(access.mask + below(condition, 0)))
            check = branch(failure, (CheckIndex(Var(extent), _OUTSIDE),))
            checks.extend([For(access.lane, check)] if access.lane else check)
        return attrs.evolve(access, mask=simplify_mask((*access.mask, *unproved)))

    match statement := map_accesses(original, guard):
        case For(var, body, kind, stop) if stop is not None:
            statement = For(var, _block(body, facts + below(var, stop)), kind, stop)
        case If(Holds(mask) as condition, body, otherwise):
            statement = If(condition, _block(body, facts + mask), _block(otherwise, facts))
        case _:
            statement = rebuild(statement, {"blocks": lambda block: _block(block, facts)})
    return (*checks, statement)


def _unproved(access: Access, facts: Mask) -> Iterator[tuple[Index, Index]]:
    """Each condition for being in range that the facts do not imply, with its axis's extent."""
    known = (0, *facts, *access.mask)
    for index, extent in zip(access.indices, access.buffer.shape, strict=True):
        for condition in (index, extent - 1 - index):
            if access.mask != NEVER and not any(nonnegative(condition - fact) for fact in known):
                yield condition, extent
