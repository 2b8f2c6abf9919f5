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
        slots = [slot for slot in plan.slots if slot.lifetime is not Lifetime.SCRATCH]
        permanent = (
            k for k, slot in enumerate(plan.slots) if slot.lifetime is not Lifetime.SCRATCH
        )
        moved = {old: new for new, old in enumerate(permanent)}
        last_use = {slot: time for time, launch in enumerate(plan.run) for slot in launch.slots}
        free: _Free = {}
        for time, launch in enumerate(plan.run):
            scratch = [
                s for s in dict.fromkeys(launch.slots) if plan.slots[s].lifetime is Lifetime.SCRATCH
            ]
            for old in scratch:
                if old not in moved:
                    moved[old] = _take(slots, free, plan.slots[old])
            for block in (moved[old] for old in scratch if last_use[old] == time):
                size = slots[block].nbytes
                free[size] = free.pop(size, [])
                free[size].append(block)

        def renumber(launch: Launch) -> Launch:
            used, written = (
                tuple(moved[s] for s in part) for part in (launch.slots, launch.written)
            )
            return attrs.evolve(launch, slots=used, written=written)

        return attrs.evolve(
            plan,
            slots=tuple(slots),
            inputs=tuple(moved[slot] for slot in plan.inputs),
            outputs=tuple((moved[slot], type_) for slot, type_ in plan.outputs),
            prepare=tuple(map(renumber, plan.prepare)),
            run=tuple(map(renumber, plan.run)),
        )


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
