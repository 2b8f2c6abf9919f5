"""Let intermediates whose lifetimes do not overlap share memory."""

import itertools
from collections.abc import Sequence
from typing import ClassVar, TypeAlias

import attrs

from treadle.ir import (
    Allocate,
    Branch,
    Index,
    Lifetime,
    Plan,
    PlanStep,
    Repeat,
    Slot,
    Swap,
    maximum,
    move_slots,
    nonnegative,
    slots_of,
    walk_steps,
)
from treadle.pipeline import Context, PlanPass

_Free: TypeAlias = dict[Index, list[int]]  # blocks by their size, with those freed last at the end
_SIZES_TRIED = 64  # of the latest, so that planning stays linear however many sizes are free


@attrs.frozen
class PlanMemory(PlanPass):
    """Give each intermediate a block of the arena that an earlier one has left."""

    name: ClassVar[str] = "plan-memory"
    handles_control: ClassVar[bool] = True

    def run(self, plan: Plan, context: Context) -> Plan:
        # Swaps move blocks from slot to slot, so a shared one could spread a large block's size.
        swapped = {
            s for step in walk_steps(plan.run) if isinstance(step, Swap) for s in slots_of(step)
        }
        scratch = {k for k, slot in enumerate(plan.slots) if slot.lifetime is Lifetime.SCRATCH}
        scratch -= swapped
        permanent = [k for k in range(len(plan.slots)) if k not in scratch]
        slots = [plan.slots[k] for k in permanent]
        moved = {old: new for new, old in enumerate(permanent)}
        timeline = _timeline(plan.run)
        last_use = {slot: time for time, used in enumerate(timeline) for slot in used}
        free: _Free = {}
        for time, touched in enumerate(timeline):
            used = [slot for slot in dict.fromkeys(touched) if slot in scratch]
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
            prepare=move_slots(plan.prepare, moved),
            run=move_slots(plan.run, moved),
        )


def _timeline(steps: Sequence[PlanStep]) -> list[Sequence[int]]:
    """The slots that each step uses, with one branch after the other.

    What a loop's body takes from outside is needed by the next trip, so the loop's end uses it too.
    """
    timeline: list[Sequence[int]] = []
    for step in steps:
        if isinstance(step, Repeat):
            made = {inner.slot for inner in walk_steps(step.body) if isinstance(inner, Allocate)}
            body = _timeline(step.body)
            kept = [slot for used in body for slot in used if slot not in made]
            timeline += [*_timeline(step.first), *body, [*kept, *slots_of(step)]]
        else:
            timeline.append(slots_of(step))
            if isinstance(step, Branch):
                timeline += _timeline(step.then + step.otherwise)
    return timeline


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
