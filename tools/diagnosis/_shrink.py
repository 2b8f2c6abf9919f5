"""Cut a failing case down to a few ops that still fail, by delta debugging on its nodes."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

import attrs

from treadle import TreadleError
from treadle.diagnosis._budget import Budget, OutOfTimeError
from treadle.diagnosis._case import Case
from treadle.diagnosis._results import Fault
from treadle.ir import Control, Graph, Loop, Value, ceil_div, minimum

Trial: TypeAlias = Callable[[Case], Fault | None]

_FEW_TRIPS = 2
_PATIENCE_SECONDS = 5  # for the reference on a changed loop


def recurrence(fault: Fault, trial: Trial, case: Case) -> Fault | None:
    """The fault that the trial finds in another case, if it has the same culprit."""
    try:
        found = trial(case)
    except TreadleError:
        return None
    return found if found and found.culprit == fault.culprit else None


def shrink(case: Case, fault: Fault, trial: Trial, seconds: float) -> tuple[Case, Fault]:
    """A part that fails alike, from which no node or output can be dropped, if time allows."""
    budget = Budget().at_most(seconds)
    with contextlib.suppress(OutOfTimeError):
        while True:
            for smaller in filter(None, _parts(case, budget)):
                budget.check()
                if found := recurrence(fault, trial, smaller):
                    case, fault = smaller, found
                    break
            else:
                break
    return case, fault


def _parts(case: Case, budget: Budget) -> Iterator[Case | None]:
    """Halves first, then ever shorter runs of nodes, each alone and each left out."""
    nodes, outputs = case.graph.nodes, case.graph.outputs
    length = len(nodes)
    while length > 1:
        length = ceil_div(length, 2)
        starts = range(0, len(nodes), length)
        yield from (case.part(nodes[k : k + length], None, budget) for k in starts)
        if len(starts) > 2:
            yield from (case.part(nodes[:k] + nodes[k + length :], None, budget) for k in starts)
    for k in range(len(outputs) if len(outputs) > 1 else 0):
        rest = [v for v in outputs[:k] + outputs[k + 1 :] if v.node in nodes]
        if rest:
            yield case.part(nodes, rest, budget)
    for node in nodes:
        if isinstance(node, Control):
            yield from case.inside(node, budget)
    # What is left is a fault that needs its region.
    for graph in _simpler(case.graph, is_body=False):
        yield _if_sound(attrs.evolve(case, graph=graph), budget)


def _simpler(graph: Graph, *, is_body: bool) -> Iterator[Graph]:
    """The graph with a loop that has fewer trips, or with one op of a body skipped."""
    for position, node in enumerate(graph.nodes):
        if isinstance(node, Loop) and node.trips is not None:
            shorter = attrs.evolve(node, trips=minimum(node.trips, _FEW_TRIPS))
            if shorter.trips != node.trips:
                yield _replaced(graph, position, shorter.outputs)
        if isinstance(node, Control):
            for k, body in enumerate(node.bodies):
                for simpler in _simpler(body, is_body=True):
                    bodies = (*node.bodies[:k], simpler, *node.bodies[k + 1 :])
                    yield _replaced(graph, position, node.with_bodies(bodies).outputs)
        elif is_body and len(node.types) == 1:
            alike = (value for value in node.inputs if value.type == node.types[0])
            yield from (_replaced(graph, position, (value,)) for value in dict.fromkeys(alike))


def _replaced(graph: Graph, position: int, values: tuple[Value, ...]) -> Graph:
    """The nodes before that position stay as they are, so `values` may use them."""
    replacements: dict[int, tuple[Value, ...]] = {position: values}
    positions = itertools.count()
    return graph.rewrite(lambda _: replacements.get(next(positions)))


def _if_sound(changed: Case, budget: Budget) -> Case | None:
    """With an op skipped, a loop may never end, and a size may break a promise of its own."""
    start = time.monotonic()
    try:
        outputs = changed.evaluate(changed.graph, budget.at_most(_PATIENCE_SECONDS))
    except (OutOfTimeError, TreadleError, IndexError, MemoryError):
        return None
    changed.adopt_reference((outputs, time.monotonic() - start))
    return changed
