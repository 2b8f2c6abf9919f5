"""Run a case through part of a compiler, and say what goes wrong."""

import os
import pickle
import signal
import warnings
from collections.abc import Callable

import attrs

from treadle._errors import InputError, PipelineError, TreadleError, UnsupportedError
from treadle.diagnosis._case import Case
from treadle.diagnosis._foreign_ops import check_foreign_ops
from treadle.diagnosis._rounding import mismatch
from treadle.ir import Graph, Input
from treadle.pipeline import GraphPass, digest
from treadle.pipeline._runner import blaming, title
from treadle.runtime._compiler import Compiler

# A run counts as endless after this long, plus so many runs of the reference.
_PATIENCE_SECONDS, _REFERENCE_RUNS = 30.0, 200


@attrs.frozen
class Fault:
    """What went wrong. A wrong result on the device has no culprit until one is looked for."""

    culprit: str | None
    message: str
    in_graph_passes: bool = False


def graph_fault(case: Case, compiler: Compiler, tolerance: float) -> Fault | None:
    """The first op or graph pass that fails, changes a value, or goes by the names of inputs."""
    try:
        return _first_graph_fault(case, compiler, tolerance)
    except TreadleError as error:
        if not error._culprit:
            raise
        return Fault(error._culprit, str(error), True)


def _first_graph_fault(case: Case, compiler: Compiler, tolerance: float) -> Fault | None:
    check_foreign_ops(case, tolerance)
    graph, renamed, runner = case.graph, _with_equal_names(case.graph), compiler.runner
    _ = case.expected  # data that the reference refuses is no fault of a pass
    key = digest(graph)
    for entry in runner.passes(GraphPass):
        who = title("pass", entry)
        graph, renamed = runner.run_pass(entry, graph), runner.run_pass(entry, renamed)
        earlier, key = key, digest(graph)
        with blaming("pass", entry):
            how = key != earlier and mismatch(case, case.evaluate(graph), tolerance)
            if key != earlier and entry.owner != "treadle" and not how:
                check_foreign_ops(attrs.evolve(case, graph=graph), tolerance)
        if how:
            return Fault(who, f"{who} changes a value: {how}", True)
        if digest(renamed) != key:
            message = (
                f"{who} gives another graph when the inputs are renamed. Names are not hashed and"
                " need not be distinct, so a pass must go by structure alone, and be deterministic"
            )
            return Fault(who, message, True)
    return None


def _with_equal_names(graph: Graph) -> Graph:
    inputs = [
        attrs.evolve(v.node, label="kernel_0").output() if isinstance(v.node, Input) else v
        for v in graph.inputs
    ]
    return graph.rewrite(lambda _: None, inputs)


def device_fault(case: Case, compiler: Compiler, tolerance: float) -> Fault | None:
    """What goes wrong in a whole compile and run, as a user's call would make it."""
    _, request = case.expected, case.request()  # worked out here, the reference outlives a child
    device, limit = compiler.device, _PATIENCE_SECONDS + _REFERENCE_RUNS * case.reference_seconds
    is_native = not (device.emulated or device.runs_ir or device.runs_graphs)  # others are slow

    def trial() -> Fault | None:
        try:
            runnable = compiler.compile(request)
            if device.survives_fork and is_native:
                signal.setitimer(signal.ITIMER_REAL, limit)
            got = runnable([array.copy() for array in request.arguments], request.sizes)  # type: ignore[union-attr]
        except Exception as error:
            if isinstance(error, TreadleError) and error._culprit:
                return Fault(error._culprit, str(error))
            if isinstance(error, UnsupportedError | PipelineError):
                raise
            cause = f"{error}, though none is" if isinstance(error, InputError) else error
            return Fault(None, f"{type(error).__name__}: {cause}")
        if device.survives_fork:
            signal.setitimer(signal.ITIMER_REAL, 0)
        how = mismatch(case, list(got), tolerance)
        return Fault(None, how) if how else None

    return _in_a_child(trial) if device.survives_fork else trial()


def _in_a_child(trial: Callable[[], Fault | None]) -> Fault | None:
    """A kernel that goes outside its buffers may take its process down."""
    source, sink = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about the threads of idle pools
        child = os.fork()
    if not child:
        try:
            os.close(source)
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # no dump from `faulthandler`
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # no handler runs during a kernel
            outcome: Fault | Exception | None
            try:
                outcome = trial()
            except Exception as error:
                outcome = error
            with open(sink, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(sink)
    try:
        with open(source, "rb") as pipe:
            answer = pipe.read()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitpid(child, 0)[1]
    if os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGALRM:
        # To look for the culprit would be to interpret that kernel, which would not end either.
        return Fault("a kernel that does not end", "a kernel does not end, so its run was stopped")
    if os.WIFSIGNALED(status):
        return Fault(None, f"the process dies of {signal.Signals(os.WTERMSIG(status)).name}")
    received: Fault | Exception | None = pickle.loads(answer)
    if isinstance(received, Exception):
        raise received
    return received
