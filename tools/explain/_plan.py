"""A plan as a tree of lines, with how often each step ran in a call and how long it took."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from treadle.explain._report import StepReport
from treadle.ir import (
    Allocate,
    Branch,
    Index,
    Launch,
    Plan,
    PlanStep,
    ReadSize,
    Repeat,
    Requirement,
    SetSizes,
    Size,
    Swap,
    format_index,
    walk_steps,
)
from treadle.runtime._running._timing import LaunchTime


class _Tree:
    def __init__(self, plan: Plan, times: Sequence[LaunchTime] | None) -> None:
        self._plan, self._names = plan, _size_names(plan)
        self._times = dict(zip(map(id, plan.launches), times, strict=True)) if times else {}

    def _index(self, index: Index) -> str:
        return format_index(index, self._names)

    def _line(self, depth: int, kind: str, text: str, steps: Sequence[PlanStep]) -> StepReport:
        """A line that stands for these steps, and has the sum of their launches."""
        if not self._times or not steps:
            return StepReport(depth, kind, text, None, None)
        times = [self._times[id(s)] for s in walk_steps(steps) if isinstance(s, Launch)]
        launches, seconds = sum(t.count for t in times), sum(t.seconds for t in times)
        return StepReport(depth, kind, text, launches, seconds)

    def _part(self, depth: int, title: str, steps: Sequence[PlanStep]) -> Iterator[StepReport]:
        if steps:
            yield self._line(depth, "region", title, steps)
            yield from self.block(depth + 1, steps)

    def block(self, depth: int, steps: Sequence[PlanStep]) -> Iterator[StepReport]:
        for step in steps:
            match step:
                case Launch():
                    yield self._line(depth, "launch", describe_launch(self._plan, step), [step])
                case Branch():
                    yield from self._part(depth, f"if %{step.flag}", step.then)
                    title = "else" if step.then else f"if not %{step.flag}"
                    yield from self._part(depth, title, step.otherwise)
                case Repeat():
                    yield self._line(depth, "region", self._loop_title(step), [step])
                    yield from self._part(depth + 1, "before the first trip", step.first)
                    yield from self.block(depth + 1, step.body)
                case ReadSize():
                    text = f"{self._index(step.size)} = read %{step.slot}"
                    yield self._line(depth, "size", text, [])
                case _:
                    yield self._line(depth, "upkeep", self._upkeep(step), [])

    def _loop_title(self, step: Repeat) -> str:
        limit = "" if step.trips is None else f" < {self._index(step.trips)}"
        test = "" if step.flag is None else f" while %{step.flag}"
        return f"loop {self._index(step.counter)}{limit}{test}"

    def _upkeep(self, step: Allocate | Swap | SetSizes | Requirement) -> str:
        match step:
            case Allocate():
                return f"allocate %{step.slot}, {self._index(step.nbytes)} bytes"
            case Swap():
                return f"swap %{step.first}, %{step.second}"
            case SetSizes():
                sides = (", ".join(map(self._index, side)) for side in (step.sizes, step.values))
                return " = ".join(sides)
            case Requirement():
                return f"require {self._index(step.index)} >= 0"


def _size_names(plan: Plan) -> Mapping[Index, str]:
    """Each size's label, with a number if an earlier size has the same one."""
    sizes: list[Size] = [*plan.sizes]
    for step in walk_steps(plan.run):
        match step:
            case ReadSize(size) | Repeat(size):
                sizes.append(size)
            case SetSizes():
                sizes += step.sizes
    seen, names = collections.Counter[str](), dict[Index, str]()
    for size in dict.fromkeys(sizes):
        label = format_index(size)
        seen[label] += 1
        names[size] = label if seen[label] == 1 else f"{label}.{seen[label]}"
    return names


def describe_launch(plan: Plan, launch: Launch) -> str:
    node = plan.host_call(launch)
    what = f"host call {node.title}" if node else f"kernel {launch.kernel}"
    return f"{what}({', '.join(f'%{slot}' for slot in launch.slots)})"


def report_steps(plan: Plan, times: Sequence[LaunchTime] | None = None) -> list[StepReport]:
    """`times` has one for each of the plan's `launches`."""
    return list(_Tree(plan, times).block(0, plan.run))


def format_plan(plan: Plan) -> str:
    used = {*plan.slots_of_run, *(slot for launch in plan.prepare for slot in launch.slots)}
    names = _size_names(plan)
    lines = [
        f"%{number}: {slot.lifetime.value}, {format_index(slot.nbytes, names)} bytes"
        for number, slot in enumerate(plan.slots)
        if number in used
    ]
    lines += [f"prepare {describe_launch(plan, launch)}" for launch in plan.prepare]
    lines += [f"run {'  ' * step.depth}{step.text}" for step in report_steps(plan)]
    return "\n".join(lines)
