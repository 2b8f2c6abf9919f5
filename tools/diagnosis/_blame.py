"""Find who is at fault for a wrong result that the graph passes did not cause."""

from collections.abc import Iterator, Sequence

import attrs

from treadle._errors import TreadleError
from treadle.diagnosis._budget import Budget
from treadle.diagnosis._case import Case
from treadle.diagnosis._trials import device_fault
from treadle.ir import Constant, Fused, Graph, Node, View, fixed_values
from treadle.pipeline import GraphPass, KernelPass, PlanPass, decompose_unaccepted, digest
from treadle.pipeline._config import load_pipeline
from treadle.pipeline._planner import body_of
from treadle.pipeline._registry import Entry
from treadle.pipeline._runner import title
from treadle.runtime._compiling._compiler import Compiler
from treadle.runtime._selection import select_device
from treadle.schedule import Group
from treadle.schedule._whole import Scheduled

_ESSENTIAL = {"passes": ["treadle/emulate-shuffles", "treadle/barriers"]}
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
        self._essential = load_pipeline(_ESSENTIAL).passes

    def suspects(self, case: Case) -> Iterator[Suspect]:
        """Each is better founded than the one before, so the caller may stop at any time."""
        fused = attrs.evolve(case, graph=self._after_graph_passes(case.graph))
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
        node, alone = found
        group = None if isinstance(node, Scheduled) else _unfused(alone)
        yield Suspect(self._scheduler(node), group)
        self._budget.listener.stage("Trying the wrong group with fewer passes")
        if who := self._wrong_pass(alone):
            yield Suspect(who, group)

    def _after_graph_passes(self, graph: Graph) -> Graph:
        runner = self._compiler.runner
        for entry in runner.passes(GraphPass):
            self._budget.check()
            graph = runner.run_pass(entry, graph)
        return decompose_unaccepted(graph, runner.context)

    def _fails(self, case: Case, passes: Sequence[Entry]) -> bool:
        pipeline = attrs.evolve(self._compiler.runner.pipeline, passes=(*passes,), compare=False)
        compiler = self._compiler.but(pipeline=pipeline)
        try:
            return bool(device_fault(case, compiler, self._tolerance, self._budget))
        except TreadleError:  # the kernels need a pass that was left out
            return False

    def _wrong_group(self, fused: Case, nodes: Sequence[Node]) -> tuple[Node, Case] | None:
        for number, node in enumerate(nodes, 1):
            self._budget.listener.stage(f"Trying group {number} of {len(nodes)} by itself")
            self._budget.check()
            alone = fused.part([node], node.outputs)
            if self._fails(alone, self._kernel_passes + self._plan_passes):
                return node, alone
        return None

    def _wrong_pass(self, case: Case) -> str | None:
        """The plan or kernel pass whose addition makes the case wrong, if it is right without."""
        kernels, plans = self._kernel_passes, self._plan_passes
        if plans and not self._fails(case, kernels):
            for count, entry in enumerate(plans[:-1], 1):
                if self._fails(case, kernels + plans[:count]):
                    return title("pass", entry)
            return title("pass", plans[-1])
        if kernels and not self._fails(case, self._essential):
            for count, entry in enumerate(kernels[:-1], 1):
                if self._fails(case, [*kernels[:count], *self._essential]):
                    return title("pass", entry)
            return title("pass", kernels[-1])
        return None

    def _scheduler(self, node: Node) -> str:
        if isinstance(node, Scheduled):
            return "the function's own schedule"
        runner, body = self._compiler.runner, body_of(node)
        group = Group(body, fixed_values(body))
        first = runner.first_scheduler(group)
        tuned = runner._tuned(group, first)
        return title("scheduler", tuned.entry if tuned else first)


def _groups(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The first group of each kind, and the rest. The layers of a model repeat a few kinds."""
    distinct: dict[str, Node] = {}
    repeated = []
    for node in graph.nodes:
        if isinstance(node, Constant) or (isinstance(node, View) and node.is_reshape):
            continue  # no kernel is made for these
        if distinct.setdefault(digest((graph.sizes, body_of(node))), node) is not node:
            repeated.append(node)
    return list(distinct.values()), repeated


def _unfused(case: Case) -> Case:
    graph = case.graph.rewrite(lambda node: node.decompose() if isinstance(node, Fused) else None)
    return attrs.evolve(case, graph=graph)
