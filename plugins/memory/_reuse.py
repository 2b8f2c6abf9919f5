"""Let intermediates whose lifetimes do not overlap share memory."""

import itertools
from typing import ClassVar, TypeAlias

import attrs

from treadle.ir import Index, Launch, Lifetime, Plan, Slot, maximum, nonnegative
from treadle.pipeline import Context, PlanPass

_Free: TypeAlias = dict[Index, list[int]]  # blocks by their size, with those freed last at the end
_SIZES_TRIED = 64  # of the latest, so that planning stays linear however many sizes are free


@attrs.frozen
class PlanMemory(PlanPass):
    """Give each intermediate a block of the arena that an earlier one has left."""

    name: ClassVar[str] = "plan-memory"

    def run(self, plan: Plan, context: Context) -> Plan:
        scratch = {k for k, slot in enumerate(plan.slots) if slot.lifetime is Lifetime.SCRATCH}
        permanent = [k for k in range(len(plan.slots)) if k not in scratch]
        slots = [plan.slots[k] for k in permanent]
        moved = {old: new for new, old in enumerate(permanent)}
        last_use = {slot: time for time, launch in enumerate(plan.run) for slot in launch.slots}
        free: _Free = {}
        for time, launch in enumerate(plan.run):
            used = [slot for slot in dict.fromkeys(launch.slots) if slot in scratch]
            for old in used:
                if old not in moved:
                    moved[old] = _take(slots, free, plan.slots[old])
            for block in (moved[old] for old in used if last_use[old] == time):
                size = slots[block].nbytes
                free[size] = free.pop(size, [])  # which moves this size to the end
                free[size].append(block)
        return attrs.evolve(
            plan,
            slots=tuple(slots),
            inputs=tuple(moved[slot] for slot in plan.inputs),
            outputs=tuple((moved[slot], type_) for slot, type_ in plan.outputs),
            prepare=tuple(renumbered(launch, moved) for launch in plan.prepare),
            run=tuple(renumbered(launch, moved) for launch in plan.run),
        )


def renumbered(launch: Launch, moved: dict[int, int]) -> Launch:
    used, written = (tuple(moved.get(s, s) for s in old) for old in (launch.slots, launch.written))
    return attrs.evolve(launch, slots=used, written=written)


def _take(slots: list[Slot], free: _Free, wanted: Slot) -> int:
    """The tightest free block that fits; else one that can grow; else a new one.

    Among equals the block freed last wins, since it is the likeliest to be in cache.
    """
    need = wanted.nbytes
    sizes = [need] if need in free else [*itertools.islice(reversed(free), _SIZES_TRIED)]
    best = None
    for size in reversed(sizes):
        if nonnegative(size - need) and (best is None or nonnegative(best - size)):
            best = size
    if best is None:
        best = next((size for size in sizes if nonnegative(need - size)), None)
    if best is None:
        slots.append(wanted)
        return len(slots) - 1
    block = free[best].pop()
    if not free[best]:
        del free[best]
    slots[block] = Slot(Lifetime.SCRATCH, maximum(best, need))
    return block
