"""Where a kernel touches shared memory, under what conditions, and between which barriers.

This is the part of the checker that knows what each statement and expression means. It takes only
their children from the shared traversal, and decides for itself which accesses read and write.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import TypeAlias

import attrs

from treadle.ir import (
    Access,
    Apply,
    Assert,
    Assign,
    AtomicAdd,
    Barrier,
    BindIndex,
    Block,
    Buffer,
    CheckIndex,
    Expr,
    For,
    Holds,
    If,
    Index,
    IndexValue,
    Kernel,
    Let,
    Literal,
    Load,
    Mask,
    Mma,
    Permute,
    Prefetch,
    Shuffle,
    Space,
    Statement,
    Stop,
    StopIfFailed,
    Store,
    Temp,
    Var,
    While,
    below,
    expressions,
    interval,
    nonnegative,
    statements,
    variables,
)
from treadle.ir._kernels._children import FIELDS, children, unknown_node
from treadle.pipeline._races._proof import Footprint

# A thread that stops only makes fewer accesses, but it misses the barriers that the others reach.
STOPS = (BindIndex, StopIfFailed, Stop)


class Action(enum.Enum):
    """What an access does to its element."""

    READ = "reads"
    WRITE = "writes"
    ADD = "adds to"

    def conflicts_with(self, other: Action) -> bool:
        return self is not other or self is Action.WRITE


@attrs.frozen(eq=False)
class Nest:
    """One occurrence of a loop or a branch. A block may hold the same statement twice."""

    statement: For | While | If
    arms: list[list[Item]] = attrs.field(factory=list)


@attrs.frozen
class Context:
    """What encloses a statement: nests with the arm taken, and the facts that they give."""

    path: tuple[tuple[Nest, int], ...] = ()
    facts: Mask = ()

    def inside(self, nest: Nest, arm: int, facts: Mask) -> Context:
        return Context((*self.path, (nest, arm)), self.facts + facts)


@attrs.frozen(eq=False)
class Site:
    """An access in its place in the kernel."""

    access: Access
    action: Action
    statement: Statement
    context: Context

    @functools.cached_property
    def footprint(self) -> Footprint:
        # Equal to `access.offset`, which trades the remainders that a proof needs for speed.
        offset: Index = 0
        for index, extent in zip(self.access.indices, self.access.buffer.shape, strict=True):
            offset = offset * extent + index
        return Footprint(offset, self.context.facts + self.access.mask, self.access.indices)


Item: TypeAlias = Site | Barrier | Nest


class Outline:
    """A kernel's barriers, the nests around them, and the sites of what it writes in `spaces`."""

    def __init__(self, kernel: Kernel, spaces: Sequence[Space]) -> None:
        written = (access.buffer for s in statements(kernel.body) for access, _ in _writes(s))
        self.sites: dict[Buffer, list[Site]] = {b: [] for b in written if b.space in spaces}
        self.barrier_nests: list[Nest] = []
        self.items = self._gather(kernel.body, Context())

    def _gather(self, block: Block, context: Context) -> list[Item]:
        items: list[Item] = []
        for statement in block:
            for access, action in _reads(statement) + _writes(statement):
                if access.buffer in self.sites:
                    items.append(site := Site(access, action, statement, context))
                    self.sites[access.buffer].append(site)
            if isinstance(statement, Barrier):
                items.append(statement)
            elif isinstance(statement, For | While | If):
                items += self._enter(Nest(statement), context)
        return items

    def _enter(self, nest: Nest, context: Context) -> list[Item]:
        for arm, (block, facts) in enumerate(_arms(nest.statement)):
            nest.arms.append(self._gather(block, context.inside(nest, arm, facts)))
        inner = [item for arm in nest.arms for item in arm]
        if all(isinstance(item, Site) for item in inner):
            return inner
        self.barrier_nests.append(nest)
        return [nest]


def _arms(statement: For | While | If) -> list[tuple[Block, Mask]]:
    if isinstance(statement, While):
        return [(statement.body, ())]
    if isinstance(statement, For):
        facts = () if statement.stop is None else below(statement.var, statement.stop)
        return [(statement.body if statement.var.extent != 0 else (), facts)]
    mask = statement.condition.mask if isinstance(statement.condition, Holds) else ()
    negated = (-1 - mask[0],) if len(mask) == 1 and statement.otherwise else ()
    return [(statement.body, mask), (statement.otherwise, negated)]


def _reads(statement: Statement) -> list[tuple[Access, Action]]:
    found = []
    for expr in expressions(statement):
        if isinstance(expr, Load):
            found.append((expr.access, Action.READ))
        elif not isinstance(expr, (Temp, Apply, Literal, IndexValue, Holds, Permute, Shuffle, Mma)):
            raise unknown_node(expr, "the race checker")
    return found


def _writes(statement: Statement) -> list[tuple[Access, Action]]:
    """A statement that is listed here must also be right in `Outline` and in `Divergence`."""
    if isinstance(statement, (Let, Assign, For, While, If, Barrier, Prefetch, CheckIndex, Assert)):
        return []
    if isinstance(statement, STOPS):
        return []
    if isinstance(statement, Store):
        return [(statement.access, Action.WRITE)]
    if isinstance(statement, AtomicAdd):
        return [(statement.access, Action.ADD)]
    raise unknown_node(statement, "the race checker")


@attrs.frozen
class Concurrent:
    """Sites that two threads may reach with no barrier between, one from each list.

    Both threads are then in the same iteration of each loop whose variable is in `shared`.
    """

    earlier: list[Site]
    later: list[Site]
    shared: frozenset[Var]


@attrs.frozen
class _Ends:
    """The sites with no barrier between them and a block's start, and likewise for its end."""

    head: list[Site]
    tail: list[Site]
    passable: bool  # whether some path through the block meets no barrier


def concurrent_sites(
    items: Sequence[Item], shared: frozenset[Var]
) -> Generator[Concurrent, None, _Ends]:
    """All the sites that may be concurrent, in a block whose barriers every thread reaches."""
    ends = _Ends([], [], True)
    for piece in _runs(items):
        if isinstance(piece, list):
            yield Concurrent(piece, piece, shared)
            step = _Ends(piece, piece, True)
        elif isinstance(piece, Barrier):
            step = _Ends([], [], False)
        elif isinstance(loop := piece.statement, For):
            step = yield from concurrent_sites(piece.arms[0], shared | {loop.var})
            limits = [loop.var.extent] if loop.stop is None else [loop.var.extent, loop.stop]
            if all(interval(limit)[1] > 1 for limit in limits):
                yield Concurrent(step.tail, step.head, shared)
            if not all(nonnegative(limit - 1) for limit in limits):
                step = _Ends(step.head, step.tail, True)
        elif isinstance(loop, While):  # it may run any number of times, or never
            step = yield from concurrent_sites(piece.arms[0], shared)
            yield Concurrent(step.tail, step.head, shared)
            step = _Ends(step.head, step.tail, True)
        else:
            one = yield from concurrent_sites(piece.arms[0], shared)
            two = yield from concurrent_sites(piece.arms[1], shared)
            step = _Ends(one.head + two.head, one.tail + two.tail, one.passable or two.passable)
        yield Concurrent(ends.tail, step.head, shared)
        ends = _Ends(
            ends.head + step.head if ends.passable else ends.head,
            ends.tail + step.tail if step.passable else step.tail,
            ends.passable and step.passable,
        )
    return ends


def _runs(items: Sequence[Item]) -> Iterator[list[Site] | Barrier | Nest]:
    run: list[Site] = []
    for item in items:
        if isinstance(item, Site):
            run.append(item)
        else:
            yield from (run, item)
            run = []
    yield run


class Divergence:
    """Which values may differ between the threads of a group.

    A load from shared memory at one address gives all threads one value, or else it races and
    the kernel is refused for that.
    """

    def __init__(self, body: Block, threads: frozenset[Var]) -> None:
        self._varying: set[Var | Temp] = set(threads)
        self.divergent_op: str | None = None  # a shuffle or mma that not all threads reach
        known = 0
        while known < len(self._varying):
            known = len(self._varying)
            self._propagate(body, False)

    def diverges(self, statement: For | While | If) -> bool:
        """Whether the threads of a group may take different paths through a loop or a branch."""
        if isinstance(statement, If):
            return self._varies(statement.condition)
        if isinstance(statement, While):
            return self._varies(statement.flag)
        return statement.stop is not None and self._index_varies([statement.stop])

    def _propagate(self, block: Sequence[Statement], divergent: bool) -> None:
        for statement in block:
            if divergent:
                for expr in expressions(statement):
                    if isinstance(expr, Shuffle | Mma):
                        self.divergent_op = "an mma" if isinstance(expr, Mma) else "a shuffle"
            if isinstance(statement, (Let, Assign)):
                if statement.temp in self._varying:
                    continue
                if divergent or self._varies(statement.value):
                    self._varying.add(statement.temp)
            elif isinstance(statement, (CheckIndex, BindIndex)):
                if self._varies(statement.value):
                    self._varying.add(statement.var)
            elif isinstance(statement, (For, While, If)):
                inside = children(statement, FIELDS[type(statement)].blocks)
                self._propagate(inside, divergent or self.diverges(statement))

    def _index_varies(self, indices: Sequence[Index]) -> bool:
        return any(not self._varying.isdisjoint(variables(index)) for index in indices)

    def _varies(self, expr: Expr) -> bool:
        return any(map(self._varies_itself, expressions(expr)))

    def _varies_itself(self, expr: Expr) -> bool:
        """Whether it may differ between threads even if its operands do not."""
        match expr:
            case Temp():
                return expr in self._varying
            case Load(access):
                private = access.buffer.space is Space.PRIVATE
                return private or self._index_varies(access.indices + access.mask)
            case IndexValue(index):
                return self._index_varies([index])
            case Holds(mask):
                return self._index_varies(mask)
        return False
