"""Compare a compiled case with the reference; on a mismatch, shrink it and name the culprit."""

from collections.abc import Callable

import attrs
import numpy as np

from treadle.diagnosis._blame import culprit
from treadle.diagnosis._case import Case
from treadle.diagnosis._shrink import recurrence, shrink
from treadle.diagnosis._trials import Fault, device_fault, graph_fault
from treadle.ir import Array, DType
from treadle.runtime._compiler import Compiler


@attrs.frozen
class Verdict:
    """Who is at fault and how, on `case`. Its `seeded` inputs come from `seeded_array`."""

    culprit: str
    message: str
    case: Case
    seeded: frozenset[int]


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
    if fault.culprit:
        return Verdict(fault.culprit, fault.message, case, seeded)
    report("Looking for the culprit")
    who = culprit(case, compiler, tolerance)
    return Verdict(who, f"{who} is at fault: {fault.message}", case, seeded)
