"""The steps of a schedule. Each is plain data that names a stage and its axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

import attrs
import numpy as np

from treadle._errors import ScheduleError, near_match
from treadle.ir import Space, Var, ceil_div, format_index, product
from treadle.schedule._intrinsic import Intrinsic, match
from treadle.schedule._stage import THREAD_ROLES, Axis, Relation, Role, Stage

if TYPE_CHECKING:
    from treadle.schedule._schedule import Schedule


def _names(names: tuple[str, ...] | list[str]) -> tuple[str, ...]:
    if not isinstance(names, tuple | list):
        raise ScheduleError(f"axes must be a list of names, not {names!r}")
    return tuple(names)


def _integer(number: int) -> int:
    return int(number) if isinstance(number, np.integer) else number


@attrs.frozen
class Step:
    """A change to one stage, which goes by its name or by that of a value that it computes."""

    _kind: ClassVar[str]

    stage: str

    def __attrs_post_init__(self) -> None:
        for field in attrs.fields(type(self)):
            value = getattr(self, field.name)
            if field.name in ("factor", "intrinsic") or (value is None and "None" in field.type):
                continue
            names = value if field.name == "axes" else [value]
            if not all(isinstance(name, str) and name for name in names):
                raise ScheduleError(
                    f"the {field.name} of {self._kind} must be named, not {value!r}"
                )

    def _apply(self, schedule: Schedule) -> None:
        self._change(schedule._stage(self.stage))

    def _change(self, stage: Stage) -> None:
        raise NotImplementedError

    def _refuse(self, axis: str, reason: str) -> ScheduleError:
        return ScheduleError(f"cannot {self._kind} axis {axis!r} of stage {self.stage!r}: {reason}")

    def _unmarked(self, stage: Stage, *names: str) -> list[Axis]:
        axes = [stage.axis(name) for name in names]
        for axis in axes:
            if axis.role is not Role.SERIAL:
                raise self._refuse(axis.name, f"it is already marked {axis.role.value}")
            if names.count(axis.name) > 1:
                raise self._refuse(axis.name, "it is named twice")
        return axes

    def _require_unused(self, stage: Stage, *names: str) -> None:
        used = {*stage.dimensions, *stage.factored, *(axis.name for axis in stage.loops)}
        used.update(name for step in stage.relations for name in (step.whole, *step.parts))
        for name in names:
            if name in used:
                raise ScheduleError(f"stage {self.stage!r} already has or had an axis {name!r}")
            used.add(name)

    def _mark(self, stage: Stage, name: str, role: Role) -> None:
        (axis,) = self._unmarked(stage, name)
        if role is not Role.GROUP and not isinstance(axis.extent, int):
            raise self._refuse(name, f"its extent {format_index(axis.extent)} is not constant")
        if role in (Role.VECTOR, *THREAD_ROLES) and any(a.role is role for a in stage.loops):
            raise self._refuse(name, f"another axis is marked {role.value}")
        stage.loops[stage.position(name)] = attrs.evolve(axis, role=role)


@attrs.frozen
class Split(Step):
    """Replace an axis by `outer` and `inner`, the latter of extent `factor`. It need not divide."""

    _kind: ClassVar[str] = "split"

    axis: str
    factor: int = attrs.field(converter=_integer)
    outer: str
    inner: str

    def _change(self, stage: Stage) -> None:
        (axis,) = self._unmarked(stage, self.axis)
        if type(self.factor) is not int or self.factor < 1:
            raise self._refuse(self.axis, f"the factor {self.factor!r} is not a positive integer")
        self._require_unused(stage, self.outer, self.inner)
        names, shape = (self.outer, self.inner), (ceil_div(axis.extent, self.factor), self.factor)
        at = stage.position(self.axis)
        outer, inner = (Axis(n, e, axis.reduces) for n, e in zip(names, shape, strict=True))
        stage.loops[at : at + 1] = outer, inner
        stage.relations.append(Relation(axis.name, axis.extent, names, shape, splits=True))


@attrs.frozen
class Merge(Step):
    """Replace axes by one, in the place of the first. Merging none adds an outer axis of 1."""

    _kind: ClassVar[str] = "merge"

    axes: tuple[str, ...] = attrs.field(converter=_names)
    into: str

    def _change(self, stage: Stage) -> None:
        axes = self._unmarked(stage, *self.axes)
        for axis in axes:
            if axis.reduces != axes[0].reduces:
                raise self._refuse(axis.name, f"only one of it and {axes[0].name!r} is reduced")
        self._require_unused(stage, self.into)
        shape = tuple(axis.extent for axis in axes)
        merged = Axis(self.into, product(shape), any(axis.reduces for axis in axes))
        stage.loops.insert(stage.position(self.axes[0]) if axes else 0, merged)
        stage.loops[:] = [axis for axis in stage.loops if axis not in axes]
        stage.relations.append(Relation(self.into, merged.extent, self.axes, shape, splits=False))


@attrs.frozen
class Reorder(Step):
    """Put axes in this order, within the places that they hold now."""

    _kind: ClassVar[str] = "reorder"

    axes: tuple[str, ...] = attrs.field(converter=_names)

    def _change(self, stage: Stage) -> None:
        for name in self.axes:
            if self.axes.count(name) > 1:
                raise self._refuse(name, "it is named twice")
            if stage.axis(name).role is Role.TENSOR:
                raise self._refuse(name, "it is part of an intrinsic")
        axes = [stage.axis(name) for name in self.axes]
        for at, axis in zip(sorted(map(stage.position, self.axes)), axes, strict=True):
            stage.loops[at] = axis


@attrs.frozen
class Bind(Step):
    """Spread an axis over groups or threads. Threads combine a reduced axis in local memory."""

    _kind: ClassVar[str] = "bind"

    axis: str
    to: Literal["group", "thread.x", "thread.y"]

    def _change(self, stage: Stage) -> None:
        roles = {role.value: role for role in (Role.GROUP, *THREAD_ROLES)}
        if self.to not in roles:
            raise self._refuse(self.axis, f"{self.to!r} is no target. {near_match(self.to, roles)}")
        if self.to == "group" and stage.axis(self.axis).reduces:
            raise self._refuse(self.axis, "groups cannot combine their results; rfactor it first")
        if self.to != "group" and stage.axis(self.axis).extent == 0:
            raise self._refuse(self.axis, "it is empty")
        self._mark(stage, self.axis, roles[self.to])


@attrs.frozen
class Vectorize(Step):
    """Run an axis in the lanes of a vector. The lanes of a reduced axis are combined at the end."""

    _kind: ClassVar[str] = "vectorize"

    axis: str

    def _change(self, stage: Stage) -> None:
        if stage.axis(self.axis).extent not in (1, 2, 4, 8, 16, 32):
            raise self._refuse(self.axis, "its extent must be 1, 2, 4, 8, 16 or 32; split it first")
        self._mark(stage, self.axis, Role.VECTOR)


@attrs.frozen
class Unroll(Step):
    """Repeat the body for each iteration of an axis."""

    _kind: ClassVar[str] = "unroll"

    axis: str

    def _change(self, stage: Stage) -> None:
        self._mark(stage, self.axis, Role.UNROLL)


@attrs.frozen
class RFactor(Step):
    """Reduce in two stages. The new one, `partial`, keeps `axes` and reduces the others."""

    _kind: ClassVar[str] = "rfactor"

    axes: tuple[str, ...] = attrs.field(converter=_names)
    partial: str

    def _apply(self, schedule: Schedule) -> None:
        stage = schedule._stage(self.stage)
        for axis in self._unmarked(stage, *self.axes):
            if not axis.reduces:
                raise self._refuse(axis.name, "it is not reduced")
        if not stage.reduction or stage.intrinsic:
            reason = "tensorize comes after rfactor" if stage.reduction else "it is no reduction"
            raise ScheduleError(f"cannot rfactor stage {stage.name!r}: {reason}")
        loops = [attrs.evolve(a, reduces=False) if a.name in self.axes else a for a in stage.loops]
        first = attrs.evolve(stage, name=self.partial, loops=loops, relations=list(stage.relations))
        first.finishes, first.space = False, Space.GLOBAL
        first.parent = first.parent_axis = None
        first.received = [*stage.received, len(schedule.steps)]
        schedule._insert(first, before=stage)
        stage.loops = [axis for axis in stage.loops if not axis.reduces or axis.name in self.axes]
        # What led to the axes that only the first stage loops over is no longer this stage's.
        kept, relations = {*stage.kept_dimensions, *stage.factored}, []
        for step in stage.relations:
            if kept.issuperset([step.whole] if step.splits else step.parts):
                kept.update((step.whole, *step.parts))
                relations.append(step)
        stage.relations = relations
        stage.partial, first.factored = first, (*stage.factored, *self.axes)


@attrs.frozen
class ComputeAt(Step):
    """Compute a stage inside a later one, sharing its loops down to `axis`, or none if None.

    Its results then live in `memory`. A stage with no host is a kernel of its own.
    """

    _kind: ClassVar[str] = "compute_at"

    host: str
    axis: str | None
    memory: Literal["private", "local"] = "private"

    def _apply(self, schedule: Schedule) -> None:
        stage, host = schedule._stage(self.stage), schedule._stage(self.host)
        if schedule._stages.index(host) <= schedule._stages.index(stage):
            raise ScheduleError(f"stage {self.stage!r} can only be computed in a later stage")
        if self.memory not in ("private", "local"):
            raise ScheduleError(f"memory must be 'private' or 'local', not {self.memory!r}")
        if self.axis is not None:
            host.position(self.axis)
        stage.parent, stage.parent_axis, stage.space = host, self.axis, Space(self.memory)


@attrs.frozen
class StageValue(Step):
    """Give a value, which is otherwise recomputed where it is read, a new stage of its own.

    Its axes are named as its first reader names them.
    """

    _kind: ClassVar[str] = "stage"

    value: str

    def _apply(self, schedule: Schedule) -> None:
        values = schedule.group.values
        if self.value not in values:
            raise ScheduleError(f"no value {self.value!r}. {near_match(self.value, values)}")
        value = values[self.value]
        if value in schedule._producers():
            raise ScheduleError(f"value {self.value!r} has a stage already")
        reads = ((d, e) for d in schedule.group.domains for e in d.elements if e.value is value)
        domain, element = next(reads, (None, None))
        if domain is None or element is None:
            raise ScheduleError(f"no stage reads value {self.value!r}")
        found = iter(domain.names_of(element))
        dimensions: list[str | None] = []
        for k, extent in enumerate(value.shape):
            if extent == 1:
                dimensions.append(None)
            else:
                name = next(found)
                dimensions.append(name if name and name not in dimensions else f"a{k}")
        loops = [Axis(n, e) for n, e in zip(dimensions, value.shape, strict=True) if n]
        schedule._insert(Stage(self.stage, (value,), None, tuple(dimensions), loops))


@attrs.frozen
class Inline(Step):
    """Undo `StageValue`: compute the value again wherever it is read."""

    _kind: ClassVar[str] = "inline"

    def _apply(self, schedule: Schedule) -> None:
        stage = schedule._stage(self.stage)
        problem = f"cannot inline stage {stage.name!r}"
        if stage.reduction:
            raise ScheduleError(f"{problem}: it is a reduction; use ComputeAt")
        if stage.is_output:
            raise ScheduleError(f"{problem}: it writes results")
        if child := next((other for other in schedule._stages if other.parent is stage), None):
            axis = child.parent_axis
            raise ScheduleError(f"{problem}: {child.name!r} is computed at its axis {axis!r}")
        schedule._stages.remove(stage)


@attrs.frozen
class Tensorize(Step):
    """Replace the loops from `axis` inward by an intrinsic. A partial tile keeps its loops."""

    _kind: ClassVar[str] = "tensorize"

    axis: str
    intrinsic: Intrinsic

    def _change(self, stage: Stage) -> None:
        if not isinstance(self.intrinsic, Intrinsic):
            raise self._refuse(self.axis, f"{self.intrinsic!r} is not made by treadle.intrinsic")
        start = stage.position(self.axis)
        axes = self._unmarked(stage, *(axis.name for axis in stage.loops[start:]))
        loops = {axis.name: Var(axis.extent) + 0 for axis in stage.loops}
        match(self.intrinsic, stage, axes, loops, stage.coordinates(loops)[0])
        stage.loops[start:] = [attrs.evolve(axis, role=Role.TENSOR) for axis in axes]
        stage.intrinsic = self.intrinsic
