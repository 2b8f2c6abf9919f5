"""A list of steps, and the stages that they have shaped so far."""

from typing import Self

from treadle._errors import ScheduleError, near_match
from treadle.ir import Index, Kernel, Traits, Value
from treadle.schedule._group import Group
from treadle.schedule._lower import lower_stages
from treadle.schedule._stage import Axis, Stage
from treadle.schedule._steps import Step


class Schedule:
    """How a group's loops run. With no steps, each stage is a serial kernel of its own."""

    def __init__(self, group: Group, label: str = "kernel") -> None:
        if group.composites:
            raise ScheduleError(f"{group.composites[0].name} must be decomposed to be scheduled")
        self.group = group
        self.label = label
        self.steps: list[Step] = []
        self.notes: list[str] = []
        self._stages: list[Stage] = []
        for domain in group.domains:
            names = {var: name for name, var in domain.axes.items()}
            loops = [Axis(n, var.extent, n in domain.reduced) for n, var in domain.axes.items()]
            dimensions = tuple(names.get(var) for var in domain.dimensions)
            stage = Stage(domain.name, domain.values, domain.reduction, dimensions, loops)
            stage.is_output = domain.reduction is None
            self._stages.append(stage)

    @property
    def stages(self) -> list[str]:
        """The names of the stages, producers first."""
        return [stage.name for stage in self._stages]

    def axes(self, stage: str) -> dict[str, Index]:
        """The loops of a stage with their extents, outermost first."""
        return {axis.name: axis.extent for axis in self._stage(stage).loops}

    def apply(self, *steps: Step) -> Self:
        for step in steps:
            step._apply(self)
            self.steps.append(step)
        return self

    def lower(self, traits: Traits | None = None) -> tuple[Kernel, ...]:
        """The kernels, in launch order and without barriers."""
        return lower_stages(
            self.group,
            self._stages,
            self._producers(),
            self.label,
            bool(traits and traits.shuffles),
        )

    def _stage(self, name: str) -> Stage:
        for stage in self._stages:
            if stage.name == name:
                return stage
        raise ScheduleError(f"no stage named {name!r}. {near_match(name, self.stages)}")

    def _producers(self) -> dict[Value, Stage]:
        stored = (stage for stage in self._stages if stage.finishes and not stage.is_output)
        return {value: stage for stage in stored for value in stage.values}

    def _insert(self, stage: Stage, before: Stage | None = None) -> None:
        if stage.name in self.stages:
            raise ScheduleError(f"there is a stage named {stage.name!r} already")
        order = list(self.group.values.values()).index
        following = before or next(
            s for s in self._stages if s.is_output or order(s.values[0]) > order(stage.values[0])
        )
        self._stages.insert(self._stages.index(following), stage)
