"""Ask for memory while a micro-tile computes, so that the work after it does not wait."""

from collections.abc import Callable, Sequence

from treadle.ir import (
    Access,
    CheckIndex,
    Index,
    KernelBuilder,
    Literal,
    Prefetch,
    Space,
    Var,
    accesses,
    ceil_div,
    statements,
    stride,
    substitute,
    unflatten,
    variables,
)
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._tiling import Tiling

LINE_BYTES = 64


def _touched(build: Callable[[KernelBuilder], object]) -> list[Access]:
    """The global accesses that `build` would emit, unless their places depend on data."""
    build(scratch := KernelBuilder())
    body = list(statements(scratch.finish().body))
    if any(isinstance(statement, CheckIndex) for statement in body):
        return []
    found = (access for statement in body for access, _ in accesses(statement))
    return [access for access in found if access.buffer.space is Space.GLOBAL]


def _prefetch(builder: KernelBuilder, access: Access, beyond: Index = 0) -> None:
    if access.indices:
        *outer, last = access.indices
        builder.emit(Prefetch(Access(access.buffer, (*outer, last + beyond))))


def prefetch_reads(builder: KernelBuilder, read: Callable[[KernelBuilder], object]) -> None:
    """What `read` would load."""
    for access in _touched(read):
        _prefetch(builder, access)


def prefetch_results(
    builder: KernelBuilder,
    problem: Problem,
    tiling: Tiling,
    batch: Sequence[Index],
    first: Index,
    left: Index,
) -> None:
    """What the epilogue will read and write for the tile at row `first` and column `left`."""
    per_line, zero = LINE_BYTES // problem.dtype.itemsize, Literal(0, problem.dtype)
    with builder.loop(tiling.height) as i, builder.loop(ceil_div(tiling.width, per_line)) as line:
        row, column = first + i, left + line * per_line
        for access in _touched(lambda b: problem.finish(b, batch, row, column, zero)):
            if variables(row) & variables(access.offset):  # a bias is in the cache already
                _prefetch(builder, access)


def prefetch_panel(
    builder: KernelBuilder,
    problem: Problem,
    tiling: Tiling,
    batch: Sequence[Index],
    start: Index,
    left: Index,
    share: tuple[Index, Index],
) -> None:
    """One `share` out of so many of the unpacked depth block at `start` and column `left`."""
    k, column = Var(problem.depth), Var(problem.columns)
    per_line, (own_share, shares) = LINE_BYTES // problem.dtype.itemsize, share
    for access in _touched(lambda b: problem.right(b, batch, k + 0, column + 0))[:1]:
        # Unless its rows are contiguous, take each column for one run of memory, in any order.
        by_rows, kc = stride(access.offset, column) == 1, tiling.depth_block
        runs, length = (kc, tiling.width) if by_rows else (tiling.width, kc)
        lines = ceil_div(length, per_line)
        per_share = ceil_div(runs * lines, shares)
        with builder.loop(runs * lines, stop=per_share) as step:
            run, line = unflatten(own_share * per_share + step, (runs, lines))
            at = {k: start + run, column: left} if by_rows else {k: 0, column: left + run}
            indices = tuple(substitute(index, at) for index in access.indices)
            beyond = line * per_line if by_rows else start + line * per_line
            _prefetch(builder, Access(access.buffer, indices), beyond)
