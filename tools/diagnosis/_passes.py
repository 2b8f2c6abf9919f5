"""Run a chosen part of a pipeline."""

from collections.abc import Sequence

import attrs

from treadle import InputError, PipelineError
from treadle.diagnosis._case import Case
from treadle.ir import Graph, Kernel, format_graph, format_kernel
from treadle.ir._verify import verify_graph, verify_kernel
from treadle.pipeline import GraphPass
from treadle.pipeline._config import _entry
from treadle.pipeline._document import Part
from treadle.pipeline._extensions import level_of
from treadle.pipeline._planning._planner import plan_graph
from treadle.pipeline._planning._regions import as_planned
from treadle.pipeline._registry import Entry
from treadle.pipeline._runner import Runner, blaming
from treadle.pipeline._weight_reader import WeightReader
from treadle.runtime._compiling._compiler import Compiler


def resolve(passes: Sequence[object], origin: str) -> list[Entry]:
    """Each is written as in a pipeline. Their order is the caller's business."""
    return [_entry("pass", Part(written, origin)) for written in passes]


def required_passes() -> list[Entry]:
    """The kernel passes without which a device cannot run every kernel."""
    return resolve(["treadle/emulate-shuffles", "treadle/barriers"], "pipeline")


def with_passes(compiler: Compiler, passes: Sequence[Entry]) -> Compiler:
    """A compiler that runs only these passes."""
    pipeline = attrs.evolve(compiler.runner.pipeline, passes=tuple(passes), compare=False)
    return compiler.but(pipeline=pipeline)


def after_graph_passes(case: Case, runner: Runner) -> Case:
    """The case with the graph that would be scheduled."""
    graph = case.graph
    for entry in runner.passes(GraphPass):
        graph = runner.run_pass(entry, graph, case.weights)
    return attrs.evolve(case, graph=as_planned(graph, runner.context))


def level(entry: Entry) -> str:
    return level_of(type(entry.item))


def run_each(
    runner: Runner,
    entries: Sequence[Entry],
    ir: Graph | Kernel,
    weights: WeightReader | None = None,
) -> Graph | Kernel:
    kind = "graph" if isinstance(ir, Graph) else "kernel"
    for entry in entries:
        if level(entry) != kind:
            raise PipelineError(f"the {level(entry)} pass {entry.name!r} cannot run on a {kind}")
    if isinstance(ir, Graph):
        verify_graph(ir)
    for entry in entries:
        ir = runner.run_pass(entry, ir, weights)
        if isinstance(ir, Kernel):
            with blaming("pass", entry):
                verify_kernel(ir)
    return ir


def as_text(ir: Graph | Kernel) -> str:
    return format_graph(ir) if isinstance(ir, Graph) else format_kernel(ir)


@attrs.frozen
class _Scheduling(Runner):
    def finish(self, kernel: Kernel, origin: str, number: int) -> Kernel:
        return kernel


def scheduled_kernel(runner: Runner, graph: Graph, number: int) -> Kernel:
    """One of the graph's distinct kernels, before any kernel pass."""
    _, kernels = plan_graph(graph, _Scheduling(runner.pipeline, runner.traits), lambda *_: None)
    if not 0 <= number < len(kernels):
        raise InputError(f"there is no kernel {number}: the graph has {len(kernels)}, from 0")
    return kernels[number]
