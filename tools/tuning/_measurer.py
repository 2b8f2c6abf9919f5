"""One group on a device: build a candidate, check it, and time it beside the first guess."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from treadle import InputError
from treadle.diagnosis._approximations import GroupwiseCheck, added_error
from treadle.diagnosis._case import Case
from treadle.diagnosis._passes import with_passes
from treadle.diagnosis._rounding import mismatch
from treadle.ir import Array, Fused, Graph, fixed_values
from treadle.pipeline import GraphPass
from treadle.pipeline._compare import TOLERANCE, difference, relative_error
from treadle.pipeline._runner import is_approximate
from treadle.pipeline._winners import Identity, Tuning, Winner, device_title, group_hash, signature
from treadle.runtime._compiling._compiler import Compiler
from treadle.runtime._compiling._progress import Progress
from treadle.runtime._running._executable import Executable
from treadle.runtime._running._loaded import Loaded
from treadle.runtime._running._timing import Stopwatch
from treadle.schedule import Group
from treadle.tuning._inputs import made_up
from treadle.tuning._jobs import Obstacle, Status, Trial
from treadle.tuning._paired_timing import compare_times

_COLD_BYTES = 64 << 20  # more than most last-level caches hold
_MOST_COPIES = 64
_ERROR_GROWTH = 2  # times the first guess's error, which an approximate candidate may have


class _Poisoning(Stopwatch):
    """Fresh memory may still hold an earlier run's results, which would hide a missing store."""

    poison = 0

    def allocate(self, nbytes: int) -> Any:
        memory = super().allocate(nbytes)
        if isinstance(memory, np.ndarray):
            memory.view(np.uint8).fill(self.poison)
        return memory

    def mirror(self, array: Array, *, filled: bool) -> Any:
        if not filled:
            array.reshape(-1).view(np.uint8).fill(self.poison)
        return super().mirror(array, filled=True)


class Measurer:
    def __init__(self, compiler: Compiler, graph: Graph, weight_bytes: int) -> None:
        passes = [e for e in compiler.runner.pipeline.passes if not isinstance(e.item, GraphPass)]
        self._compiler = with_passes(compiler, passes)
        self._graph, self._weight_bytes = graph, weight_bytes
        whole = Fused(attrs.evolve(graph, sizes=()), graph.inputs)
        self._fused = attrs.evolve(graph, outputs=whole.outputs)
        self._first_guess = self._load(self._compiler)
        self._by_reference = False

    def choose_inputs(
        self, sizes: tuple[int, ...], arrays: tuple[Array, ...] | None
    ) -> Obstacle | float:
        """Settle on inputs, and give the seconds that the first guess takes on them."""
        known, best = dict(zip(self._graph.sizes, sizes, strict=True)), -1.0
        for inputs in made_up(self._graph, known) if arrays is None else [arrays]:
            case = Case(self._graph, inputs, sizes)
            try:
                outputs = self._run(self._first_guess, case, 0)
            except InputError:
                continue
            if (finite := min(map(_finite_share, outputs))) > best:
                best, self._case, self._outputs = finite, case, outputs
            if finite == 1:
                break
        if best < 0 or (best == 0 and arrays is None):
            return Obstacle("no inputs were found that it can take", needs_arrays=arrays is None)
        return self._timer(self._first_guess, [self._case])()

    def consult_reference(self) -> Obstacle | None:
        """Until this has returned, candidates are checked against the first guess."""
        with np.errstate(all="ignore"):
            how = mismatch(self._case, self._outputs, TOLERANCE)
            if how and self._groupwise(self._compiler).is_needed:
                _, how = added_error(self._case, self._case.expected, self._outputs, TOLERANCE)
        if how:
            return Obstacle(f"its first guess disagrees with the reference: {how}")
        self._by_reference = True
        return None

    def measure(self, candidate: Identity) -> Trial:
        compiler = self._choosing(candidate)
        loaded = self._load(compiler)
        if _kernels_and_launches(loaded) == _kernels_and_launches(self._first_guess):
            return Trial(candidate, "no gain", "it has the kernels of the first guess", 1.0, 1.0)
        oracle = "reference" if self._by_reference else "first guess"
        if how := self._fault(compiler, loaded):
            return Trial(candidate, "wrong", how, checked_against=oracle)
        # Of many candidates, one is lucky. So it must win again, in other memory, and that counts.
        for _ in range(2):
            cases = self._copies()
            result = compare_times(
                self._timer(self._first_guess, cases), self._timer(loaded, cases)
            )
            if not result.is_faster:
                status: Status = "undecided" if result.is_undecided else "no gain"
                return Trial(candidate, status, "", result.ratio, result.bound, oracle)
        return Trial(candidate, "faster", "", result.ratio, result.bound, oracle)

    def _choosing(self, candidate: Identity) -> Compiler:
        """A candidate takes the same way through the compiler as it will when it is stored."""
        graph, runner = self._graph, self._compiler.runner
        first = runner.first_scheduler(Group(graph, fixed_values(graph))).qualified
        device = device_title("", runner.traits)
        winner = Winner(device, group_hash(graph), signature(graph), first, candidate, 1, "")
        return self._compiler.but(tuning=Tuning("", "", (winner,), strict=True))

    def _load(self, compiler: Compiler) -> Loaded:
        program, kernels = compiler._generate(self._fused, Progress())
        functions = kernels if compiler.device.runs_ir else compiler._build(program, Progress())
        return Loaded(program, functions, compiler.device, compiler.threads)

    def _run(self, loaded: Loaded, case: Case, poison: int) -> list[Array]:
        device, request = _Poisoning(loaded.device), case.request()
        device.poison = poison
        run = Executable(attrs.evolve(loaded, device=device), request.weights)
        return run(request.arguments, request.sizes)

    def _fault(self, compiler: Compiler, loaded: Loaded) -> str | None:
        try:
            outputs, again = (self._run(loaded, self._case, poison) for poison in (0xFF, 0))
        except InputError as error:
            return f"{error}, though none is"
        if any(a.tobytes() != b.tobytes() for a, b in zip(outputs, again, strict=True)):
            return "two runs differ: it races, or leaves some of its memory unwritten"
        with np.errstate(all="ignore"):
            if self._by_reference:
                how = mismatch(self._case, outputs, TOLERANCE)
            else:
                how = difference(self._exact, outputs)
            if not (how and (check := self._groupwise(compiler)).is_needed):
                return how
            exact = self._case.expected if self._by_reference else self._exact
            own, first = (max(map(relative_error, exact, o)) for o in (outputs, self._outputs))
            if own > max(TOLERANCE, _ERROR_GROWTH * first):
                return f"its relative error is {own:.2g}, and the first guess's is {first:.2g}"
            fault = check.fault(outputs) if self._by_reference else None
            return fault.message if fault else None

    def _groupwise(self, compiler: Compiler) -> GroupwiseCheck:
        return GroupwiseCheck(attrs.evolve(self._case, graph=self._fused), compiler, TOLERANCE)

    @functools.cached_property
    def _exact(self) -> list[Array]:
        """The outputs of the first guess of the pipeline without its approximate steps."""
        if not self._groupwise(self._compiler).is_needed:
            return self._outputs
        pipeline = self._compiler.runner.pipeline
        passes, schedulers = (
            tuple(entry for entry in entries if not is_approximate(entry))
            for entries in (pipeline.passes, pipeline.schedulers)
        )
        exact = attrs.evolve(pipeline, passes=passes, schedulers=schedulers)
        return self._run(self._load(self._compiler.but(pipeline=exact)), self._case, 0)

    def _copies(self) -> list[Case]:
        """Cases to take in turn. In a large model, a group's weights never wait in the cache."""
        case = self._case
        fixed = case.request().weights.arrays
        own = sum(array.nbytes for _, array in fixed.values())
        count = min(min(self._weight_bytes, _COLD_BYTES) // own, _MOST_COPIES) if own else 1

        def copy() -> Case:
            arrays = (a.copy() if k in fixed else a for k, a in enumerate(case.arrays))
            return attrs.evolve(case, arrays=tuple(arrays))

        return [case, *(copy() for _ in range(count - 1))]

    def _timer(self, loaded: Loaded, cases: Sequence[Case]) -> Callable[[], float]:
        """A function that times one run: its launches, with no upload and no packing of weights."""
        watch, requests = Stopwatch(loaded.device), [case.request() for case in cases]
        watched = attrs.evolve(loaded, device=watch)
        turns = itertools.cycle([(Executable(watched, r.weights), r) for r in requests])

        def timer() -> float:
            run, request = next(turns)
            watch.laps.clear()
            run(request.arguments, request.sizes)
            return sum(watch.laps)

        for _ in cases:
            timer()
        return timer


def _kernels_and_launches(loaded: Loaded) -> object:
    plan = loaded.program.plan
    return [code.digest for code in loaded.program.kernels], plan.prepare, plan.run


def _finite_share(array: Array) -> float:
    return float(np.isfinite(array).mean()) if array.size else 1.0
