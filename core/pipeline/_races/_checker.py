"""The race checker: it refuses every kernel whose shared accesses are not proved to be ordered.

It shares no analysis with the pass that inserts barriers, so that one mistake cannot fool both.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from treadle._forks import unlocked_property
from treadle.ir import (
    Barrier,
    Buffer,
    For,
    If,
    Kernel,
    Mma,
    Shuffle,
    Space,
    Var,
    While,
    expressions,
    format_index,
    statements,
    variables,
)
from treadle.pipeline._races._proof import apart_or_owned, one_owner
from treadle.pipeline._races._sites import (
    STOPS,
    Concurrent,
    Divergence,
    Nest,
    Outline,
    Site,
    concurrent_sites,
)
from treadle.pipeline._races._witness import Enumerator


@attrs.frozen
class Race:
    """What is raced on, by which accesses, and whether a barrier could order them."""

    subject: str
    detail: str
    fixable: bool


def find_race(kernel: Kernel) -> Race | None:
    """The first race that cannot be ruled out in a verified kernel, or None."""
    return next(_Checker(kernel).races(), None)


def is_race_free(kernel: Kernel) -> bool:
    """Whether the race checker accepts a kernel as it is. A scheduler may ask in advance."""
    return find_race(kernel) is None


class _Checker:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.groups = tuple(var for var in kernel.groups if var.extent != 1)
        self.threads = tuple(var for var in kernel.threads if var.extent != 1)
        self.enumerator = Enumerator()

    @unlocked_property
    def divergence(self) -> Divergence:
        return Divergence(self.kernel.body, frozenset(self.threads))

    def races(self) -> Iterator[Race]:
        spaces = []  # those that several threads share
        if self.groups or self.threads:
            spaces.append(Space.GLOBAL)
        if self.threads:
            spaces.append(Space.LOCAL)
        outline = Outline(self.kernel, spaces)
        if self.threads:
            yield from self._divergent_barriers(outline.barrier_nests)
            yield from self._stops_before_meeting()
            if op := self.divergence.divergent_op:
                yield Race(op, "whether it is reached depends on the thread", False)
        unsettled = []
        for buffer, sites in outline.sites.items():
            if buffer.space is Space.GLOBAL:
                if _one_owner(sites, self.groups + self.threads, frozenset()):
                    continue
                for a, b in self._conflicts(sites, sites, self.groups, frozenset()):
                    accesses = self._describe(a, b, "group", self.groups, frozenset())
                    yield Race(_subject(buffer), f"{accesses}; no barrier orders two groups", False)
            unsettled.append(buffer)
        if self.threads and unsettled:
            for concurrent in concurrent_sites(outline.items, frozenset(self.groups)):
                for buffer in unsettled:
                    yield from self._thread_races(concurrent, buffer)

    def _divergent_barriers(self, nests: Sequence[Nest]) -> Iterator[Race]:
        for nest in nests:
            if self.divergence.diverges(nest.statement):
                is_loop = not isinstance(nest.statement, If)
                where = "in a loop whose stop" if is_loop else "under a condition that"
                detail = f"it lies {where} depends on the thread, so some threads may not reach it"
                yield Race("a barrier", detail, False)

    def _stops_before_meeting(self) -> Iterator[Race]:
        """Other groups write the error word at any time, so threads never stop all together."""
        every = list(statements(self.kernel.body))
        if any(isinstance(statement, STOPS) for statement in every):
            used = {type(node) for s in every for node in (s, *expressions(s))}
            for kind, name in ((Barrier, "a barrier"), (Shuffle, "a shuffle"), (Mma, "an mma")):
                if kind in used:
                    yield Race(name, "a thread that stops after a failure may not reach it", False)

    def _thread_races(self, concurrent: Concurrent, buffer: Buffer) -> Iterator[Race]:
        earlier, later = (
            [site for site in sites if site.access.buffer is buffer]
            for sites in (concurrent.earlier, concurrent.later)
        )
        for a, b in self._conflicts(earlier, later, self.threads, concurrent.shared):
            if self._exclusive(a, b, concurrent.shared):
                continue
            lockstep = self._inseparable(a, b)
            if lockstep is None or self._safe(a, b, self.threads, lockstep):
                shared, fixable, verdict = concurrent.shared, True, "no barrier lies between them"
            else:
                shared, fixable, verdict = lockstep, False, "no barrier can lie between them"
            accesses = self._describe(a, b, "thread", self.threads, shared)
            yield Race(_subject(buffer), f"{accesses}; {verdict}", fixable)

    def _conflicts(
        self, earlier: list[Site], later: list[Site], owners: Sequence[Var], shared: frozenset[Var]
    ) -> Iterator[tuple[Site, Site]]:
        """The pairs in which two different owners may touch one element, one of them writing."""
        actions = itertools.product({s.action for s in earlier}, {s.action for s in later})
        if not any(a.conflicts_with(b) for a, b in actions):
            return
        if _one_owner(earlier + later, owners, shared):
            return
        if earlier == later:
            pairs = ((a, b) for k, b in enumerate(later) for a in (b, *earlier[:k]))
        else:
            pairs = ((a, b) for b in later for a in earlier)
        for a, b in pairs:
            if a.action.conflicts_with(b.action) and not self._safe(a, b, owners, shared):
                yield a, b

    def _safe(self, a: Site, b: Site, owners: Sequence[Var], shared: frozenset[Var]) -> bool:
        pair = a.footprint, b.footprint
        return self.enumerator.rules_out(*pair, owners, shared) or apart_or_owned(
            *pair, a.access.buffer.shape, owners, shared
        )

    def _exclusive(self, a: Site, b: Site, shared: frozenset[Var]) -> bool:
        """Whether the sites lie in the two arms of one branch, of which the group takes one."""
        for nest, same_arm in _common_nests(a, b):
            if isinstance(nest.statement, For) and nest.statement.var not in shared:
                return False
            if isinstance(nest.statement, While):  # another trip may take the other arm
                return False
            if not same_arm:
                return not self.divergence.diverges(nest.statement)
        return False

    def _inseparable(self, a: Site, b: Site) -> frozenset[Var] | None:
        """The variables that barriers could keep in step, or None if one fits between the sites."""
        lockstep = set(self.groups)
        for nest, _ in _common_nests(a, b):
            if self.divergence.diverges(nest.statement):
                return frozenset(lockstep)
            if isinstance(nest.statement, For):
                lockstep.add(nest.statement.var)
        return frozenset(lockstep) if a.statement is b.statement else None

    def _describe(
        self, a: Site, b: Site, noun: str, owners: Sequence[Var], shared: frozenset[Var]
    ) -> str:
        buffer = a.access.buffer
        name = buffer.label or "buffer"
        found = self.enumerator.witness(a.footprint, b.footprint, buffer.shape, owners, shared)
        if found is not None:
            element = f"{name}[{', '.join(map(str, found.element))}]"
            given = ", ".join(f"{size.label} = {value}" for size, value in found.sizes.items())
            return (
                f"{f'with {given}, ' if given else ''}{noun} {found.first} {a.action.value} "
                f"{element}; {noun} {found.second} {b.action.value} {element}"
            )
        names = self._names(a, b)
        first, second = (
            f"{name}[{', '.join(format_index(index, names) for index in site.access.indices)}]"
            for site in (a, b)
        )
        return (
            f"one {noun} {a.action.value} {first}; another {b.action.value} {second}; "
            "these are not proved distinct"
        )

    def _names(self, a: Site, b: Site) -> dict[Any, str]:
        used = {var for index in a.access.indices + b.access.indices for var in variables(index)}
        others = sorted(used.difference(self.groups, self.threads), key=lambda var: var._serial)
        kinds = (("group", self.groups), ("thread", self.threads), ("i", others))
        return {var: f"{stem}_{k}" for stem, axes in kinds for k, var in enumerate(axes)}


def _one_owner(sites: Sequence[Site], owners: Sequence[Var], shared: frozenset[Var]) -> bool:
    if not sites:
        return True
    footprints = [site.footprint for site in sites]
    return one_owner(footprints, sites[0].access.buffer.shape, owners, shared)


def _common_nests(a: Site, b: Site) -> Iterator[tuple[Nest, bool]]:
    """The nests around both sites, outermost first, and whether both are in the same arm."""
    for (nest, arm), (other, other_arm) in zip(a.context.path, b.context.path, strict=False):
        if nest is not other:
            return
        yield nest, arm == other_arm


def _subject(buffer: Buffer) -> str:
    space = buffer.space.value
    return f"{space} buffer {buffer.label!r}" if buffer.label else f"a {space} buffer"
