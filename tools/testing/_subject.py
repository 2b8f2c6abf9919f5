"""The pass or scheduler under test: its place in a pipeline, and the programs that it gets."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from treadle import InputError, PipelineError, TreadleError, jit
from treadle.diagnosis._case import Case
from treadle.diagnosis._trials import with_equal_names
from treadle.ir import Traits, Value, format_graph
from treadle.pipeline import Candidate, GraphPass, KernelPass, PlanPass, Scheduler, near_match
from treadle.pipeline._config import UNPACKAGED, Pipeline, PipelineSource, load_pipeline
from treadle.pipeline._extensions import Pass, neighbours
from treadle.pipeline._registry import Entry, registry
from treadle.pipeline._runner import Event, is_approximate, title
from treadle.plugins.numpy._jit import Function
from treadle.runtime._compiling._compiler import Compiler
from treadle.schedule import Group
from treadle.testing._control_flow import random_control_flow
from treadle.testing._graphs import random_graph
from treadle.testing._kernels import random_kernel
from treadle.testing._sample import Sample
from treadle.testing._verify import MiscompileError, make_case

Tested: TypeAlias = Pass | Scheduler | str
Program: TypeAlias = Callable[..., Any] | Sample | None

_MOST_CANDIDATES = 8
_CLOSING = ("fuse", "emulate-shuffles", "barriers", "plan-memory")  # each ends the work of a level


class UntestedError(TreadleError, AssertionError):
    """No program made the subject do anything."""


@attrs.frozen
class Trial:
    """A case, and a compiler whose pipeline holds the subject. `origin` says how to get both."""

    case: Case
    compiler: Compiler
    origin: str
    seed: int | None

    def failure(self, culprit: str, message: str, case: Case) -> MiscompileError:
        error = MiscompileError(
            f"{message}\n\nFound on {self.origin}, and shrunk to:\n{format_graph(case.graph)}"
        )
        error.culprit, error.graph, error.seed = culprit, case.graph, self.seed
        return error


@attrs.frozen
class _Skipping(Scheduler):
    """A scheduler without its first candidates, for groups that have more."""

    inner: Scheduler
    skipped: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    @property
    def approximate(self) -> bool:  # type: ignore[override]
        return self.inner.approximate

    def refusal(self, group: Group, traits: Traits) -> str | None:
        return self.inner.refusal(group, traits)

    def inherits(self, group: Group) -> Mapping[Value, Value]:
        return self.inner.inherits(group)

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        first = list(itertools.islice(self.inner.candidates(group, traits), self.skipped + 1))
        return iter(first[-1:])


class Subject:
    def __init__(
        self,
        tested: Tested,
        backend: str,
        pipeline: PipelineSource | None,
        after: str | None,
        before: str | None,
    ) -> None:
        self.entry = _entry(tested)
        self.kind = "scheduler" if isinstance(self.entry.item, Scheduler) else "pass"
        self.title = title(self.kind, self.entry)
        if (after and before) or (self.kind == "scheduler" and (after or before)):
            raise InputError("a pass takes 'after' or 'before', and a scheduler neither")
        self._compilers = []
        for source in ("default", "gpu-schedules") if pipeline is None else (pipeline,):
            compiler = Compiler(backend, source, None)
            if compiler.device.runs_graphs and not isinstance(self.entry.item, GraphPass):
                raise InputError(f"{backend} runs no kernels, so it cannot test {self.title}")
            placed = _placed(self.entry, compiler.runner.pipeline, after, before)
            suffix = " with GPU schedules" if source == "gpu-schedules" else ""
            self._compilers.append((compiler.but(pipeline=placed, tuning=None), suffix))

    def events(self, case: Case, compiler: Compiler, *, lower: bool) -> list[Event]:
        """What the subject does to a case. Unless `lower`, it may stop after the graph passes."""
        heard: list[Event] = []
        watched = compiler.but(observe=heard.append)
        if lower or not isinstance(self.entry.item, GraphPass):
            watched.lower(case.request())
        else:
            watched.runner.run_graph(case.graph, case.evaluate, case.weights)
        return [e for e in heard if getattr(e.entry.item, "inner", e.entry.item) is self.entry.item]

    def trials(
        self, program: Program, arguments: Sequence[Any], seeds: Iterable[int]
    ) -> Iterator[Trial]:
        """The trials on which the subject changes something or fails. There must be one."""
        tried = acted = 0
        for trial in self._all_trials(program, arguments, seeds):
            tried += 1
            try:
                events = self.events(trial.case, trial.compiler, lower=False)
                others = list(self._other_candidates(trial, events))
                if isinstance(self.entry.item, GraphPass):  # it may act on equal names alone
                    renamed = attrs.evolve(trial.case, graph=with_equal_names(trial.case.graph))
                    events += self.events(renamed, trial.compiler, lower=False)
                acts = any(event.is_change for event in events)
            except TreadleError:  # the test meets it again, and shrinks it
                acts, others = True, []
            if acts:
                acted += 1
                yield from (trial, *others)
        if not acted:
            did = "took no group of" if self.kind == "scheduler" else "changed nothing in"
            what = f"{tried} random programs" if program is None else "the program"
            hint = ", or set 'after' or 'before'" if self.kind == "pass" else ""
            raise UntestedError(
                f"{self.title} {did} {what}, so this test proves nothing. Give a function and"
                f" arguments that it acts on{hint}"
            )

    def _all_trials(
        self, program: Program, arguments: Sequence[Any], seeds: Iterable[int]
    ) -> Iterator[Trial]:
        if program is not None:
            case = _case(program, arguments)
            for compiler, suffix in self._compilers:
                yield Trial(case, compiler, f"the given program{suffix}", None)
            return
        on_kernels = isinstance(self.entry.item, KernelPass | Scheduler)
        for seed in seeds:
            compiler, suffix = self._compilers[seed % len(self._compilers)]
            makers: list[Callable[[int], Sample]] = [random_graph]
            if on_kernels:
                makers.append(random_kernel)
            if seed % 5 == 4 and _suits_control_flow(compiler.runner.pipeline):
                makers.append(random_control_flow)
            for make in makers:
                yield Trial(_case(make(seed)), compiler, f"{make.__name__}({seed}){suffix}", seed)

    def _other_candidates(self, trial: Trial, events: Sequence[Event]) -> Iterator[Trial]:
        """A tuner may choose any of a scheduler's candidates, so each must be right."""
        if self.kind != "scheduler":
            return
        runner, scheduler = trial.compiler.runner, self.entry.item
        offers = (scheduler.candidates(event.before, runner.traits) for event in events)
        counts = (len(list(itertools.islice(offer, _MOST_CANDIDATES))) for offer in offers)
        for skipped in range(1, max(counts, default=0)):
            entries = tuple(
                attrs.evolve(e, item=_Skipping(scheduler, skipped)) if e is self.entry else e
                for e in runner.pipeline.schedulers
            )
            compiler = trial.compiler.but(
                pipeline=attrs.evolve(runner.pipeline, schedulers=entries)
            )
            yield Trial(trial.case, compiler, f"{trial.origin}, candidate {skipped}", trial.seed)


def _suits_control_flow(pipeline: Pipeline) -> bool:
    """Those programs branch on their values, so no step may approximate. Their plans are trees."""
    return not any(
        is_approximate(entry)
        or (isinstance(entry.item, PlanPass) and not entry.item.handles_control)
        for entry in pipeline.passes + pipeline.schedulers
    )


def _case(program: Program, arguments: Sequence[Any] = ()) -> Case:
    if isinstance(program, Sample) and not arguments:
        return make_case(program.graph, program.inputs, program.sizes)
    if not callable(program):
        raise InputError(f"expected a function and its arguments, or a Sample, not {program!r}")
    function = program if isinstance(program, Function) else jit(program)
    return Case.of(function._request(tuple(arguments), {}))


def _entry(tested: Tested) -> Entry:
    """The runner checks a stranger's work more closely, so a built-in is made to look like one."""
    known = [entry for kind in ("pass", "scheduler") for entry in registry().entries[kind]]
    if isinstance(tested, str):
        if any(e.is_called(tested) for e in registry().entries["scheduler"]):
            tested = load_pipeline({"schedulers": [tested]}).schedulers[0].item
        else:
            tested = registry().find("pass", tested).item()
    if not isinstance(tested, Pass | Scheduler):
        hint = "; give an instance, not the class" if isinstance(tested, type) else ""
        raise InputError(f"expected a pass, a scheduler or the name of one, not {tested!r}{hint}")
    owners = (e.owner for e in known if e.item is type(tested) and e.owner != "treadle")
    return Entry(getattr(tested, "name", type(tested).__name__), next(owners, UNPACKAGED), tested)


def _placed(entry: Entry, pipeline: Pipeline, after: str | None, before: str | None) -> Pipeline:
    """A scheduler goes first. A pass goes where it is told, or where the pipeline has one of its
    class, or else just before fusion, barriers or the memory plan if its declared order allows."""
    cls = type(entry.item)
    if isinstance(entry.item, Scheduler):
        rest = (other for other in pipeline.schedulers if type(other.item) is not cls)
        return attrs.evolve(pipeline, schedulers=(entry, *rest))
    passes = [entry if type(other.item) is cls else other for other in pipeline.passes]
    if after or before or not any(other is entry for other in passes):
        passes = [other for other in passes if other is not entry]
        passes.insert(_position(entry, passes, after, before), entry)
    return attrs.evolve(pipeline, passes=tuple(passes))


def _position(entry: Entry, passes: list[Entry], after: str | None, before: str | None) -> int:
    """The runner takes each level's passes by themselves, so only their order matters."""
    level = next(cls for cls in (GraphPass, KernelPass, PlanPass) if isinstance(entry.item, cls))
    peers = {k: other for k, other in enumerate(passes) if isinstance(other.item, level)}
    if not (name := after or before):
        early, late = (neighbours(type(entry.item), side) for side in ("after", "before"))
        follows = [k + 1 for k, other in peers.items() if any(map(other.is_called, early))]
        precedes = [k for k, other in peers.items() if any(map(other.is_called, late + _CLOSING))]
        return max([min(precedes, default=max(peers, default=len(passes)) + 1), *follows])
    if not (found := [k for k, other in peers.items() if other.is_called(name)]):
        hint = near_match(name, [other.name for other in peers.values()])
        raise PipelineError(f"the pipeline has no {level.__name__} named {name!r}. {hint}")
    return found[-1] + 1 if after else found[0]
