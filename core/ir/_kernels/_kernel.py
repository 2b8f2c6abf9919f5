"""Kernel IR statements, and the kernel that holds them."""

from __future__ import annotations

import enum
from typing import TypeAlias

import attrs

from treadle.ir._failure import Failure
from treadle.ir._fields import DECLARED, HINTED, UNHASHED, WRITTEN
from treadle.ir._indices._addressing import Mask, plain_mask
from treadle.ir._indices._index import Index, Var, interval, product
from treadle.ir._kernels._expr import Access, Buffer, Expr, Temp


@attrs.frozen(eq=False)
class Let:
    """Declare a variable for the rest of the block."""

    temp: Temp = attrs.field(metadata=DECLARED)
    value: Expr


@attrs.frozen(eq=False)
class Assign:
    """Change a variable."""

    temp: Temp
    value: Expr


@attrs.frozen(eq=False)
class Store:
    """Write an element or a vector. Loads inside `value` happen first."""

    access: Access = attrs.field(metadata=WRITTEN)
    value: Expr


@attrs.frozen(eq=False)
class AtomicAdd:
    """Add a scalar to an element in one step. Two of these never race with each other."""

    access: Access = attrs.field(metadata=WRITTEN)
    value: Expr


@attrs.frozen(eq=False)
class Prefetch:
    """A hint that an element will be read soon. It reads nothing and may be out of range."""

    access: Access = attrs.field(metadata=HINTED)


@attrs.frozen(eq=False)
class CheckIndex:
    """Bind `var` to an integer from the data, for the rest of the block.

    A negative value counts from the end of `var.extent`. One that is still out of range binds
    zero and, if `mask` holds, makes the call fail once its kernels have finished. The error is
    `failure` if there is one, and otherwise gives the extent.
    """

    var: Var = attrs.field(metadata=DECLARED)
    value: Expr
    mask: Mask = attrs.field(default=(), converter=plain_mask)
    failure: Failure | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(eq=False)
class Assert:
    """Make the call fail, once its kernels have finished, unless `value` is true in every lane.

    The kernel goes on, so it must stay inside its buffers whatever the answer is.
    """

    value: Expr
    failure: Failure


@attrs.frozen(eq=False)
class BindIndex:
    """Bind `var` to an int64 for the rest of the block.

    A value outside `range(var.extent)` fails the call, and then acts as `StopIfFailed`.
    """

    var: Var = attrs.field(metadata=DECLARED)
    value: Expr
    failure: Failure


@attrs.frozen(eq=False)
class StopIfFailed:
    """End the thread if it, or an earlier kernel, has failed the call.

    After a failure, other threads may end too. So the kernel can have no barrier and no shuffle.
    """


@attrs.frozen(eq=False)
class Stop:
    """End the thread. As with `StopIfFailed`, the kernel can have no barrier and no shuffle."""


class LoopKind(enum.Enum):
    """How a loop should run. The iterations of a `VECTOR` loop must be independent."""

    SERIAL = "serial"
    UNROLL = "unroll"
    VECTOR = "vector"


@attrs.frozen(eq=False)
class For:
    """Run `body` for `var` from zero up to its extent, or up to `stop` if that comes first."""

    var: Var
    body: Block
    kind: LoopKind = LoopKind.SERIAL
    stop: Index | None = None


@attrs.frozen(eq=False)
class While:
    """Run `body` again and again while `flag` is true. That is a `Temp`, which the body assigns."""

    flag: Expr
    body: Block


@attrs.frozen(eq=False)
class If:
    """Branch on a scalar. Analyses learn facts only from a condition that is a `Holds`."""

    condition: Expr
    body: Block
    otherwise: Block = ()


class Hazard(enum.Enum):
    """Why two accesses by different threads must be ordered."""

    READ_AFTER_WRITE = "read after write"
    WRITE_AFTER_READ = "write after read"
    WRITE_AFTER_WRITE = "write after write"


@attrs.frozen(eq=False)
class Barrier:
    """Wait for all threads of the group, and order their local and global accesses."""

    reasons: tuple[tuple[Buffer, Hazard], ...] = ()


Statement: TypeAlias = (
    Let
    | Assign
    | Store
    | AtomicAdd
    | Prefetch
    | CheckIndex
    | Assert
    | BindIndex
    | StopIfFailed
    | Stop
    | For
    | While
    | If
    | Barrier
)
"""Any kind of statement, from `Let` to `Barrier`."""
Block: TypeAlias = tuple[Statement, ...]
"""A tuple of statements."""


@attrs.frozen(eq=False)
class Kernel:
    """A body that runs once for every value of the `groups` and `threads` variables.

    Groups run in any order and cannot wait for one another. The threads of a group share its
    local buffers, and their number is constant. In both tuples the last variable moves fastest.
    """

    parameters: tuple[Buffer, ...]
    allocations: tuple[Buffer, ...]
    groups: tuple[Var, ...]
    threads: tuple[Var, ...]
    body: Block
    label: str = attrs.field(default="kernel", metadata=UNHASHED)

    @property
    def group_count(self) -> Index:
        return product(var.extent for var in self.groups)

    @property
    def thread_count(self) -> int:
        return int(interval(product(var.extent for var in self.threads))[1])
