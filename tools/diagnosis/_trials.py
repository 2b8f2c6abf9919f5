"""Run a case through part of a compiler, and say what goes wrong."""

import signal
import time
from collections.abc import Callable

import attrs

from treadle import InputError, IRError, PipelineError, TreadleError, UnsupportedError
from treadle.diagnosis._approximations import GroupwiseCheck, added_error, too_inexact
from treadle.diagnosis._budget import Budget, OutOfTimeError
from treadle.diagnosis._case import Case
from treadle.diagnosis._foreign_ops import check_foreign_ops
from treadle.diagnosis._isolation import CrashError, Report, in_a_child, in_a_thread, within
from treadle.diagnosis._regions import all_nodes
from treadle.diagnosis._results import Approximation, Fault
from treadle.diagnosis._rounding import mismatch
from treadle.ir import Array, Graph, Input
from treadle.pipeline import GraphPass, digest
from treadle.pipeline._compare import difference
from treadle.pipeline._registry import foreign_op
from treadle.pipeline._runner import blaming, culprit_of, is_approximate, title
from treadle.runtime._compiling._compiler import Compiler

# A run counts as endless after this long, plus so many runs of the reference.
_PATIENCE_SECONDS, _REFERENCE_RUNS = 30.0, 200


def _patience(case: Case) -> float:
    return _PATIENCE_SECONDS + _REFERENCE_RUNS * case.reference_seconds


def _changed(case: Case, graph: Graph) -> Case:
    """The case with the graph that a pass has made, evaluated, unless that would never end."""
    changed, budget = attrs.evolve(case, graph=graph), Budget().at_most(_patience(case))
    start = time.monotonic()
    try:
        changed.adopt_reference((changed.evaluate(graph, budget), time.monotonic() - start))
    except OutOfTimeError:
        raise IRError("a loop no longer ends") from None
    return changed


def op_fault(case: Case, tolerance: float, budget: Budget) -> Fault | None:
    """The first op of a plugin that fails, or that disagrees with its own decomposition."""
    return _on_graphs(budget, lambda _: check_foreign_ops(case, tolerance))


def final_graph_fault(
    case: Case, compiler: Compiler, tolerance: float, budget: Budget
) -> Fault | None:
    """Whether the graph passes together change a value. It evaluates only the last graph."""

    def trial(report: Report) -> Fault | None:
        graph, runner = case.graph, compiler.runner
        for entry in runner.passes(GraphPass):
            report(title("pass", entry))
            graph = runner.run_pass(entry, graph, case.weights)
            if entry.owner != "treadle":
                try:
                    if any(map(foreign_op, all_nodes(graph))):
                        check_foreign_ops(_changed(case, graph), tolerance)
                except Exception as error:  # the op may be right, and the pass wrong
                    return Fault(None, str(error), True)
        report("evaluating their result")
        try:
            how = mismatch(case, _changed(case, graph).expected, tolerance)
        except Exception as error:
            how = f"{type(error).__name__}: {error}"
        return Fault(None, f"after the graph passes, {how}", True) if how else None

    return _on_graphs(budget, trial)


def graph_fault(case: Case, compiler: Compiler, tolerance: float, budget: Budget) -> Fault | None:
    """The first op or graph pass that fails, changes a value, or goes by the names of inputs."""
    return _on_graphs(budget, lambda report: _first_graph_fault(case, compiler, tolerance, report))


def _on_graphs(budget: Budget, trial: Callable[[Report], Fault | None]) -> Fault | None:
    try:
        return within(budget, trial)
    except TreadleError as error:
        if not (culprit := culprit_of(error)):
            raise
        return Fault(culprit, str(error), True)


def _first_graph_fault(
    case: Case, compiler: Compiler, tolerance: float, report: Report
) -> Fault | None:
    check_foreign_ops(case, tolerance)
    graph, renamed, runner = case.graph, with_equal_names(case.graph), compiler.runner
    outputs = case.expected  # data that the reference refuses is no fault of a pass
    reference, key = case, digest(graph)
    for entry in runner.passes(GraphPass):
        report(who := title("pass", entry))
        graph, renamed = (runner.run_pass(entry, g, case.weights) for g in (graph, renamed))
        earlier, key = key, digest(graph)
        if key != earlier:
            with blaming("pass", entry):
                changed = _changed(case, graph)
                if is_approximate(entry):
                    error, how = added_error(reference, outputs, changed.expected, tolerance)
                    if how:
                        return too_inexact(who, how, in_graph_passes=True)
                    report(Approximation(entry.name, who, error))
                    reference = changed  # the later passes must keep these values
                elif how := mismatch(reference, changed.expected, tolerance):
                    return Fault(who, f"{who} changes a value: {how}", True)
                if entry.owner != "treadle":
                    check_foreign_ops(changed, tolerance)
            outputs = changed.expected
        if digest(renamed) != key:
            message = (
                f"{who} gives another graph when the inputs are renamed. Names are not hashed and"
                " need not be distinct, so a pass must go by structure alone, and be deterministic"
            )
            return Fault(who, message, True)
    return None


def with_equal_names(graph: Graph) -> Graph:
    inputs = [
        attrs.evolve(v.node, label="kernel_0").output() if isinstance(v.node, Input) else v
        for v in graph.inputs
    ]
    return graph.rewrite(lambda _: None, inputs)


def device_fault(case: Case, compiler: Compiler, tolerance: float, budget: Budget) -> Fault | None:
    """What goes wrong in a whole compile and run, as a user's call would make it."""
    device = compiler.device
    is_interpreter = device.runs_ir or device.runs_graphs
    has_alarm = device.survives_fork and not (is_interpreter or device.emulated)  # those are slow

    def trial(report: Report) -> Fault | None:
        patience, request = _patience(case), case.request()
        try:
            report(f"compiling for {device.name}")
            runnable = compiler.compile(request)
            report(f"running on {device.name}")
            if has_alarm:
                signal.setitimer(signal.ITIMER_REAL, patience)
            got = runnable([array.copy() for array in request.arguments], request.sizes)  # type: ignore[union-attr]
        except Exception as error:
            return _failure(error)
        finally:
            if has_alarm:
                signal.setitimer(signal.ITIMER_REAL, 0)
        return _wrong_outputs(case, list(got), compiler, tolerance, report)

    if not device.survives_fork:
        return within(budget, trial) if is_interpreter else in_a_thread(budget, trial)
    try:
        return in_a_child(budget, trial)  # a kernel that leaves its buffers may end its process
    except CrashError as crash:
        if crash.signal is not signal.SIGALRM:
            return Fault(None, str(crash))
        # To look for the culprit would be to interpret that kernel, which would not end either.
        return Fault("a kernel that does not end", "a kernel does not end, so its run was stopped")


def _failure(error: Exception) -> Fault:
    """The fault behind an error of a compile or a run. A refusal of the program is raised again."""
    if culprit := culprit_of(error):
        return Fault(culprit, str(error))
    if isinstance(error, UnsupportedError | PipelineError):
        raise error
    cause = f"{error}, though none is" if isinstance(error, InputError) else error
    return Fault(None, f"{type(error).__name__}: {cause}")


def _wrong_outputs(
    case: Case, outputs: list[Array], compiler: Compiler, tolerance: float, report: Report
) -> Fault | None:
    pipeline = compiler.runner.pipeline
    if any(map(is_approximate, pipeline.passes + pipeline.schedulers)):
        check = GroupwiseCheck(case, compiler, tolerance)
        if check.is_needed:
            report("checking each group by itself, since some steps are approximate")
            try:
                return check.fault(outputs)
            except TreadleError as error:
                return _failure(error)
            finally:
                for measured in check.approximations:
                    report(measured)
    if difference(case.expected, outputs, tolerance):
        report("the outputs differ; testing whether rounding explains it")
    how = mismatch(case, outputs, tolerance)
    return Fault(None, how) if how else None
