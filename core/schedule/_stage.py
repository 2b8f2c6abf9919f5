"""A loop nest while it is being scheduled: its axes, and how they derive from one another."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from treadle._errors import ScheduleError, near_match
from treadle.ir import (
    Index,
    Mask,
    Reduce,
    Shape,
    Space,
    Value,
    below,
    flatten,
    product,
    simplify_mask,
    unflatten,
)

if TYPE_CHECKING:
    from treadle.schedule._intrinsic import Intrinsic


class Role(enum.Enum):
    """How the iterations of an axis run."""

    SERIAL = "serial"
    UNROLL = "unroll"
    VECTOR = "vector"
    TENSOR = "tensorize"
    GROUP = "group"
    THREAD_Y = "thread.y"
    THREAD_X = "thread.x"


THREAD_ROLES = (Role.THREAD_Y, Role.THREAD_X)


@attrs.frozen
class Axis:
    name: str
    extent: Index
    reduces: bool = False
    role: Role = Role.SERIAL


@attrs.frozen
class Relation:
    """A split or a merge: `whole` is the row-major offset of `parts` within `shape`."""

    whole: str
    extent: Index
    parts: tuple[str, ...]
    shape: Shape
    splits: bool


@attrs.define(eq=False)
class Stage:
    """One loop nest. All the values that it computes share its loops."""

    name: str
    values: tuple[Value, ...]
    reduction: Reduce | None
    dimensions: tuple[str | None, ...]
    """The axis that each dimension of the domain began as; None where the extent is 1."""
    loops: list[Axis]
    relations: list[Relation] = attrs.Factory(list)
    is_output: bool = False
    partial: Stage | None = None
    """After `rfactor`: the stage whose states this one combines, in place of lifting elements."""
    factored: tuple[str, ...] = ()
    """Axes that `rfactor` made it keep. They and its kept dimensions identify one result."""
    finishes: bool = True
    parent: Stage | None = None
    """After `compute_at`: the stage that it is attached to, and so is computed inside."""
    parent_axis: str | None = None
    space: Space = Space.GLOBAL
    intrinsic: Intrinsic | None = None
    received: list[int] = attrs.Factory(list)
    """The places in the schedule of the steps that it has had, its own or propagated."""

    def position(self, name: str) -> int:
        for position, axis in enumerate(self.loops):
            if axis.name == name:
                return position
        hint = near_match(name, (axis.name for axis in self.loops))
        raise ScheduleError(f"stage {self.name!r} has no axis {name!r}. {hint}")

    def axis(self, name: str) -> Axis:
        return self.loops[self.position(name)]

    @property
    def attach_depth(self) -> int:
        """How many loops it shares with its parent."""
        return self.parent.position(self.parent_axis) + 1 if self.parent and self.parent_axis else 0

    @property
    def intrinsic_depth(self) -> int:
        """How many loops lie outside its intrinsic. Without one, that is all of them."""
        roles = [axis.role for axis in self.loops]
        return roles.index(Role.TENSOR) if Role.TENSOR in roles else len(roles)

    @property
    def takes_subgroup(self) -> bool:
        """Whether the threads along `thread.x` run its intrinsic together."""
        return bool(self.intrinsic and self.intrinsic.layouts)

    @property
    def kept_dimensions(self) -> tuple[str | None, ...]:
        reduced = self.reduction.axes if self.reduction else ()
        return tuple(name for k, name in enumerate(self.dimensions) if k not in reduced)

    @property
    def runs_in_order(self) -> bool:
        """Whether the reduced loops of each thread meet its elements in row-major order."""
        reduced = self.reduction.axes if self.reduction else ()
        order = [name for k, name in enumerate(self.dimensions) if name and k in reduced]
        for step in self.relations:
            old = (step.whole,) if step.splits else step.parts
            if old and old[0] in order:
                start = order.index(old[0])
                if tuple(order[start : start + len(old)]) != old:
                    return False
                order[start : start + len(old)] = step.parts if step.splits else [step.whole]
        loops = [a.name for a in self.loops if a.reduces and a.role not in THREAD_ROLES]
        return [name for name in loops if name in order] == [n for n in order if n in loops]

    def coordinates(self, loops: Mapping[str, Index]) -> tuple[dict[str, Index], Mask]:
        """Every axis that the stage ever had in terms of its loops, and where they are in range."""
        known, guards, guarded = dict(loops), list[Index](), self._guarded_axes()
        for step in reversed(self.relations):
            if step.splits:
                known[step.whole] = flatten(tuple(known[part] for part in step.parts), step.shape)
                if step.whole in guarded:
                    guards += below(known[step.whole], step.extent)
            else:
                known.update(zip(step.parts, unflatten(known[step.whole], step.shape), strict=True))
        return known, simplify_mask(guards)

    def _guarded_axes(self) -> set[str]:
        """Those that a split can overshoot. To guard one also keeps its outer part in range.

        An empty axis is guarded too, so that its statements drop out.
        """
        guarded, implied = set[str](), set[str]()
        for step in (step for step in self.relations if step.splits):
            if step.whole in implied or product(step.shape) != step.extent or step.extent == 0:
                implied.add(step.parts[0])
                if step.whole not in implied:
                    guarded.add(step.whole)
        return guarded

    def iteration(
        self, start: Mapping[str, Index], reader: Stage, reader_at: Mapping[str, Index]
    ) -> dict[str, Index]:
        """The inverse of `coordinates`: which iteration computes the element at `start`."""
        known = dict(start)
        for step in self.relations:
            before = (step.whole,) if step.splits else step.parts
            after = step.parts if step.splits else (step.whole,)
            if all(name in known for name in after) or not all(name in known for name in before):
                continue
            if step in reader.relations and all(known[n] == reader_at[n] for n in before):
                # The reader took the same step. Its guards, which the simplifier cannot see,
                # make the two agree even if the split does not divide.
                known.update({name: reader_at[name] for name in after})
            elif step.splits:
                known.update(zip(after, unflatten(known[step.whole], step.shape), strict=True))
            else:
                known[step.whole] = flatten(tuple(known[part] for part in before), step.shape)
        return known
