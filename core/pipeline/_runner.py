"""Run passes and schedulers, check what they return, and name the one at fault."""

import contextlib
import logging
import operator
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from treadle._errors import (
    InputError,
    IRError,
    PipelineError,
    RaceError,
    ScheduleError,
    TreadleError,
    UnsupportedError,
)
from treadle.ir import Array, Graph, Kernel, Node, Plan, Traits, Value
from treadle.ir._verify import verify_graph, verify_kernel, verify_sizes
from treadle.pipeline._bodies import run_on_all_bodies
from treadle.pipeline._checks import check_coverage, check_limits, check_plan, check_types
from treadle.pipeline._compare import difference, excess, relative_error
from treadle.pipeline._config import Pipeline
from treadle.pipeline._extensions import (
    Candidate,
    Choice,
    Context,
    GraphPass,
    KernelPass,
    Note,
    PlanPass,
    Scheduler,
)
from treadle.pipeline._races._checker import find_race
from treadle.pipeline._registry import Entry, digest
from treadle.pipeline._weight_reader import WeightReader
from treadle.pipeline._winners import Identity, Tuning, describe, offers
from treadle.schedule import Group, Schedule, Step

_log = logging.getLogger("treadle")


def title(kind: str, entry: Entry) -> str:
    """How an error names a pass, a scheduler or a backend."""
    return f"{kind} {entry.name!r} from {entry.owner}"


def culprit_of(error: BaseException) -> str | None:
    """The title of the step that an error blames, if it blames one."""
    return error._culprit if isinstance(error, TreadleError) else None


def is_approximate(entry: Entry) -> bool:
    """Only True counts, since a pass may have an option of that name, as ONNX's GELU has."""
    return getattr(entry.item, "approximate", False) is True


def _is_foreign(entry: Entry) -> bool:
    return entry.owner != "treadle"


@contextlib.contextmanager
def blaming(kind: str, entry: Entry, *spared: type[Exception]) -> Iterator[None]:
    """Name the entry in whatever it raises, unless that is spared or already has a culprit."""
    try:
        yield
    except spared:
        raise
    except (Exception, SystemExit) as error:
        refuses = isinstance(error, InputError | UnsupportedError)
        if culprit_of(error) or (refuses and not _is_foreign(entry)):
            raise
        who = title(kind, entry)
        if isinstance(error, UnsupportedError):
            raise UnsupportedError(f"{who}: {error}") from error
        raise entry.failure(who, error) from error


@attrs.frozen
class Event:
    """One run of a pass, from IR to IR, or of a scheduler, from a group to its kernels."""

    entry: Entry
    before: Any
    after: Any
    seconds: float
    candidate: object = None
    """What the scheduler built: a schedule, or the kernels themselves."""
    notes: tuple[Note, ...] = ()
    tuned: str | None = None
    """Which stored winner that is, if it is not the first guess."""

    @property
    def is_change(self) -> bool:
        """Whether the step did anything. A scheduler always does."""
        if isinstance(self.before, Group):
            return True
        return self.after is not self.before and digest(self.after) != digest(self.before)


def _unheard(*_: object) -> None:
    pass


@attrs.frozen
class _BlamingContext(Context):
    """A scheduler that fails while a pass consults it is at fault, and not that pass."""

    entries: tuple[Entry, ...]

    def scheduler_for(self, group: Group) -> Scheduler | None:
        for entry in self.entries:
            with blaming("scheduler", entry):
                if entry.item.refusal(group, self.traits) is None:
                    return entry.item  # type: ignore[no-any-return]
        return None


@attrs.frozen
class Runner:
    """A pipeline on one device. `observe` hears of each step once its result has been checked."""

    pipeline: Pipeline
    traits: Traits
    observe: Callable[[Event], None] = _unheard
    placed: Callable[[Node, Group, list[int]], None] = _unheard
    """Hears of each node that is launched, with its group and the numbers of its kernels."""
    tuning: Tuning | None = None

    @property
    def context(self) -> Context:
        entries = self.pipeline.schedulers
        return _BlamingContext(self.traits, tuple(entry.item for entry in entries), entries)

    def passes(self, level: type) -> list[Entry]:
        return [entry for entry in self.pipeline.passes if isinstance(entry.item, level)]

    def run_pass(self, entry: Entry, before: Any, weights: WeightReader | None = None) -> Any:
        """One pass of any level, on IR of that level. A graph pass may read `weights`."""
        notes: list[Note] = []
        context = attrs.evolve(self.context, notes=None if self.observe is _unheard else notes)
        with blaming("pass", entry):
            unchanged = digest(before) if _is_foreign(entry) else None
            start = time.perf_counter()
            after: object
            if isinstance(before, Graph):
                read = (weights or WeightReader()).read
                after = run_on_all_bodies(entry.item, before, context, read)
            elif isinstance(before, Plan):
                after = _run_on_plan(entry.item, before, context)
            else:
                after = entry.item.run(before, context)
            seconds = time.perf_counter() - start
            _check_result(before, after)
            if unchanged:
                digest(after)  # or a later step would fail on what this one brought in
                if digest(before) != unchanged:
                    raise IRError("it changed its input; a pass must return new IR")
        self.observe(Event(entry, before, after, seconds, notes=tuple(notes)))
        return after

    def run_graph(
        self,
        graph: Graph,
        evaluate: Callable[[Graph], Sequence[Array]],
        weights: WeightReader | None = None,
    ) -> Graph:
        """`evaluate` runs a graph on the arguments of the call, for pipelines that compare."""
        verify_graph(graph)
        verify_sizes(graph)
        expected = evaluate(graph) if self.pipeline.compare else None
        for entry in self.passes(GraphPass):
            graph = self.run_pass(entry, graph, weights)
            if expected is not None:
                with blaming("pass", entry):
                    expected = _compare(entry, expected, evaluate(graph))
        return graph

    def run_group(
        self, group: Group, first_number: int, steps: Sequence[Step] | None
    ) -> tuple[list[Kernel], Mapping[Value, Value]]:
        """The finished and checked kernels of a group, by a user's steps or by a scheduler.

        It also gives the answer of `Scheduler.inherits`.
        """
        if steps is None:
            event = self._schedule(group)
            origin, kernels = title("scheduler", event.entry), event.after
            inherited = event.entry.item.inherits(group)
        else:
            origin, kernels = "the schedule", Schedule(group).apply(*steps).lower(self.traits)
            inherited = {}
        return [self.finish(k, origin, n) for n, k in enumerate(kernels, first_number)], inherited

    def first_scheduler(self, group: Group) -> Entry:
        refusals = []
        for entry in self.pipeline.schedulers:
            with blaming("scheduler", entry):
                if (refusal := entry.item.refusal(group, self.traits)) is None:
                    return entry
            refusals.append(f"\n  {entry.name}: {refusal}")
        names = ", ".join(dict.fromkeys(node.name for node in group.graph.nodes)) or "a copy"
        raise PipelineError(f"no scheduler of the pipeline accepts {names}:{''.join(refusals)}")

    def chosen_scheduler(self, group: Group) -> Entry:
        """The scheduler of the group's stored winner, or else the first that accepts it."""
        first = self.first_scheduler(group)
        tuned = self._tuned(group, first)
        return tuned.entry if tuned else first

    def _schedule(self, group: Group) -> Event:
        entry = self.first_scheduler(group)
        event = self._tuned(group, entry) or self._lower(
            entry, group, lambda: next(iter(entry.item.candidates(group, self.traits)), None)
        )
        self.observe(event)
        return event

    def _lower(self, entry: Entry, group: Group, take: Callable[[], Candidate | None]) -> Event:
        with blaming("scheduler", entry):
            start = time.perf_counter()
            if (offered := take()) is None:
                raise IRError("it accepted a group, and then offered no candidate")
            built = offered.build() if isinstance(offered, Choice) else offered
            kernels = built.lower(self.traits) if isinstance(built, Schedule) else tuple(built)
            seconds = time.perf_counter() - start
            check_coverage(group, kernels, entry.item.inherits(group))
            if _is_foreign(entry):
                digest(kernels)
        return Event(entry, group, kernels, seconds, built)

    def _tuned(self, group: Group, first: Entry) -> Event | None:
        """The group's stored winner, if it has one and that still applies."""
        if not self.tuning or not (winners := self.tuning.of(group.graph, self.traits)):
            return None
        # Pipelines share a file, and what one has removed is no fault in another's winners.
        removed = self.pipeline.removed_schedulers
        winner = max(winners, key=lambda w: (w.replaces == first.qualified, bool(w.candidate)))
        if winner.candidate is None or winner.candidate["scheduler"] in removed:
            return None
        try:
            if winner.replaces != first.qualified and winner.replaces not in removed:
                raise ScheduleError(
                    f"it beat {winner.replaces!r}, and {first.qualified!r} now takes the group"
                )
            event = self._named(group, winner.candidate)
        except TreadleError as error:
            if self.tuning.strict:
                raise
            warnings.warn(
                f"{self.tuning.origin}: the winner for {winner.types}"
                f" ({describe(winner.candidate)}) no longer applies: {error}."
                " The first guess is used; 'treadle tune' replaces the winner.",
                stacklevel=1,
            )
            return None
        return attrs.evolve(event, tuned=describe(winner.candidate))

    def _named(self, group: Group, identity: Identity) -> Event:
        """Only what a scheduler offers is ever built, so a file cannot ask for a wrong kernel."""
        name = identity["scheduler"]
        entries = [entry for entry in self.pipeline.schedulers if entry.qualified == name]
        for entry in entries:
            with blaming("scheduler", entry):
                accepts = entry.item.refusal(group, self.traits) is None
                offered = offers(entry, group, self.traits) if accepts else ()
                found = next((one for known, one in offered if known == identity), None)
            if found is not None:
                break
        else:
            raise ScheduleError(
                f"{name!r} does not offer it" if entries else f"the pipeline lacks {name!r}"
            )
        return self._lower(entry, group, lambda: found)

    def finish(self, kernel: Kernel, origin: str, number: int) -> Kernel:
        """The kernel after its passes, if it is then well formed and free of races."""
        history, place = [(origin, kernel)], f"kernel {number} ({kernel.label})"
        try:
            for entry in self.passes(KernelPass):
                history.append((title("pass", entry), kernel := self.run_pass(entry, kernel)))
        except TreadleError:
            _refuse_flaws(history, place)  # a pass may choke on what an earlier one has broken
            raise
        _refuse_flaws(history, place)
        if race := find_race(kernel):
            culprit = self._racer(history)
            message = f"race on {race.subject} in {place}, brought in by {culprit}\n  {race.detail}"
            if race.fixable and all(entry.name != "barriers" for entry in self.pipeline.passes):
                message += "\n  The pipeline lacks the 'barriers' pass."
            raise RaceError(message)._by(culprit)
        check_types(kernel, self.traits, place)
        check_limits(kernel, self.traits, place)
        return kernel

    def _racer(self, history: list[tuple[str, Kernel]]) -> str:
        """Who brought a race in. Nobody is to blame for a barrier that was still to be inserted."""
        for count, entry in enumerate(self.passes(KernelPass), 1):
            if entry.name == "barriers":
                history = [
                    (who, k if _flaw(k) else entry.item.run(k, self.context))
                    for who, k in history[:count]
                ] + history[count:]
        return _culprit(history, lambda kernel: not _flaw(kernel) and find_race(kernel))

    def run_plan(self, plan: Plan) -> Plan:
        for entry in self.passes(PlanPass):
            plan = self.run_pass(entry, plan)
        return plan


def _compare(entry: Entry, expected: Sequence[Array], actual: Sequence[Array]) -> Sequence[Array]:
    """Check the outputs after a graph pass, and return those that the next pass must keep."""
    if not is_approximate(entry):
        if how := difference(expected, actual):
            raise IRError(f"it changed a value: {how}")
        return expected
    for position, (want, got) in enumerate(zip(expected, actual, strict=True)):
        if how := excess(position, want, got):
            raise IRError(f"it is too far off for an approximation: {how}")
    error = max(map(relative_error, expected, actual), default=0)
    _log.info("%s adds a relative error of %.2g", title("pass", entry), error)
    return actual


def _check_result(before: object, after: object) -> None:
    match before, after:
        case Graph(), Graph():
            verify_graph(after)
        case Kernel(parameters), _:
            if not isinstance(after, Kernel) or after.parameters != parameters:
                raise IRError("it must return a kernel with the same parameters")
        case _, Plan():
            check_plan(after)
        case _:
            raise IRError("it must return a plan")


def _run_on_plan(item: PlanPass, plan: Plan, context: Context) -> Plan:
    if item.handles_control or plan.is_straight:
        return item.run(plan, context)
    flat = attrs.evolve(plan, run=plan.launches)
    after = item.run(flat, context)
    fields = operator.attrgetter("sizes", "slots", "inputs", "outputs", "prepare", "run")
    if isinstance(after, Plan) and fields(after) != fields(flat):
        raise UnsupportedError(
            "it changed a plan that has loops, branches or run-time sizes, without seeing them."
            " Teach it every PlanStep and set handles_control = True, or remove it."
        )
    return plan if isinstance(after, Plan) else after


def _flaw(kernel: Kernel) -> str | None:
    try:
        verify_kernel(kernel)
    except IRError as error:
        return str(error)
    return None


def _refuse_flaws(history: list[tuple[str, Kernel]], place: str) -> None:
    if flaw := _flaw(history[-1][1]):
        culprit = _culprit(history, _flaw)
        raise IRError(f"{place} is malformed after {culprit}: {flaw}")._by(culprit)


def _culprit(history: list[tuple[str, Kernel]], is_faulty: Callable[[Kernel], object]) -> str:
    """Who made the kernel faulty for good."""
    first = len(history) - 1
    while first and is_faulty(history[first - 1][1]):
        first -= 1
    return history[first][0]
