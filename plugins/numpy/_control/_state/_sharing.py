"""Keep track of which arrays may be the same one, after a branch or a loop has chosen among them.

After `if c: y = x`, a write to `y` shows in `x` just where `c` held. The two memories are then
*aliases* with that flag, and a write to one leaves the other behind until it is read. A region
carries such flags as it does variables. Where two arrays may overlap only in part there is no flag,
and reading one after a write to the other is refused.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

from treadle import ops
from treadle.ir import Constant, Value
from treadle.plugins.numpy._control._state._snapshot import Changes, Snapshot
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._memory import Memory

Place: TypeAlias = Hashable  # of a part among all that a region carries
Pair: TypeAlias = tuple[Any, Any]
"""A place, with a later place or an older memory."""
Overlaps: TypeAlias = dict[Pair, Value | None]
"""For the pairs that may overlap, whether they are one array. None if they may do so in part."""


def overlaps(snapshot: Snapshot, parts: Mapping[Place, Any]) -> Overlaps:
    arrays = {place: a._memory for place, a in parts.items() if isinstance(a, TracedArray)}
    found: Overlaps = {}
    for place, memory in arrays.items():
        for root in filter(snapshot.is_old, (memory.root, *memory.root.aliases)):
            found[place, root] = _is_same(memory, root)
    for (place, memory), (later, other) in itertools.combinations(arrays.items(), 2):
        if other.root is memory.root or other.root in memory.root.aliases:
            found[place, later] = _is_same(memory, other)
    return found


def _is_same(first: Memory, second: Memory) -> Value | None:
    if first is second:
        return ops.constant(True)
    return None if first.parent or second.parent else first.aliases[second]


def flags_of(found: Overlaps, pairs: Iterable[Pair]) -> list[Value]:
    return [found.get(pair) or ops.constant(False) for pair in pairs]


def is_always(flag: Value | None, answer: bool) -> bool:
    return flag is not None and isinstance(flag.node, Constant) and flag.node.array == answer


def link(parts: Mapping[Place, Any], found: Overlaps) -> None:
    for pair, flag in found.items():
        if not is_always(flag, False):
            first, second = (x if type(x) is Memory else parts[x]._memory for x in pair)
            first.link(second, flag)


def new_links(snapshot: Snapshot, changes: Changes) -> Overlaps:
    """The older memories that a body has made aliases, as by appending one to a list."""
    return {
        (memory, other): None
        for memory, contents in changes.memories.items()
        for other in contents.aliases
        if snapshot.is_old(other) and other not in snapshot.before[memory].aliases
    }


def after_trip(snapshot: Snapshot, root: Memory, holders: Mapping[Memory, Value]) -> Value:
    """What an older array keeps of its own, while a loop's variables hold it and write to it.

    `holders` are the arrays that the next trip gets, each with whether it is this one. Only when
    none of them is does it need their contents, so a loop that swaps two arrays copies neither.
    """
    own = root._value
    ahead = {alias: flag for alias, flag in root.behind if flag and not snapshot.is_old(alias)}
    if ahead.keys() <= holders.keys():
        return own
    was_held, is_held = (
        functools.reduce(ops.bitwise_or, flags.values(), ops.constant(False))
        for flags in (ahead, holders)
    )
    is_dropped = ops.bitwise_and(was_held, ops.equal(is_held, False))
    return ops.cond(is_dropped, lambda: [root.value], lambda: [own])[0]
