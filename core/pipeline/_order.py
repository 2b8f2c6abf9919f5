"""Refuse a pipeline whose passes cannot run in the order given."""

import itertools
from collections.abc import Sequence

from treadle._errors import PipelineError, near_match
from treadle.pipeline._extensions import LEVELS, level_of, neighbours
from treadle.pipeline._registry import Entry, registry


def check_order(passes: Sequence[Entry]) -> None:
    """Levels must not go back, and each pass must stand where its `after` and `before` allow."""
    for first, second in itertools.pairwise(passes):
        early, late = level_of(type(first.item)), level_of(type(second.item))
        if list(LEVELS).index(early) > list(LEVELS).index(late):
            raise PipelineError(
                f"{_latest(first, second).place}: the {late} pass {second.name!r} cannot follow"
                f" the {early} pass {first.name!r}"
            )
    known = [*passes, *registry().entries["pass"]]
    for position, entry in enumerate(passes):
        for side, there in (("after", passes[:position]), ("before", passes[position + 1 :])):
            for name in neighbours(type(entry.item), side):
                rule = f"pass {entry.name!r} must run {side} {name.removeprefix('treadle/')!r}"
                if "/" not in name and not any(other.is_called(name) for other in known):
                    raise PipelineError(
                        f"{entry.place}: {rule}, but no pass has that name."
                        f" {near_match(name, (other.name for other in known))}"
                    )
                named = [other for other in passes if other.is_called(name) and other is not entry]
                if named and not any(other.is_called(name) for other in there):
                    raise PipelineError(f"{_latest(entry, *named).place}: {rule}")


def _latest(*entries: Entry) -> Entry:
    """The one that was written down last, which is the one to move."""
    return max(entries, key=lambda entry: entry.serial)
