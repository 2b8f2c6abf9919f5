"""Compare a compiled case with the reference; on a mismatch, name the culprit and shrink it."""

import contextlib

import attrs
import numpy as np

from treadle import TreadleError
from treadle.diagnosis._blame import Search, backend_is_at_fault
from treadle.diagnosis._budget import Budget, OutOfTimeError
from treadle.diagnosis._case import Case
from treadle.diagnosis._front_end import FrontEnd
from treadle.diagnosis._isolation import within
from treadle.diagnosis._passes import after_graph_passes
from treadle.diagnosis._regions import all_nodes
from treadle.diagnosis._results import Approximation, Fault
from treadle.diagnosis._shrink import recurrence, shrink
from treadle.diagnosis._trials import device_fault, final_graph_fault, graph_fault, op_fault
from treadle.ir import Array, Constant, DType
from treadle.pipeline import GraphPass
from treadle.pipeline._planning._planner import body_of
from treadle.pipeline._registry import foreign_op
from treadle.pipeline._runner import Runner, is_approximate, title
from treadle.pipeline._winners import Tuning, Winner, describe
from treadle.runtime._compiling._compiler import Compiler

SEARCH_SECONDS = 90
_SHRINKING_SHARE = 0.7  # of the time that is left. The rest is for the last two trials.


@attrs.frozen
class Finding:
    """Who is at fault and how, on `case`. Its `seeded` inputs come from `seeded_array`.

    `winners` are the tuning file's records for the case's groups.
    """

    culprit: str
    message: str
    case: Case
    seeded: frozenset[int] = frozenset()
    winners: tuple[Winner, ...] = ()
    in_front_end: bool = False
    """Whether the graph itself is wrong, so that no part of it shows the fault."""
    timed_out: bool = False
    """Whether the time ran out before the culprit was certain."""


@attrs.frozen
class Diagnosis:
    """The fault, if there is one, and the approximate steps that were measured before it showed."""

    finding: Finding | None
    approximations: tuple[Approximation, ...]


def seeded_array(position: int, like: Array) -> Array:
    return np.asarray(np.random.default_rng(position).standard_normal(like.shape), like.dtype)


def diagnose(
    case: Case,
    compiler: Compiler,
    tolerance: float,
    seconds: float,
    *,
    budget: Budget | None = None,
    front_end: FrontEnd | None = None,
) -> Diagnosis:
    """Check a case. After a mismatch, `seconds` bounds the search, and 0 skips the shrinking.

    `budget` bounds everything. If it ends before a mismatch shows, `OutOfTimeError` is raised.
    """
    budget = budget or Budget()
    compiler.device.require_hardware()
    listener, fault = budget.listener, None
    listener.approximations.clear()
    if any(map(foreign_op, all_nodes(case.graph))):
        listener.stage("Checking the ops of plugins")
        fault = op_fault(case, tolerance, budget)
    if not fault:
        listener.stage("Evaluating the reference")
        case.adopt_reference(within(budget, lambda _: case.reference))
        if front_end and (how := front_end.mismatch(case, tolerance, budget)):
            listener.mismatch(how)
            finding = Finding(front_end.title, front_end.blame(how), case, in_front_end=True)
            return Diagnosis(finding, ())
        fault = _first_fault(case, compiler, tolerance, budget)
    approximations = tuple(listener.approximations)  # the search measures them again, on parts
    if not fault:
        return Diagnosis(None, approximations)
    listener.mismatch(fault.message)
    search = _Investigation(case, fault, compiler, tolerance)
    finding = search.run(budget.at_most(seconds or SEARCH_SECONDS), shrinks=seconds > 0)
    return Diagnosis(finding, approximations)


def _first_fault(case: Case, compiler: Compiler, tolerance: float, budget: Budget) -> Fault | None:
    """The check of each pass evaluates the graph many times, so it comes last where it can."""
    all_passes = "Running the graph passes", final_graph_fault
    device = "Comparing the device with the reference", device_fault
    each_pass = "Checking each graph pass", graph_fault
    stages = (
        [each_pass, device] if _approximates_graphs(compiler) else [all_passes, device, each_pass]
    )
    for stage, trial in stages:
        budget.listener.stage(stage)
        if fault := trial(case, compiler, tolerance, budget):
            return fault
    return None


def _approximates_graphs(compiler: Compiler) -> bool:
    return any(map(is_approximate, compiler.runner.passes(GraphPass)))


@attrs.define
class _Investigation:
    """What is known of a fault so far. Every stage improves on it, and any may be cut off."""

    case: Case
    fault: Fault
    compiler: Compiler
    tolerance: float
    suspect: str | None = None
    """The step that is blamed for a fault that does not name its own culprit."""
    group: Case | None = None
    seeded: frozenset[int] = frozenset()
    doubt: str | None = None
    """What there was no time to find out."""

    def run(self, budget: Budget, *, shrinks: bool) -> Finding:
        if not self.fault.culprit:
            self._blame(budget)
        if shrinks:
            with contextlib.suppress(OutOfTimeError):
                self._shrink(budget.share(_SHRINKING_SHARE))
            with contextlib.suppress(OutOfTimeError):
                self._seed(budget.share(0.5))
        if not (self.fault.culprit or self.fault.in_graph_passes or self.doubt):
            self._try_backend(budget)
        return self._finding()

    def _blame(self, budget: Budget) -> None:
        budget.listener.stage("Looking for the culprit")
        try:
            if self.fault.in_graph_passes:
                found = graph_fault(self.case, self.compiler, self.tolerance, budget)
                self.fault = found or self.fault
            else:
                for suspect in Search(self.compiler, self.tolerance, budget).suspects(self.case):
                    self.suspect, self.group = suspect.who, suspect.group
        except OutOfTimeError:
            self.doubt = "the culprit was found"
            if self.suspect:
                self.doubt = "the later passes and the backend were ruled out"

    def _recurs(self, case: Case, budget: Budget) -> Fault | None:
        def trial(case: Case) -> Fault | None:
            arguments = case, self.compiler, self.tolerance, budget
            if self.fault.in_graph_passes:
                return graph_fault(*arguments)
            # On other data an approximation may be refused, and a reproducer would stop at that.
            earlier = graph_fault(*arguments) if _approximates_graphs(self.compiler) else None
            return earlier or device_fault(*arguments)

        return recurrence(self.fault, trial, case)

    def _shrink(self, budget: Budget) -> None:
        def trial(smaller: Case) -> Fault | None:
            budget.listener.stage(f"Shrinking from {self.case.ops} ops to {smaller.ops}")
            if found := self._recurs(smaller, budget):
                self.case, self.fault = smaller, found
            return found

        if self.group and self.group.ops < self.case.ops:
            trial(self.group)
        shrink(self.case, self.fault, trial, budget.remaining)

    def _seed(self, budget: Budget) -> None:
        """Random floats make a reproducer short, and keep the user's data out of it."""
        budget.listener.stage("Trying random inputs")
        budget.check()
        given = self.case.arrays
        floats = frozenset(k for k, array in enumerate(given) if DType.of(array.dtype).kind == "f")
        arrays = (seeded_array(k, a) if k in floats else a for k, a in enumerate(given))
        impersonal = attrs.evolve(self.case, arrays=tuple(arrays))
        if found := self._recurs(impersonal, budget):
            self.case, self.fault, self.seeded = impersonal, found, floats

    def _try_backend(self, budget: Budget) -> None:
        budget.listener.stage(f"Suspecting {self.suspect}; ruling out the backend")
        backend = title("backend", self.compiler.backend)
        try:
            if backend_is_at_fault(self.case, self.compiler, self.tolerance, budget):
                self.suspect = backend
        except OutOfTimeError:
            self.doubt = f"{backend} was ruled out"

    def _finding(self) -> Finding:
        who, message = self.fault.culprit, self.fault.message
        if not who:
            unnamed = (
                "a graph pass" if self.fault.in_graph_passes else "a step after the graph passes"
            )
            who = self.suspect or unnamed
            message = f"{who} is {'probably ' if self.doubt else ''}at fault: {message}"
        if self.doubt:
            message += f"\nThe time ran out before {self.doubt}."
        tuning = None if self.fault.in_graph_passes else self.compiler.runner.tuning
        winners = _winners(self.case, self.compiler.runner, tuning) if tuning else ()
        if tuning and (names := [describe(w.candidate) for w in winners if w.candidate]):
            message += f"\nThe tuning file {tuning.origin} has winners for it: {'; '.join(names)}"
        return Finding(who, message, self.case, self.seeded, winners, timed_out=bool(self.doubt))


def _winners(case: Case, runner: Runner, tuning: Tuning) -> tuple[Winner, ...]:
    try:
        graph = after_graph_passes(case, runner).graph
    except TreadleError:  # the fault comes before any group is scheduled
        return ()
    bodies = (body_of(node) for node in all_nodes(graph) if not isinstance(node, Constant))
    found = {id(winner): winner for body in bodies for winner in tuning.of(body, runner.traits)}
    return tuple(found.values())
