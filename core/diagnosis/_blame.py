"""Find who is at fault for a wrong result that the graph passes did not cause."""

from collections.abc import Sequence

import attrs

from treadle._errors import TreadleError
from treadle.diagnosis._case import Case
from treadle.diagnosis._trials import device_fault
from treadle.ir import Constant, fixed_values
from treadle.pipeline import GraphPass, KernelPass, PlanPass, decompose_unaccepted
from treadle.pipeline._config import load_pipeline
from treadle.pipeline._planner import body_of
from treadle.pipeline._registry import Entry
from treadle.pipeline._runner import title
from treadle.runtime._compiler import Compiler
from treadle.runtime._selection import select_device
from treadle.schedule import Group
from treadle.schedule._whole import Scheduled

_ESSENTIAL = {"passes": ["treadle/emulate-shuffles", "treadle/barriers"]}


def culprit(case: Case, compiler: Compiler, tolerance: float) -> str:
    """The backend if the very same kernels are right when interpreted, and else the first step
    of the pipeline after which the result is wrong."""
    runner = compiler.runner
    graphs, kernels, plans = map(runner.passes, (GraphPass, KernelPass, PlanPass))
    essential = load_pipeline(_ESSENTIAL).passes

    def fails(case: Case, passes: Sequence[Entry]) -> bool:
        pipeline = attrs.evolve(runner.pipeline, passes=tuple(passes), compare=False)
        try:
            return bool(device_fault(case, compiler.but(pipeline=pipeline), tolerance))
        except TreadleError:  # the kernels need a pass that was left out
            return False

    interpreter = select_device("treadle/reference:kernels")
    if not device_fault(case, compiler.but(device=interpreter), tolerance):
        return title("backend", compiler.backend)
    if not fails(case, graphs + kernels):
        wrong = (p for n, p in enumerate(plans, 1) if fails(case, graphs + kernels + plans[:n]))
        return title("pass", next(wrong)) if plans else title("backend", compiler.backend)
    if not fails(case, [*graphs, *essential]):
        prefixes = ((p, [*graphs, *kernels[:n], *essential]) for n, p in enumerate(kernels, 1))
        return title("pass", next((p for p, some in prefixes if fails(case, some)), kernels[-1]))
    graph = decompose_unaccepted(runner.run_graph(case.graph, case.evaluate), runner.context)
    fused = attrs.evolve(case, graph=graph)
    for node in graph.nodes:
        if not isinstance(node, Constant) and fails(fused.part([node], node.outputs), essential):
            if isinstance(node, Scheduled):
                return "the function's own schedule"
            group = Group(body := body_of(node), fixed_values(body))
            tuned = runner._tuned(group, first := runner.first_scheduler(group))
            return title("scheduler", tuned.entry if tuned else first)
    return "no single step (each group is right alone, so the program may magnify rounding errors)"
