"""Cut a failing case down to a few ops that still fail, by delta debugging on its nodes."""

import time
from collections.abc import Callable, Iterator

from treadle.diagnosis._case import Case


def shrink(case: Case, still_fails: Callable[[Case], bool], seconds: float) -> Case:
    """A part that fails, from which no node or output can be dropped, if time allows."""
    deadline = time.monotonic() + seconds
    while True:
        for smaller in _parts(case):
            if time.monotonic() > deadline:
                return case
            if still_fails(smaller):
                case = smaller
                break
        else:
            return case


def _parts(case: Case) -> Iterator[Case]:
    """Halves first, then ever shorter runs of nodes, each alone and each left out."""
    nodes, outputs = case.graph.nodes, case.graph.outputs
    length = len(nodes)
    while length > 1:
        length = -(-length // 2)
        starts = range(0, len(nodes), length)
        yield from (case.part(nodes[k : k + length]) for k in starts)
        if len(starts) > 2:
            yield from (case.part(nodes[:k] + nodes[k + length :]) for k in starts)
    for k in range(len(outputs) if len(outputs) > 1 else 0):
        rest = [v for v in outputs[:k] + outputs[k + 1 :] if v.node in nodes]
        if rest:
            yield case.part(nodes, rest)
