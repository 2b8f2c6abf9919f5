"""Find the step that is at fault for a wrong result which the graph passes did not cause."""

from collections.abc import Iterator, Sequence

import attrs

from treadle import TreadleError
from treadle.diagnosis._budget import Budget
from treadle.diagnosis._case import Case
from treadle.diagnosis._passes import after_graph_passes, required_passes, with_passes
from treadle.diagnosis._trials import device_fault
from treadle.ir import BindSize, Constant, Control, Graph, Node, View, fixed_values
from treadle.pipeline import KernelPass, PlanPass, digest
from treadle.pipeline._planning._lowering import is_scheduled_whole
from treadle.pipeline._planning._planner import body_of
from treadle.pipeline._registry import Entry
from treadle.pipeline._runner import title
from treadle.runtime._compiling._compiler import Compiler
from treadle.runtime._selection import select_device
from treadle.schedule import Group
from treadle.schedule._whole import Scheduled

_NO_STEP = "no single step (each group is right alone, so the program may magnify rounding errors)"


@attrs.frozen
class Suspect:
    """A step of the pipeline. `group` has the ops of a group that is wrong by itself, unfused."""

    who: str
    group: Case | None = None


def backend_is_at_fault(case: Case, compiler: Compiler, tolerance: float, budget: Budget) -> bool:
    """Whether the very same kernels are right when interpreted.

    The interpreter takes minutes for a product of a model's size, so this is asked last.
    """
    interpreter = select_device("treadle/reference:kernels")
    return not device_fault(case, compiler.but(device=interpreter), tolerance, budget)


class Search:
    """Narrows a fault to a group, and then to the first step after which the result is wrong."""

    def __init__(self, compiler: Compiler, tolerance: float, budget: Budget) -> None:
        self._compiler, self._tolerance, self._budget = compiler, tolerance, budget
        self._kernel_passes = compiler.runner.passes(KernelPass)
        self._plan_passes = compiler.runner.passes(PlanPass)

    def suspects(self, case: Case) -> Iterator[Suspect]:
        """Each is better founded than the one before, so the caller may stop at any time."""
        self._budget.check()
        timed = self._compiler.but(observe=lambda _: self._budget.check())
        fused = after_graph_passes(case, timed.runner)
        distinct, repeated = _groups(fused.graph)
        found = self._wrong_group(fused, distinct)
        if not found:
            self._budget.listener.stage("Trying the whole program with fewer passes")
            if who := self._wrong_pass(fused):
                yield Suspect(who)
                return
            found = self._wrong_group(fused, repeated)  # the fault may depend on the data
        if not found:
            yield Suspect(_NO_STEP)
            return
        node, alone = self._innermost(*found)
        group = None if isinstance(node, Scheduled) else alone.unfused()
        yield Suspect(self._scheduler(node), group)
        self._budget.listener.stage("Trying the wrong group with fewer passes")
        if who := self._wrong_pass(alone):
            yield Suspect(who, group)

    def _fails(self, case: Case, passes: Sequence[Entry]) -> bool:
        compiler = with_passes(self._compiler, passes)
        try:
            return bool(device_fault(case, compiler, self._tolerance, self._budget))
        except TreadleError:  # the kernels need a pass that was left out
            return False

    def _wrong_group(self, fused: Case, nodes: Sequence[Node]) -> tuple[Node, Case] | None:
        for number, node in enumerate(nodes, 1):
            self._budget.listener.stage(f"Trying group {number} of {len(nodes)} by itself")
            self._budget.check()
            alone = fused.part([node], node.outputs, self._budget)
            if alone and self._fails(alone, self._kernel_passes + self._plan_passes):
                return node, alone
        return None

    def _is_driven(self, node: Node) -> bool:
        """Whether it is a region with groups of its own, and not one kernel."""
        context = self._compiler.runner.context
        return isinstance(node, Control) and not is_scheduled_whole(node, context)

    def _innermost(self, node: Node, alone: Case) -> tuple[Node, Case]:
        """The group in a wrong region that is wrong by itself, or else that region."""
        (region,) = alone.graph.nodes
        if isinstance(region, Control) and self._is_driven(node):
            for run in alone.inside(region, self._budget):
                self._budget.listener.stage(f"Trying the body of a {region.name} by itself")
                if self._fails(run, self._kernel_passes + self._plan_passes):
                    distinct, repeated = _groups(run.graph)
                    if found := self._wrong_group(run, distinct + repeated):
                        return self._innermost(*found)
        return node, alone

    def _wrong_pass(self, case: Case) -> str | None:
        """The plan or kernel pass whose addition makes the case wrong, if it is right without."""
        return self._first_wrong(case, self._kernel_passes, self._plan_passes, []) or (
            self._first_wrong(case, [], self._kernel_passes, required_passes())
        )

    def _first_wrong(
        self, case: Case, earlier: list[Entry], suspects: list[Entry], later: list[Entry]
    ) -> str | None:
        """The case is known to be wrong with all of the suspects."""
        if not suspects or self._fails(case, earlier + later):
            return None
        for count, entry in enumerate(suspects[:-1], 1):
            if self._fails(case, earlier + suspects[:count] + later):
                return title("pass", entry)
        return title("pass", suspects[-1])

    def _scheduler(self, node: Node) -> str:
        if isinstance(node, Scheduled):
            return "the function's own schedule"
        if self._is_driven(node):
            return _NO_STEP
        body = body_of(node)
        group = Group(body, fixed_values(body))
        return title("scheduler", self._compiler.runner.chosen_scheduler(group))


def _groups(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The first group of each kind, and the rest. The layers of a model repeat a few kinds."""
    distinct: dict[str, Node] = {}
    repeated = []
    for node in graph.nodes:
        if isinstance(node, Constant | BindSize) or (isinstance(node, View) and node.is_reshape):
            continue  # no kernel is made for these
        if distinct.setdefault(digest((graph.sizes, body_of(node))), node) is not node:
            repeated.append(node)
    return list(distinct.values()), repeated
