"""Schedule reductions together with what uses them on the same row: softmax, layer norm."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import DeviceClass, Traits
from treadle.pipeline import Candidate, Choice, Scheduler
from treadle.plugins.reduce._recipes import Limits, Member, Nest
from treadle.plugins.reduce._rows import FEW_COLUMNS, Rows, misalignment
from treadle.schedule import Group, Schedule, StageValue

_KEPT_ELEMENTS = 8192  # of a row, in all: 32 registers of each of 256 threads, or most of L1


@attrs.frozen
class RowNorm(Scheduler):
    """One kernel that finishes each row while the row is in registers or in cache."""

    name: ClassVar[str] = "row-norm"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if problem := misalignment(group):
            return problem
        rows = Rows(group)
        if rows.is_plain_reduction:
            return "nothing returns to the row after its reduction"
        if rows.are_few(traits):
            return "its rows are too few and too long to fill the device"
        return None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        rows = Rows(group)
        across, length = rows.across_rows, rows.length
        on_cpu = traits.device_class is DeviceClass.CPU
        keeps = not across or (on_cpu and isinstance(length, int) and length <= FEW_COLUMNS)
        yield from Choice.grid(
            lambda kept, **limits: _schedule(rows, traits, kept, Limits(**limits)),
            **Limits.values(traits, across_rows=across),
            kept=[_KEPT_ELEMENTS, 0] if keeps else [0],
        )


def _schedule(rows: Rows, traits: Traits, room: int, limits: Limits) -> Schedule:
    """Up to `room` elements of a row are kept for a later stage, and not computed again."""
    group, schedule = rows.group, Schedule(rows.group, "rownorm")
    members = {domain.name: Member.of(rows, domain) for domain in group.domains}
    names = {value: name for name, value in group.values.items()}
    on_cpu = traits.device_class is DeviceClass.CPU
    reused = rows.reused(costly_only=on_cpu) if room else {}
    for value, domain in reused.items():
        length = domain.extent(rows.columns(domain))
        if isinstance(length, int) and length <= (FEW_COLUMNS if rows.across_rows else room):
            room -= length
            stage = f"kept{names[value][1:]}"
            schedule.apply(StageValue(stage, names[value]))
            members[stage] = attrs.evolve(members[domain.name], stage=stage, states=0)
    ordered = [members[stage] for stage in schedule.stages]
    nest = Nest(schedule, ordered, rows.names, rows.contiguous, group.lanes(traits), limits)
    nest.build(traits, across_rows=rows.across_rows)
    return schedule
