"""Where a kernel touches shared memory, under what conditions, and between which barriers."""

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
    Load,
    Mask,
    Mma,
    Permute,
    Shuffle,
    Space,
    Statement,
    Store,
    Temp,
    Var,
    expressions,
    interval,
    nonnegative,
    variables,
)
from treadle.pipeline._races._proof import Footprint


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

    statement: For | If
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
        return Footprint(offset, self.context.facts + self.access.mask)


Item: TypeAlias = Site | Barrier | Nest


class Outline:
    """A kernel reduced to its barriers, the nests around them, and the sites of some buffers."""

    def __init__(self, kernel: Kernel, buffers: Sequence[Buffer]) -> None:
        self.sites: dict[Buffer, list[Site]] = {buffer: [] for buffer in buffers}
        self.barrier_nests: list[Nest] = []
        self.items = self._gather(kernel.body, Context())

    def _gather(self, block: Block, context: Context) -> list[Item]:
        items: list[Item] = []
        for statement in block:
            for access, action in _touches(statement):
                if access.buffer in self.sites:
                    items.append(site := Site(access, action, statement, context))
                    self.sites[access.buffer].append(site)
            if isinstance(statement, Barrier):
                items.append(statement)
            elif isinstance(statement, For | If):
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


def _arms(statement: For | If) -> list[tuple[Block, Mask]]:
    if isinstance(statement, For):
        facts = () if statement.stop is None else (statement.stop - 1 - statement.var,)
        return [(statement.body if statement.var.extent != 0 else (), facts)]
    mask = statement.condition.mask if isinstance(statement.condition, Holds) else ()
    negated = (-1 - mask[0],) if len(mask) == 1 and statement.otherwise else ()
    return [(statement.body, mask), (statement.otherwise, negated)]


def _leaves(root: Expr) -> Iterator[Expr]:
    stack = [root]
    while stack:
        expr = stack.pop()
        if isinstance(expr, Apply):
            stack += reversed(expr.operands)
        elif isinstance(expr, Permute):
            stack.append(expr.vector)
        elif isinstance(expr, Shuffle):
            stack.append(expr.value)
        elif isinstance(expr, Mma):
            stack += (expr.addend, expr.right, expr.left)
        else:
            yield expr


def _touches(statement: Statement) -> list[tuple[Access, Action]]:
    if isinstance(statement, If):
        root = statement.condition
    elif isinstance(statement, (Let, Assign, Store, AtomicAdd, CheckIndex, Assert)):
        root = statement.value
    else:
        return []
    found = [(leaf.access, Action.READ) for leaf in _leaves(root) if isinstance(leaf, Load)]
    if isinstance(statement, Store):
        found.append((statement.access, Action.WRITE))
    elif isinstance(statement, AtomicAdd):
        found.append((statement.access, Action.ADD))
    return found


@attrs.frozen
class Meeting:
    """Sites that two threads may reach with no barrier between, one from each list.

    Both threads are then in the same iteration of each loop whose variable is in `shared`.
    """

    earlier: list[Site]
    later: list[Site]
    shared: frozenset[Var]


@attrs.frozen
class _Ends:
    """The sites that no barrier parts from a block's start, and from its end."""

    head: list[Site]
    tail: list[Site]
    passable: bool  # whether some path through the block meets no barrier


def meetings(items: Sequence[Item], shared: frozenset[Var]) -> Generator[Meeting, None, _Ends]:
    """Every meeting in a block whose barriers all threads reach together."""
    ends = _Ends([], [], True)
    for piece in _runs(items):
        if isinstance(piece, list):
            yield Meeting(piece, piece, shared)
            step = _Ends(piece, piece, True)
        elif isinstance(piece, Barrier):
            step = _Ends([], [], False)
        elif isinstance(loop := piece.statement, For):
            step = yield from meetings(piece.arms[0], shared | {loop.var})
            limits = [loop.var.extent] if loop.stop is None else [loop.var.extent, loop.stop]
            if all(interval(limit)[1] > 1 for limit in limits):
                yield Meeting(step.tail, step.head, shared)
            if not all(nonnegative(limit - 1) for limit in limits):
                step = _Ends(step.head, step.tail, True)
        else:
            one = yield from meetings(piece.arms[0], shared)
            two = yield from meetings(piece.arms[1], shared)
            step = _Ends(one.head + two.head, one.tail + two.tail, one.passable or two.passable)
        yield Meeting(ends.tail, step.head, shared)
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
        self.split_exchange: str | None = None  # one that only some threads may reach
        known = 0
        while known < len(self._varying):
            known = len(self._varying)
            self._spread(body, False)

    def splits(self, statement: For | If) -> bool:
        """Whether threads may take different ways through a loop or a branch."""
        if isinstance(statement, If):
            return self._varies(statement.condition)
        return statement.stop is not None and self._moves([statement.stop])

    def _spread(self, block: Block, split: bool) -> None:
        for statement in block:
            for expr in expressions(statement) if split else ():
                if isinstance(expr, Shuffle | Mma):
                    self.split_exchange = "an mma" if isinstance(expr, Mma) else "a shuffle"
            if isinstance(statement, (Let, Assign)):
                if statement.temp not in self._varying and (split or self._varies(statement.value)):
                    self._varying.add(statement.temp)
            elif isinstance(statement, CheckIndex):
                if self._varies(statement.value):
                    self._varying.add(statement.var)
            elif isinstance(statement, For):
                self._spread(statement.body, split or self.splits(statement))
            elif isinstance(statement, If):
                self._spread(statement.body + statement.otherwise, split or self.splits(statement))

    def _moves(self, indices: Sequence[Index]) -> bool:
        return any(not self._varying.isdisjoint(variables(index)) for index in indices)

    def _varies(self, expr: Expr) -> bool:
        return any(map(self._leaf_varies, _leaves(expr)))

    def _leaf_varies(self, leaf: Expr) -> bool:
        match leaf:
            case Load(access):
                private = access.buffer.space is Space.PRIVATE
                return private or self._moves(access.indices + access.mask)
            case IndexValue(index):
                return self._moves([index])
            case Holds(mask):
                return self._moves(mask)
        return leaf in self._varying
