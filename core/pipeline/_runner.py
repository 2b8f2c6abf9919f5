"""Run passes and schedulers, check what they return, and name the one at fault."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np

from treadle._errors import InputError, IRError, PipelineError, RaceError, UnsupportedError
from treadle.ir import (
    Array,
    DeviceClass,
    DType,
    Graph,
    Kernel,
    Mma,
    Plan,
    Space,
    Traits,
    expressions,
    statements,
    verify_graph,
    verify_kernel,
    written_buffers,
)
from treadle.pipeline._config import Pipeline
from treadle.pipeline._extensions import Context, GraphPass, KernelPass, PlanPass
from treadle.pipeline._races import find_race
from treadle.pipeline._registry import Entry
from treadle.schedule import Group, Schedule, Step

_COMPARE_TOLERANCE = 1e-4  # relative L2: passes may reorder sums


@contextlib.contextmanager
def _blaming(kind: str, entry: Entry) -> Iterator[None]:
    try:
        yield
    except (InputError, UnsupportedError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise PipelineError(f"{kind} {entry.name!r} from {entry.owner} failed: {cause}") from error


@attrs.frozen
class Runner:
    """A pipeline on one device."""

    pipeline: Pipeline
    traits: Traits

    @property
    def context(self) -> Context:
        return Context(self.traits, tuple(entry.item for entry in self.pipeline.schedulers))

    def _passes(self, level: type) -> list[Entry]:
        return [entry for entry in self.pipeline.passes if isinstance(entry.item, level)]

    def run_graph(self, graph: Graph, evaluate: Callable[[Graph], Sequence[Array]]) -> Graph:
        """`evaluate` runs a graph on the arguments of the call, for pipelines that compare."""
        verify_graph(graph)
        expected = evaluate(graph) if self.pipeline.compare else None
        for entry in self._passes(GraphPass):
            with _blaming("pass", entry):
                result = entry.item.run(graph, self.context)
                if not isinstance(result, Graph) or _interface(result) != _interface(graph):
                    raise IRError("it must return a graph with the same input and output types")
                verify_graph(graph := result)
                if expected is not None:
                    _compare(expected, evaluate(graph))
        return graph

    def run_group(
        self, group: Group, first_number: int, steps: Sequence[Step] | None
    ) -> list[Kernel]:
        """The finished and checked kernels of a group, by a user's steps or by a scheduler."""
        if steps is None:
            origin, kernels = self._schedule(group)
        else:
            origin, kernels = "the schedule", Schedule(group).apply(*steps).lower(self.traits)
        return [self.finish(k, origin, n) for n, k in enumerate(kernels, first_number)]

    def _schedule(self, group: Group) -> tuple[str, Sequence[Kernel]]:
        refusals = []
        for entry in self.pipeline.schedulers:
            with _blaming("scheduler", entry):
                if (refusal := entry.item.refusal(group, self.traits)) is not None:
                    refusals.append(f"\n  {entry.name}: {refusal}")
                    continue
                best = next(iter(entry.item.candidates(group, self.traits)))
                kernels = best.lower(self.traits) if isinstance(best, Schedule) else tuple(best)
                _check_coverage(group, kernels)
            return f"scheduler {entry.name!r}", kernels
        names = ", ".join(dict.fromkeys(node.name for node in group.graph.nodes)) or "a copy"
        raise PipelineError(f"no scheduler of the pipeline accepts {names}:{''.join(refusals)}")

    def finish(self, kernel: Kernel, origin: str, number: int) -> Kernel:
        """The kernel after its passes, if it is then well formed and free of races."""
        history = [(origin, kernel)]
        for entry in self._passes(KernelPass):
            with _blaming("pass", entry):
                result = entry.item.run(kernel, self.context)
                if not isinstance(result, Kernel) or result.parameters != kernel.parameters:
                    raise IRError("it must return a kernel with the same parameters")
            history.append((f"pass {entry.name!r}", kernel := result))
        place = f"kernel {number} ({kernel.label})"
        if flaw := _flaw(kernel):
            raise IRError(f"{place} is malformed after {_culprit(history, _flaw)}: {flaw}")
        if race := find_race(kernel):
            culprit = self._racer(history)
            message = f"race on {race.subject} in {place}, brought in by {culprit}\n  {race.detail}"
            if race.fixable and all(entry.name != "barriers" for entry in self.pipeline.passes):
                message += "\n  The pipeline lacks the 'barriers' pass."
            raise RaceError(message)
        _check_types(kernel, self.traits, place)
        _check_limits(kernel, self.traits, place)
        return kernel

    def _racer(self, history: list[tuple[str, Kernel]]) -> str:
        """Who brought a race in. Nobody is to blame for a barrier that was still to be inserted."""
        for count, entry in enumerate(self._passes(KernelPass), 1):
            if entry.name == "barriers":
                history = [
                    (who, k if _flaw(k) else entry.item.run(k, self.context))
                    for who, k in history[:count]
                ] + history[count:]
        return _culprit(history, lambda kernel: not _flaw(kernel) and find_race(kernel))

    def run_plan(self, plan: Plan) -> Plan:
        for entry in self._passes(PlanPass):
            with _blaming("pass", entry):
                plan = entry.item.run(plan, self.context)
                _check_plan(plan)
        return plan


def _interface(graph: Graph) -> object:
    return [v.type for v in graph.inputs], [v.type for v in graph.outputs], graph.sizes


def _flaw(kernel: Kernel) -> str | None:
    try:
        verify_kernel(kernel)
    except IRError as error:
        return str(error)
    return None


def _culprit(history: list[tuple[str, Kernel]], is_faulty: Callable[[Kernel], object]) -> str:
    """Who made the kernel faulty for good."""
    first = len(history) - 1
    while first and is_faulty(history[first - 1][1]):
        first -= 1
    return history[first][0]


def _compare(expected: Sequence[Array], actual: Sequence[Array]) -> None:
    for position, (want, got) in enumerate(zip(expected, actual, strict=True)):
        dtype, tolerance = DType.of(want.dtype), _COMPARE_TOLERANCE
        if dtype.accumulator is not dtype:  # a reordered sum may round the other way
            tolerance = float(np.spacing(dtype.numpy.type(1)))
        close = np.isfinite(want) & (dtype.kind == "f")
        wide = want[close].astype(np.float64)
        if not np.array_equal(want[~close], got[~close], equal_nan=True) or not (
            np.linalg.norm(wide - got[close]) <= tolerance * np.linalg.norm(wide)
        ):
            raise IRError(f"it changed the value of output {position}")


def _check_coverage(group: Group, kernels: Sequence[Kernel]) -> None:
    written = {buffer for kernel in kernels for buffer in written_buffers(kernel.body)}
    if not written.isdisjoint(group.sources.values()):
        raise IRError("its kernels write to an input")
    if any(buffer not in written and buffer.size != 0 for buffer in group.results.values()):
        raise IRError("its kernels never write one of the outputs")


def _check_types(kernel: Kernel, traits: Traits, place: str) -> None:
    values = [expr for statement in statements(kernel.body) for expr in expressions(statement)]
    used = {b.dtype for b in kernel.parameters + kernel.allocations} | {e.dtype for e in values}
    if lacking := [str(dtype) for dtype in DType if dtype in used and not traits.has(dtype)]:
        raise UnsupportedError(
            f"{place} needs {' and '.join(lacking)}, which the device lacks. Convert to another"
            " type on the host, or choose another device."
        )
    for expr in values:
        if isinstance(expr, Mma) and expr.left.dtype not in traits.mma:
            raise UnsupportedError(
                f"{place} needs mma on {expr.left.dtype}, which the device lacks"
            )


_THREAD_BYTES = 512 << 10  # CUDA's limit
_GROUP_BYTES = 4 << 20  # A CPU keeps the threads of a group on one stack, of 8 MiB.


def _check_limits(kernel: Kernel, traits: Traits, place: str) -> None:
    local, private = (
        sum(b.size * b.dtype.itemsize for b in kernel.allocations if b.space is space)
        for space in (Space.LOCAL, Space.PRIVATE)
    )
    on_gpu = traits.device_class is DeviceClass.GPU
    for what, need, limit in (
        ("threads in a group", kernel.thread_count, traits.max_threads),
        ("bytes of local memory", local, traits.local_bytes),
        ("bytes of private memory in a thread", private * on_gpu, _THREAD_BYTES),
        ("bytes of private memory in a group", private * kernel.thread_count, _GROUP_BYTES),
    ):
        if isinstance(need, int) and need > limit:
            raise UnsupportedError(f"{place} needs {need} {what}; the device allows {limit}")


def _check_plan(plan: Plan) -> None:
    for launch in plan.prepare + plan.run:
        if any(launch.slots.count(slot) != 1 for slot in launch.written):
            raise IRError("a launch writes memory that is also another of its parameters")
