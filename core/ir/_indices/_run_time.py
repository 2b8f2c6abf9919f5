"""Sizes that get their values while a program runs: loop counters, and sizes that data decides.

No example value answers a question about such a size, so it never appears in a guard. An op either
proves what it needs to know, or states it as a `Requirement`, which the program tests before it
starts the kernels that rely on it.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import attrs

from treadle._errors import IRError
from treadle.ir._failure import Failure
from treadle.ir._indices._addressing import format_index
from treadle.ir._indices._index import (
    Index,
    Size,
    Var,
    extreme,
    next_serial,
    nonnegative,
    sizes_in,
    substitute,
)


@attrs.frozen
class Requirement:
    """The call fails with `failure` unless `index` is zero or more."""

    index: Index
    failure: Failure


@attrs.define(eq=False)
class Origin:
    """What is known of a run-time size while its graph is being built."""

    limit: Index | None = None
    """The size is never more than this."""
    witness: Any = None
    """A value that has the size as an extent, from the node that binds it. Inside its own loop, a
    size has none."""
    requirements: list[Requirement] = attrs.Factory(list)
    """Those to test as soon as the size is known."""
    required: set[Index] = attrs.Factory(set)
    """All that has been required of it anywhere, which a pass may therefore require again."""
    closed: bool = False
    is_from_text: bool = False
    """Then nothing is known of it. Loading the text adds a test for whatever its ops require."""
    broadcasts: dict[Index, tuple[Index, ...]] = attrs.Factory(dict)
    """For a formula that broadcasting has made, the extents that went into it."""


@attrs.define(eq=False)
class RegionScope:
    """The body of a loop or a branch, while it is being built."""

    outer: "RegionScope | None"
    start: int = attrs.Factory(next_serial)
    """The nodes and sizes that are made inside have greater serials."""
    requirements: list[Requirement] = attrs.Factory(list)
    """Those on sizes that are known on entry. They hold only where the body runs."""
    counter: Size | None = None
    """That of a loop."""


_region = contextvars.ContextVar[RegionScope | None]("region", default=None)


@contextlib.contextmanager
def region_scope() -> Iterator[RegionScope]:
    scope = RegionScope(_region.get())
    token = _region.set(scope)
    try:
        yield scope
    finally:
        _region.reset(token)


def open_regions() -> list[RegionScope | None]:
    """The bodies that are being built, from the innermost out, and last None for the graph."""
    regions = [_region.get()]
    while region := regions[-1]:
        regions.append(region.outer)
    return regions


def is_in_region() -> bool:
    """Whether the body of a loop or a branch is being built, which a call may never run."""
    return _region.get() is not None


def new_size(label: str, limit: Index | None = None) -> Size:
    return Size(label, _origin=Origin(limit))


def _origins(index: Index) -> list[tuple[Size, Origin]]:
    """The run-time sizes of an index, the latest first."""
    found = [(size, size._origin) for size in sizes_in(index) if size._origin]
    return sorted(found, key=lambda pair: -pair[0]._serial)


def latest_origin(index: Index) -> Origin:
    """That of the run-time size in the index which was made last."""
    return _origins(index)[0][1]


def is_run_time(index: Index) -> bool:
    """Whether an index holds a loop's counter or a size that the data decides."""
    return not isinstance(index, int) and any(size._origin for size in sizes_in(index))


def lower_bounds(index: Index) -> Iterator[Index]:
    """Indices that this one is never below, as far as requirements and limits show.

    The last has the fewest run-time sizes.
    """
    while True:
        yield from (index - fact for fact in _facts(index))
        yield index
        limited = [(size, o.limit) for size, o in _origins(index) if o.limit is not None]
        if not limited:
            return
        size, limit = limited[0]
        lowest = extreme(substitute(index, {size: Var(limit + 1)}), False)
        if lowest is None:
            return
        index = lowest


def _facts(index: Index) -> Iterator[Index]:
    """What is zero or more wherever the index is used.

    A requirement is tested only once all its sizes are known, so one with other sizes is no help.
    """
    stated = [one for _, origin in _origins(index) for one in origin.requirements]
    region = _region.get()
    while region:
        stated += region.requirements
        region = region.outer
    return (one.index for one in stated if sizes_in(one.index) <= sizes_in(index))


def is_proved(index: Index) -> bool:
    """Whether `index >= 0` follows from the limits of its sizes and from what was required."""
    return any(map(nonnegative, lower_bounds(index)))


def record(requirement: Requirement) -> None:
    """Have the program test a requirement, at the first point where it can."""
    region = _region.get()
    if region and not is_run_time(requirement.index):
        region.requirements.append(requirement)
        return
    (latest, origin), *_ = _origins(requirement.index)
    if origin.is_from_text:
        if reader := _region.get():
            reader.requirements.append(requirement)
        return
    if origin.closed:
        if requirement.index not in origin.required:
            raise IRError(
                f"{format_index(requirement.index)} >= 0 cannot be required here: the graph or"
                f" the body that binds the size {latest.label!r} is finished"
            )
        return
    origin.required.add(requirement.index)
    if region and (origin.witness is None or latest._serial < region.start):
        region.requirements.append(requirement)
    else:
        origin.requirements.append(requirement)
