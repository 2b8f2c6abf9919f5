"""Bound the memory of what is computed from weights and kept between calls."""

import logging
from collections.abc import Iterable
from typing import ClassVar

import attrs

from treadle.ir import (
    Allocate,
    Launch,
    Lifetime,
    Plan,
    PlanStep,
    Repeat,
    Slot,
    evaluate_index,
    map_steps,
    move_slots,
    slots_of,
    walk_steps,
)
from treadle.pipeline import Context, PlanPass

_log = logging.getLogger("treadle")


@attrs.frozen
class LimitPrepared(PlanPass):
    """Widen weights in every call, and not once, where keeping them would take too much memory.

    Packing keeps a weight's size, but one that is dequantised or cast grows up to eight times.
    What is kept may take `ratio` times the weights, or `megabytes` if that is more.
    """

    name: ClassVar[str] = "limit-prepared"
    before: ClassVar[tuple[str, ...]] = ("treadle/plan-memory",)
    handles_control: ClassVar[bool] = True

    ratio: float = 1.25  # with the weights themselves, this stays under 2.5 times their size
    megabytes: int = 128

    def run(self, plan: Plan, context: Context) -> Plan:
        def nbytes(slots: set[int], lifetime: Lifetime) -> int:
            described = (plan.slots[slot] for slot in slots)
            return sum(evaluate_index(s.nbytes, {}) for s in described if s.lifetime is lifetime)

        read = set(plan.slots_of_run)
        limit = max(self.ratio * nbytes(set(plan.inputs), Lifetime.WEIGHT), self.megabytes * 1e6)
        if (excess := nbytes(read, Lifetime.PREPARED) - limit) <= 0:
            return plan
        movable = read - _needed_as_they_are(plan)
        sizes = {s: size for s in sorted(movable) if (size := nbytes({s}, Lifetime.PREPARED))}
        recipe = _Recipes(plan)

        def growth(slot: int) -> float:
            sources = {source for launch in recipe([slot]) for source in launch.slots}
            return sizes[slot] / max(nbytes(sources, Lifetime.WEIGHT), 1)

        def calls_host(slot: int) -> bool:
            return any(map(plan.host_call, recipe([slot])))  # which is promised to run only once

        # The largest go first, since each costs launches as well as bytes.
        deferred = set()
        for slot in sorted(sizes, key=lambda slot: -sizes[slot]):
            if excess > 0 and growth(slot) > self.ratio and not calls_host(slot):
                deferred.add(slot)
                excess -= sizes[slot]
        if not deferred:
            return plan
        _log.info(
            "limit-prepared: every call computes %.0f MB of widened weights, to save that memory",
            sum(sizes[slot] for slot in deferred) / 1e6,
        )
        return _defer(plan, deferred)


class _Recipes:
    def __init__(self, plan: Plan) -> None:
        self._launches = plan.prepare
        self._writers = {s: k for k, launch in enumerate(plan.prepare) for s in launch.written}

    def __call__(self, slots: Iterable[int]) -> list[Launch]:
        """The launches of `prepare` that the slots come from, in order."""
        pending, found = list(slots), set()
        while pending:
            if (k := self._writers.get(pending.pop())) is not None and k not in found:
                found.add(k)
                pending += self._launches[k].slots
        return [self._launches[k] for k in sorted(found)]


def _needed_as_they_are(plan: Plan) -> set[int]:
    """What a loop reads, which would be computed in every trip, and what the driver reads."""
    others = (step for step in walk_steps(plan.run) if not isinstance(step, Launch))
    return {
        slot
        for step in others
        for inner in (step, *walk_steps(step.body if isinstance(step, Repeat) else ()))
        for slot in slots_of(inner)
    }


def _defer(plan: Plan, deferred: set[int]) -> Plan:
    """Compute a slot in the arena before each of its readers, so that it lives briefly."""
    slots, recipe, allocates = list(plan.slots), _Recipes(plan), not plan.is_straight

    def with_recipes(reader: PlanStep) -> list[PlanStep]:
        if not isinstance(reader, Launch):
            return [reader]
        steps = recipe(deferred.intersection(reader.slots))
        moved = {}
        for slot in (slot for step in steps for slot in step.written):
            moved[slot] = len(slots)
            slots.append(Slot(Lifetime.SCRATCH, plan.slots[slot].nbytes))
        room = [Allocate(slot, slots[slot].nbytes) for slot in moved.values() if allocates]
        return [*room, *move_slots((*steps, reader), moved)]

    run = map_steps(plan.run, with_recipes)
    plan = attrs.evolve(plan, slots=tuple(slots), run=run)
    return attrs.evolve(plan, prepare=tuple(recipe(plan.slots_of_run)))
