"""One group on a device: build a candidate, check its results, and race it with the first guess."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from treadle._errors import InputError
from treadle.diagnosis._case import Case
from treadle.diagnosis._rounding import mismatch
from treadle.ir import Array, Fused, Graph, fixed_values
from treadle.pipeline._compare import TOLERANCE, difference
from treadle.pipeline._winners import Identity, Tuning, Winner, device_title, group_hash, signature
from treadle.runtime._compiling._compiler import Compiler
from treadle.runtime._compiling._progress import Progress
from treadle.runtime._running._executable import Executable
from treadle.runtime._running._loaded import Loaded
from treadle.runtime._running._timing import _Stopwatch
from treadle.schedule import Group
from treadle.tuning._inputs import made_up
from treadle.tuning._jobs import Obstacle, Status, Trial
from treadle.tuning._race import race

_COLD_BYTES = 64 << 20  # more than most last-level caches hold
_MOST_COPIES = 64


class _Poisoning(_Stopwatch):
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


class Subject:
    def __init__(self, compiler: Compiler, graph: Graph, weight_bytes: int) -> None:
        self._compiler, self._graph, self._weight_bytes = compiler, graph, weight_bytes
        self._default = self._load(None)
        self._by_reference = False

    def feed(self, sizes: tuple[int, ...], arrays: tuple[Array, ...] | None) -> Obstacle | float:
        """Settle on inputs, and give the seconds that the first guess takes on them."""
        known, best = dict(zip(self._graph.sizes, sizes, strict=True)), -1.0
        for inputs in made_up(self._graph, known) if arrays is None else [arrays]:
            case = Case(self._graph, inputs, sizes)
            try:
                outputs = self._run(self._default, case, 0)
            except InputError:
                continue
            if (finite := min(map(_finite_share, outputs))) > best:
                best, self._case, self._outputs = finite, case, outputs
            if finite == 1:
                break
        if best < 0 or (best == 0 and arrays is None):
            return Obstacle("no inputs were found that it can take", needs_arrays=arrays is None)
        return self._timer(self._default, [self._case])()

    def consult_reference(self) -> Obstacle | None:
        """Until this has returned, candidates are checked against the first guess."""
        with np.errstate(all="ignore"):
            if how := mismatch(self._case, self._outputs, TOLERANCE):
                return Obstacle(f"its first guess disagrees with the reference: {how}")
        self._by_reference = True
        return None

    def judge(self, candidate: Identity) -> Trial:
        loaded = self._load(candidate)
        if _shape_of(loaded) == _shape_of(self._default):
            return Trial(candidate, "no gain", "it has the kernels of the first guess", 1.0, 1.0)
        oracle = "reference" if self._by_reference else "first guess"
        if how := self._fault(loaded):
            return Trial(candidate, "wrong", how, checked_against=oracle)
        # Of many candidates, one is lucky. So it must win again, in other memory, and that counts.
        for _ in range(2):
            cases = self._copies()
            result = race(self._timer(self._default, cases), self._timer(loaded, cases))
            if not result.is_faster:
                status: Status = "undecided" if result.is_undecided else "no gain"
                return Trial(candidate, status, "", result.ratio, result.bound, oracle)
        return Trial(candidate, "faster", "", result.ratio, result.bound, oracle)

    def _load(self, candidate: Identity | None) -> Loaded:
        """A candidate takes the same way through the compiler as it will when it is stored."""
        graph, compiler = self._graph, self._compiler
        if candidate:
            first = compiler.runner.first_scheduler(Group(graph, fixed_values(graph))).qualified
            device = device_title("", compiler.runner.traits)
            winner = Winner(device, group_hash(graph), signature(graph), first, candidate, 1, "")
            compiler = compiler.but(tuning=Tuning("", "", (winner,), strict=True))
        whole = Fused(attrs.evolve(graph, sizes=()), graph.inputs)
        program, kernels = compiler._generate(
            attrs.evolve(graph, outputs=whole.outputs), Progress()
        )
        functions = kernels if compiler.device.runs_ir else compiler._build(program, Progress())
        return Loaded(program, functions, compiler.device, compiler.threads)

    def _run(self, loaded: Loaded, case: Case, poison: int) -> list[Array]:
        device, request = _Poisoning(loaded.device), case.request()
        device.poison = poison
        run = Executable(attrs.evolve(loaded, device=device), request.weights)
        return run(request.arguments, request.sizes)

    def _fault(self, loaded: Loaded) -> str | None:
        try:
            outputs, again = (self._run(loaded, self._case, poison) for poison in (0xFF, 0))
        except InputError as error:
            return f"{error}, though none is"
        if any(a.tobytes() != b.tobytes() for a, b in zip(outputs, again, strict=True)):
            return "two runs differ: it races, or leaves some of its memory unwritten"
        if self._by_reference:
            with np.errstate(all="ignore"):
                return mismatch(self._case, outputs, TOLERANCE)
        return difference(self._outputs, outputs)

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
        watch, requests = _Stopwatch(loaded.device), [case.request() for case in cases]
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


def _shape_of(loaded: Loaded) -> object:
    plan = loaded.program.plan
    return [code.digest for code in loaded.program.kernels], plan.prepare, plan.run


def _finite_share(array: Array) -> float:
    return float(np.isfinite(array).mean()) if array.size else 1.0
