"""Replay one stage's steps on the other stages of its group."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import attrs

from treadle._errors import ScheduleError
from treadle.ir import Value
from treadle.schedule._stage import Stage
from treadle.schedule._steps import Bind, Merge, Reorder, RFactor, Split, Step, Unroll, Vectorize

if TYPE_CHECKING:
    from treadle.schedule._schedule import Schedule


@attrs.frozen
class Propagate(Step):
    """Give every other stage the loop steps and rfactors of this one that it has not had.

    Axes correspond if they have one name, or index one dimension of some value. Where a step
    cannot be replayed, `Schedule.notes` says why.
    """

    _kind: ClassVar[str] = "propagate"

    def _apply(self, schedule: Schedule) -> None:
        source = schedule._stage(self.stage)
        for target in list(schedule._stages):
            names = _correspondence(schedule, source, target)
            for number in [n for n in source.received if n not in target.received]:
                step = schedule.steps[number]
                if (replayed := _for_stage(step, target, names)) is None:
                    continue
                target.received.append(number)
                try:
                    replayed._apply(schedule)
                except ScheduleError as error:
                    schedule.notes.append(f"{step._kind} stops at stage {target.name!r}: {error}")


def _for_stage(step: Step, target: Stage, names: dict[str, str]) -> Step | None:
    match step:
        case Split() | Bind() | Vectorize() | Unroll():
            return attrs.evolve(step, stage=target.name, axis=names.get(step.axis, step.axis))
        case Merge() | Reorder() | RFactor():
            axes = tuple(names.get(axis, axis) for axis in step.axes)
            if isinstance(step, Reorder):
                present = {axis.name for axis in target.loops}
                return Reorder(target.name, [axis for axis in axes if axis in present])
            if isinstance(step, Merge):
                return Merge(target.name, axes, step.into)
            return RFactor(target.name, axes, f"{step.partial}.{target.name}")
    return None


def _correspondence(schedule: Schedule, source: Stage, target: Stage) -> dict[str, str]:
    """The target's name for each original axis of the source that it calls otherwise."""
    ours, theirs = (_indexed(schedule, stage) for stage in (source, target))
    names: dict[str, str] = {}
    for place, name in ours.items():
        other = theirs.get(place)
        taken = (*source.dimensions, *names.values())
        if other and name not in target.dimensions and other not in taken:
            names.setdefault(name, other)
    return names


def _indexed(schedule: Schedule, stage: Stage) -> dict[tuple[Value, int], str]:
    """Which axis of the stage runs along each dimension of each value that it touches."""
    domain = schedule.group._domain(stage.values, stage.reduction)
    axes: dict[object, str | None] = dict(zip(domain.dimensions, stage.dimensions, strict=True))
    return {
        (value, dimension): name
        for value, indices, _ in domain.elements
        for dimension, index in enumerate(indices)
        if (name := axes.get(index))
    }
