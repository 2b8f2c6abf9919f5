"""Cut a failing case down to a few ops that still fail, by delta debugging on its nodes."""

import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from treadle import TreadleError
from treadle.diagnosis._case import Case
from treadle.diagnosis._results import Fault
from treadle.ir import ceil_div

Trial: TypeAlias = Callable[[Case], Fault | None]


def recurrence(fault: Fault, trial: Trial, case: Case) -> Fault | None:
    """The fault that the trial finds in another case, if it has the same culprit."""
    try:
        found = trial(case)
    except TreadleError:
        return None
    return found if found and found.culprit == fault.culprit else None


def shrink(case: Case, fault: Fault, trial: Trial, seconds: float) -> tuple[Case, Fault]:
    """A part that fails alike, from which no node or output can be dropped, if time allows."""
    deadline = time.monotonic() + seconds
    while True:
        for smaller in _parts(case):
            if time.monotonic() > deadline:
                return case, fault
            if found := recurrence(fault, trial, smaller):
                case, fault = smaller, found
                break
        else:
            return case, fault


def _parts(case: Case) -> Iterator[Case]:
    """Halves first, then ever shorter runs of nodes, each alone and each left out."""
    nodes, outputs = case.graph.nodes, case.graph.outputs
    length = len(nodes)
    while length > 1:
        length = ceil_div(length, 2)
        starts = range(0, len(nodes), length)
        yield from (case.part(nodes[k : k + length]) for k in starts)
        if len(starts) > 2:
            yield from (case.part(nodes[:k] + nodes[k + length :]) for k in starts)
    for k in range(len(outputs) if len(outputs) > 1 else 0):
        rest = [v for v in outputs[:k] + outputs[k + 1 :] if v.node in nodes]
        if rest:
            yield case.part(nodes, rest)
