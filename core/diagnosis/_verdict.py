"""Compare a compiled case with the reference; on a mismatch, shrink it and name the culprit."""

from collections.abc import Callable

import attrs
import numpy as np

from treadle._errors import TreadleError
from treadle.diagnosis._blame import culprit
from treadle.diagnosis._case import Case
from treadle.diagnosis._shrink import recurrence, shrink
from treadle.diagnosis._trials import Fault, device_fault, graph_fault
from treadle.ir import Array, Constant, DType
from treadle.pipeline import decompose_unaccepted
from treadle.pipeline._planner import body_of
from treadle.pipeline._runner import Runner
from treadle.pipeline._winners import Tuning, Winner, describe
from treadle.runtime._compiler import Compiler


@attrs.frozen
class Verdict:
    """Who is at fault and how, on `case`. Its `seeded` inputs come from `seeded_array`.

    `winners` are the tuning file's records for the case's groups.
    """

    culprit: str
    message: str
    case: Case
    seeded: frozenset[int]
    winners: tuple[Winner, ...]


def seeded_array(position: int, like: Array) -> Array:
    return np.asarray(np.random.default_rng(position).standard_normal(like.shape), like.dtype)


def judge(
    case: Case,
    compiler: Compiler,
    tolerance: float,
    seconds: float,
    report: Callable[[str], None] = lambda text: None,
) -> Verdict | None:
    """None if all is well. Shrinking stops after `seconds`."""
    compiler.device.require_hardware()
    report("Checking each graph pass")
    if not (fault := graph_fault(case, compiler, tolerance)):
        report("Comparing the device with the reference")
        if not (fault := device_fault(case, compiler, tolerance)):
            return None
    find = graph_fault if fault.in_graph_passes else device_fault

    def trial(smaller: Case) -> Fault | None:
        report(f"Shrinking: trying {len(smaller.graph.nodes)} ops")
        return find(smaller, compiler, tolerance)

    seeded: frozenset[int] = frozenset()
    if seconds > 0:
        case, fault = shrink(case, fault, trial, seconds)
        floats = frozenset(k for k, a in enumerate(case.arrays) if DType.of(a.dtype).kind == "f")
        arrays = (seeded_array(k, a) if k in floats else a for k, a in enumerate(case.arrays))
        impersonal = attrs.evolve(case, arrays=tuple(arrays))
        if found := recurrence(fault, trial, impersonal):
            case, fault, seeded = impersonal, found, floats
    who, message = fault.culprit, fault.message
    if not who:
        report("Looking for the culprit")
        who = culprit(case, compiler, tolerance)
        message = f"{who} is at fault: {message}"
    tuning = None if fault.in_graph_passes else compiler.runner.tuning
    winners = _winners(case, compiler.runner, tuning) if tuning else ()
    if tuning and (names := [describe(w.candidate) for w in winners if w.candidate]):
        message += f"\nThe tuning file {tuning.origin} has winners for it: {'; '.join(names)}"
    return Verdict(who, message, case, seeded, winners)


def _winners(case: Case, runner: Runner, tuning: Tuning) -> tuple[Winner, ...]:
    try:
        graph = decompose_unaccepted(runner.run_graph(case.graph, case.evaluate), runner.context)
    except TreadleError:  # the fault comes before any group is scheduled
        return ()
    bodies = (body_of(node) for node in graph.nodes if not isinstance(node, Constant))
    found = {id(winner): winner for body in bodies for winner in tuning.of(body, runner.traits)}
    return tuple(found.values())
