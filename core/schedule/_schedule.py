"""A list of steps, and the stages that they have shaped so far."""

import os
from collections.abc import Iterator
from typing import Self

from treadle._errors import ScheduleError, near_match
from treadle.ir import Index, Kernel, Traits, Value, format_graph, format_index
from treadle.schedule._group import Group
from treadle.schedule._lower import lower_stages
from treadle.schedule._stage import Axis, Role, Stage
from treadle.schedule._steps import Inline, Step
from treadle.schedule._storage import save_steps


class Schedule:
    """How a group's loops run. With no steps, each stage is a serial kernel of its own."""

    def __init__(self, group: Group, label: str = "kernel") -> None:
        if group.opaque:
            raise ScheduleError(
                f"steps cannot schedule a {group.opaque[0].name}; give it a function of its own"
            )
        self.group = group
        self.label = label
        self.steps: list[Step] = []
        self.notes: list[str] = []
        """Where `Propagate` stopped, and why."""
        self._stages: list[Stage] = []
        for domain in group.domains:
            names = {var: name for name, var in domain.axes.items()}
            loops = [Axis(n, var.extent, n in domain.reduced) for n, var in domain.axes.items()]
            loops.sort(key=lambda axis: axis.reduces)  # so that one state serves, at any extents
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
        """Take the steps in order. An illegal one raises `ScheduleError` and changes nothing."""
        for step in steps:
            if not isinstance(step, Step):
                raise ScheduleError(f"{step!r} is not a step")
            step._apply(self)
            if not isinstance(step, Inline):
                self._stage(step.stage).received.append(len(self.steps))
            self.steps.append(step)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the steps as JSON, for `load_steps`."""
        save_steps(self.steps, path)

    def __str__(self) -> str:
        """The graph, then each stage's loop nest."""
        nests = (line for s in self._stages if not s.parent for line in self._nest(s, ""))
        return "\n".join([format_graph(self.group.graph), *nests])

    def _nest(self, stage: Stage, indent: str) -> Iterator[str]:
        names = {value: name for name, value in self.group.values.items()}
        computes = ", ".join(names[value] for value in stage.values)
        yield f"{indent}stage {stage.name} ({stage.space.value}):"
        for depth in range(min(stage.attach_depth, len(stage.loops)), len(stage.loops) + 1):
            indent += "  "
            for child in self._stages:
                if child.parent is stage and child.attach_depth == depth:
                    yield from self._nest(child, indent)
            if depth < len(stage.loops):
                axis = stage.loops[depth]
                marks = ["reduced"] if axis.reduces else []
                if axis.role is not Role.SERIAL:
                    marks.append(axis.role.value)
                comment = f"  # {', '.join(marks)}" if marks else ""
                yield f"{indent}for {axis.name} < {format_index(axis.extent)}:{comment}"
        source = f" from {stage.partial.name}" if stage.partial else ""
        by = f" by {stage.intrinsic.name}" if stage.intrinsic else ""
        yield f"{indent}{'' if stage.finishes else 'part of '}{computes}{source}{by}"

    def lower(self, traits: Traits | None = None) -> tuple[Kernel, ...]:
        """The kernels, in launch order and without barriers."""
        shuffles = traits is not None and traits.shuffles
        return lower_stages(self.group, self._stages, self._producers(), self.label, shuffles)

    def _stage(self, name: str) -> Stage:
        for stage in self._stages:
            if stage.name == name:
                return stage
        value = self.group.values.get(name)
        for stage in self._stages:
            if stage.finishes and value in stage.values:
                return stage
        raise ScheduleError(f"no stage named {name!r}. {near_match(name, self.stages)}")

    def _producers(self) -> dict[Value, Stage]:
        stored = (stage for stage in self._stages if stage.finishes and not stage.is_output)
        return {value: stage for stage in stored for value in stage.values}

    def _insert(self, stage: Stage, before: Stage | None = None) -> None:
        if stage.name in self.stages or stage.name in self.group.values:
            raise ScheduleError(f"there is a stage or a value named {stage.name!r} already")
        order = list(self.group.values.values()).index
        following = before or next(
            s for s in self._stages if s.is_output or order(s.values[0]) > order(stage.values[0])
        )
        self._stages.insert(self._stages.index(following), stage)
