"""Keep track of which arrays may be the same one, after a branch or a loop has chosen among them.

After `if c: y = x`, a write to `y` shows in `x` just where `c` held. The two memories are then
*aliases* with that flag, and a write to one leaves the other behind until it is read. Where no flag
is known, or they overlap only in part, reading the other is refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from treadle import ops
from treadle.ir import Index, Op, Value
from treadle.plugins.numpy._control._state._snapshot import Changes, Snapshot
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._memory import Memory

Place: TypeAlias = Hashable  # of a part among all that a region carries


@attrs.frozen(eq=False)
class Held:
    """An array, and what it may overlap at the end of a body."""

    array: TracedArray
    root: Memory
    aliases: frozenset[Memory]

    @classmethod
    def among(cls, parts: Mapping[Place, Any]) -> dict[Place, Held]:
        roots = {k: (a, a._memory.root) for k, a in parts.items() if isinstance(a, TracedArray)}
        return {k: cls(array, root, frozenset(root.aliases)) for k, (array, root) in roots.items()}

    @property
    def is_whole(self) -> bool:
        return self.array._memory is self.root

    def overlaps(self, root: Memory) -> bool:
        return root is self.root or root in self.aliases


def overlaps(snapshot: Snapshot, held: Mapping[Place, Held]) -> dict[tuple[Place, Any], bool]:
    """Each place with each other place and older memory that it may overlap, and if it is that."""
    found: dict[tuple[Place, Any], bool] = {}
    for place, one in held.items():
        for root in filter(snapshot.is_old, (one.root, *one.aliases)):
            found[place, root] = one.is_whole and root is one.root
    for (place, one), (other_place, other) in itertools.combinations(held.items(), 2):
        if one.overlaps(other.root):
            found[place, other_place] = one.array._memory is other.array._memory
    return found


def new_links(snapshot: Snapshot, changes: Changes) -> set[tuple[Memory, Memory]]:
    """The older memories that a body has made aliases, as by appending one to a list."""
    return {
        (memory, other)
        for memory, contents in changes.memories.items()
        for other in contents.aliases
        if snapshot.is_old(other) and other not in snapshot.before[memory].aliases
    }


def link_branches(
    arrays: Mapping[Place, TracedArray], sides: Sequence[Mapping[Any, bool]], condition: Value
) -> None:
    """`sides` has the `overlaps` of the two branches."""
    flags = condition, ops.elementwise(Op.EQ, condition, False)
    for pair in {**sides[0], **sides[1]}:
        first, second = (x if type(x) is Memory else arrays[x]._memory for x in pair)
        answers = [
            (side[pair], flag) for side, flag in zip(sides, flags, strict=True) if pair in side
        ]
        flag = answers[0][1] if len(answers) == 1 else ops.constant(True)
        first.link(second, flag if all(is_same for is_same, _ in answers) else None)


@attrs.frozen
class Route:
    """The places that a loop passes one of its initial arrays through, one for each trip."""

    places: tuple[Place, ...]
    is_cycle: bool
    """Otherwise the array is dropped after the last."""

    def flags(self, trips: Index | Value) -> list[bool | Value]:
        """For each place, whether the array is there after so many trips."""
        count = len(self.places)
        if isinstance(trips, int):
            return [(trips % count if self.is_cycle else trips) == k for k in range(count)]
        done = trips if isinstance(trips, Value) else ops.size_value(trips)
        done = ops.elementwise(Op.FLOOR_MOD, done, count) if self.is_cycle else done
        return [ops.equal(done, k) for k in range(count)]


def route_of(
    start: Place, heads: Mapping[Place, TracedArray], ends: Mapping[Place, Held]
) -> Route | None:
    """None if the data decides it, or if the array is ever in two places or in part of one."""
    places = [start]
    while True:
        head = heads[places[-1]]._memory
        found = [place for place, held in ends.items() if held.overlaps(head)]
        if not found:
            return Route(tuple(places), is_cycle=False)
        if len(found) > 1 or ends[found[0]].array._memory is not head:
            return None
        if found[0] in places:
            return Route(tuple(places), is_cycle=True) if found[0] == start else None
        places.append(found[0])
