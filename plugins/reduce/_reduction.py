"""Schedule one reduction, with its producers and what is computed from its results."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import Traits
from treadle.pipeline import Candidate, Choice, Scheduler
from treadle.plugins.reduce._recipes import Limits, Member, Nest
from treadle.plugins.reduce._rows import Rows, misalignment
from treadle.schedule import Group, Merge, RFactor, Schedule, Split

_PARTS = (16384, 4096, 65536)  # elements in one part, with two launches. The best guess is first


@attrs.frozen
class Reduction(Scheduler):
    """One launch if there are rows enough; else one for parts of rows and one to combine them."""

    name: ClassVar[str] = "reduction"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if problem := misalignment(group):
            return problem
        return None if Rows(group).is_plain_reduction else "it passes over each row more than once"

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        rows = Rows(group)
        across, length = rows.across_rows, rows.length
        parts = [part // 64 if across else part for part in _PARTS]
        useful = [part for part in parts if not isinstance(length, int) or length >= 4 * part]
        yield from Choice.grid(
            lambda part, **limits: _schedule(rows, traits, part, Limits(**limits)),
            **Limits.values(traits, across_rows=across),
            part=[parts[0] if rows.are_few(traits) else 0, *useful, 0],
        )


def _schedule(rows: Rows, traits: Traits, part: int, limits: Limits) -> Schedule:
    """With a `part` of zero, there is one launch."""
    group, across = rows.group, rows.across_rows
    schedule, lanes = Schedule(group, "reduce"), group.lanes(traits)
    members = [Member.of(rows, domain) for domain in group.domains]
    if part:
        stage, states = members[0].stage, members[0].states
        schedule.apply(
            Merge(stage, members[0].columns, "whole"),
            Split(stage, "whole", part, "part", "within"),
            RFactor(stage, ["part"], "partial"),
        )
        parts = ["part", *rows.names] if across else [*rows.names, "part"]
        first = [Member("partial", ["within"], 1, states)]
        nest = Nest(schedule, first, parts, rows.contiguous, lanes, limits)
        nest.build(traits, across_rows=across)
        members[0] = Member(stage, ["part"], 1, states)
    nest = Nest(schedule, members, rows.names, rows.contiguous, lanes, limits)
    nest.build(traits, across_rows=across)
    return schedule
