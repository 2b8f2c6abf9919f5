"""Schedule one reduction, with its producers and what is computed from its results."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import DeviceClass, Traits, ceil_div, product, tile_size
from treadle.pipeline import Candidate, Choice, Scheduler
from treadle.plugins.reduce._byte_sums import byte_sum_kernel, is_byte_sum
from treadle.plugins.reduce._early_exit import is_search, search_kernels
from treadle.plugins.reduce._recipes import Limits, Member, Nest
from treadle.plugins.reduce._rows import ENOUGH_GROUPS, Rows, misalignment
from treadle.schedule import Group, Merge, RFactor, Schedule, Split

_PARTS = (16384, 4096, 65536)  # elements in one part, with two launches. The best guess is first
_LEAST_COLUMNS = 32  # in a part across rows, so that the partial results are few beside the input
_UNKNOWN_RUNS = 16  # in a part, if their length is symbolic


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
        if is_search(rows, traits):
            yield Choice({"method": "search"}, lambda: search_kernels(rows, traits))
        if is_byte_sum(rows, traits):
            yield Choice({"method": "bytes"}, lambda: [byte_sum_kernel(rows, traits)])
        across, length = rows.across_rows, rows.length
        parts = [part // 64 if across else part for part in _PARTS]
        useful = [part for part in parts if not isinstance(length, int) or length >= 4 * part]
        yield from Choice.grid(
            lambda part, **limits: _schedule(rows, traits, part, Limits(**limits)),
            **Limits.values(traits, across_rows=across),
            part=[_best_part(rows, traits, parts[0]) if rows.are_few(traits) else 0, *useful, 0],
        )


def _best_part(rows: Rows, traits: Traits, usual: int) -> int:
    """A CPU wants only a few dozen parts, each of which repays a group."""
    length, count = rows.length, rows.count
    if traits.device_class is DeviceClass.GPU or not isinstance(length, int):
        return usual
    assert isinstance(count, int)
    least = max(_LEAST_COLUMNS, _PARTS[0] // max(count, 1)) if rows.across_rows else usual
    return tile_size(max(least, ceil_div(length, 2 * ENOUGH_GROUPS)), length)


def _schedule(rows: Rows, traits: Traits, part: int, limits: Limits) -> Schedule:
    """With a `part` of zero, there is one launch."""
    group, across = rows.group, rows.across_rows
    schedule = Schedule(group, "reduce")
    members = [Member.of(rows, domain) for domain in group.domains]
    nest = Nest(schedule, members, rows.names, rows.contiguous, rows.lanes(traits), limits)
    if part:
        whole = members[0]
        parts, first = _cut(schedule, whole, part, merges=across)
        names = [*parts, *rows.names] if across else [*rows.names, *parts]
        attrs.evolve(nest, members=[first], rows=names).build(traits, across_rows=across)
        members[0] = Member(whole.stage, parts, 1, whole.states)
    nest = attrs.evolve(nest, shares_planes=rows.shares_planes and not part)
    nest.build(traits, across_rows=across)
    return schedule


def _cut(schedule: Schedule, whole: Member, part: int, *, merges: bool) -> tuple[list[str], Member]:
    """Add a stage that reduces about `part` columns at a time. Gives it, after the parts' axes.

    Unless it `merges` all the columns, the contiguous ones keep an axis, so that they load whole.
    """
    stage, cut = whole.stage, 0 if merges else len(whole.columns) - whole.contiguous
    outer, inner = whole.columns[:cut], whole.columns[cut:]
    run = product(schedule.axes(stage)[name] for name in inner)
    if outer and not (isinstance(run, int) and run > part):
        runs = max(1, part // max(run, 1)) if isinstance(run, int) else _UNKNOWN_RUNS
        schedule.apply(Merge(stage, outer, "whole"), Split(stage, "whole", runs, "part", "within"))
        parts, first = ["part"], attrs.evolve(whole, columns=["within", *inner])
    else:
        schedule.apply(Merge(stage, inner, "whole"), Split(stage, "whole", part, "part", "within"))
        parts, first = [*outer, "part"], attrs.evolve(whole, columns=["within"], contiguous=1)
    schedule.apply(RFactor(stage, parts, "partial"))
    return parts, attrs.evolve(first, stage="partial")
