"""Schedule one reduction, with its producers and what is computed from its results."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import Traits
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.reduce._recipes import Member, Nest
from treadle.plugins.reduce._rows import Rows, misalignment
from treadle.schedule import Group, Merge, RFactor, Schedule, Split

_PART = 16384  # elements in one part of a reduction that takes two launches


@attrs.frozen
class Reduction(Scheduler):
    """One launch if there are rows enough; else one for parts of rows and one to combine them."""

    name: ClassVar[str] = "reduction"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if problem := misalignment(group):
            return problem
        return None if Rows(group).is_plain_reduction else "it passes over each row more than once"

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        rows, schedule = Rows(group), Schedule(group, "reduce")
        members = [Member.of(rows, domain) for domain in group.domains]
        across, lanes = rows.side_by_side, group.lanes(traits)
        if rows.are_few(traits):
            stage, states = members[0].stage, members[0].states
            schedule.apply(
                Merge(stage, members[0].columns, "whole"),
                Split(stage, "whole", _PART // 64 if across else _PART, "part", "within"),
                RFactor(stage, ["part"], "partial"),
            )
            parts = ["part", *rows.names] if across else [*rows.names, "part"]
            first = [Member("partial", ["within"], 1, states)]
            Nest(schedule, first, parts, rows.contiguous, lanes).build(traits, side_by_side=across)
            members[0] = Member(stage, ["part"], 1, states)
        Nest(schedule, members, rows.names, rows.contiguous, lanes).build(
            traits, side_by_side=across
        )
        yield schedule
