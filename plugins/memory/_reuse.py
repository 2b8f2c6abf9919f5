"""Let intermediates whose lifetimes do not overlap share memory."""

from typing import ClassVar

import attrs

from treadle.ir import Launch, Lifetime, Plan, Slot, maximum, nonnegative
from treadle.pipeline import Context, PlanPass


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
        free: list[int] = []
        for time, launch in enumerate(plan.run):
            scratch = [
                s for s in dict.fromkeys(launch.slots) if plan.slots[s].lifetime is Lifetime.SCRATCH
            ]
            for old in scratch:
                if old not in moved:
                    moved[old] = _take(slots, free, plan.slots[old])
            free += [moved[old] for old in scratch if last_use[old] == time]

        def renumber(launch: Launch) -> Launch:
            used, written = (
                tuple(moved[s] for s in part) for part in (launch.slots, launch.written)
            )
            return attrs.evolve(launch, slots=used, written=written)

        return Plan(
            plan.sizes,
            tuple(slots),
            tuple(moved[slot] for slot in plan.inputs),
            tuple((moved[slot], type_) for slot, type_ in plan.outputs),
            tuple(map(renumber, plan.prepare)),
            tuple(map(renumber, plan.run)),
        )


def _take(slots: list[Slot], free: list[int], wanted: Slot) -> int:
    """The tightest free block that fits; else one that can grow; else a new one.

    Among equals the block freed last wins, since it is the likeliest to be in cache.
    """
    best = None
    for block in free:
        size = slots[block].nbytes
        if nonnegative(size - wanted.nbytes) and (
            best is None or nonnegative(slots[best].nbytes - size)
        ):
            best = block
    if best is None:
        best = next(
            (b for b in reversed(free) if nonnegative(wanted.nbytes - slots[b].nbytes)), None
        )
    if best is None:
        slots.append(wanted)
        return len(slots) - 1
    free.remove(best)
    slots[best] = Slot(Lifetime.SCRATCH, maximum(slots[best].nbytes, wanted.nbytes))
    return best
