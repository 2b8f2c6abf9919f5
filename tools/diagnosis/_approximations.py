"""Check a program whose pipeline has approximate steps, one group at a time.

A fault can be far smaller than the error of an approximation, so the program's outputs cannot show
it. Instead, each group runs by itself, on the values that the groups before it really gave. Its
kernels also run as they are just before and just after each approximate step:

    NumPy  ==  scheduler, vectorize  ~~  fast-exp  ==  unroll, barriers, the backend

Across `==` two results must agree. Across `~~` their distance is the error that the step adds.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from treadle.diagnosis._case import Case
from treadle.diagnosis._passes import after_graph_passes, required_passes, with_passes
from treadle.diagnosis._regions import Sizes, all_nodes
from treadle.diagnosis._results import Approximation, Fault
from treadle.diagnosis._rounding import mismatch
from treadle.ir import Array, Control, For, Fused, Graph, Input, Kernel, Node, Plan, evaluate_index
from treadle.ir._graphs._control import in_order
from treadle.ir._graphs._primitives import sizes_of
from treadle.ir._kernels._children import FIELDS, children
from treadle.pipeline import KernelPass
from treadle.pipeline._compare import APPROXIMATION_LIMIT, excess, relative_error
from treadle.pipeline._planning._planner import body_of, plan_graph
from treadle.pipeline._registry import Entry
from treadle.pipeline._runner import Event, is_approximate, title
from treadle.runtime._compiling._compiler import Compiler, Runnable
from treadle.runtime._selection import select_device
from treadle.schedule import Group

# The interpreter takes about as long to start a statement as to run it for this many threads.
_THREADS_PER_START = 300
_MOST_INTERPRETED = 20_000_000  # statements times threads, which takes a few seconds


def added_error(
    exact: Case, before: Sequence[Array], after: Sequence[Array], tolerance: float
) -> tuple[float, str | None]:
    """The largest relative error of any output, and why it is refused if it is.

    An output that is all rounding noise in `exact` has no meaningful error, and is left out.
    """
    largest = 0.0
    for k, (want, got) in enumerate(zip(before, after, strict=True)):
        if (error := relative_error(want, got)) < APPROXIMATION_LIMIT:
            largest = max(largest, error)
        elif mismatch(exact, [got], tolerance, lambda all_, k=k: [all_[k]], baseline=[want]):  # type: ignore[misc]
            return error, excess(k, want, got)
    return largest, None


def too_inexact(who: str, how: str, *, in_graph_passes: bool = False) -> Fault:
    return Fault(who, f"{who} is too far off for an approximation: {how}", in_graph_passes)


class _FaultError(Exception):
    """Ends the walk over the groups. Its argument is the `Fault`."""


@attrs.define
class _Compiled:
    """What the compiler did to a group."""

    group: Group
    kernel_numbers: list[int]
    approximate_steps: dict[int, Entry]
    """Those that changed it, by how many kernel passes had run by then: 0 for its scheduler."""
    builds: dict[tuple[int, str], Runnable] = attrs.Factory(dict)
    """By the number of kernel passes that have run, and the device."""


class GroupwiseCheck:
    """Compiles a case, and notes where approximate steps act. `fault` then does the check."""

    def __init__(self, case: Case, compiler: Compiler, tolerance: float) -> None:
        self._compiler, self._tolerance = compiler, tolerance
        self._passes = compiler.runner.passes(KernelPass)
        self._groups: dict[Group, _Compiled] = {}
        self._nodes: dict[Node, _Compiled] = {}
        self._origins: list[Node] = []
        self._plan: Plan | None = None
        self._measured: dict[str, Approximation] = {}
        self._events: list[Event] = []
        watched = compiler.but(observe=self._events.append, placed=self._note_group)
        self._case = after_graph_passes(case, watched.runner)
        self.is_needed = any(map(_approximates, self._events))
        """Whether any approximate step changes this program."""
        self._events.clear()
        if not compiler.device.runs_graphs:
            self._plan, self._kernels = plan_graph(
                self._case.graph, watched.runner, lambda *_: None
            )
        self.is_needed |= any(group.approximate_steps for group in self._groups.values())

    @property
    def approximations(self) -> list[Approximation]:
        """The schedulers and kernel passes measured so far, each on its worst group."""
        return list(self._measured.values())

    def fault(self, outputs: list[Array]) -> Fault | None:
        """What is wrong with these outputs of the whole program, or with any group."""
        try:
            chained = self._case.walk(self._check_node, shut=self._nodes)
        except _FaultError as found:
            fault: Fault = found.args[0]
            return fault
        # The plan copies some outputs with kernels of its own, which a pass may approximate too.
        copied = set(self._approximately_copied())
        chained = [outputs[k] if k in copied else want for k, want in enumerate(chained)]
        exact = self._case.unfused()
        if how := mismatch(exact, outputs, self._tolerance, baseline=chained):
            return Fault(None, how)
        if self._measured and (
            how := added_error(exact, exact.expected, outputs, self._tolerance)[1]
        ):
            worst = max(self.approximations, key=lambda measured: measured.error)
            return too_inexact(worst.step, f"by the end of the program, {how}")
        return None

    def _note_group(self, node: Node, group: Group, numbers: list[int]) -> None:
        """The events since the last call are those of this group, unless it repeats another."""
        if group not in self._groups:
            counts = itertools.cycle(range(1, len(self._passes) + 1))  # kernel after kernel
            steps = {}
            for event in self._events:
                count = next(counts) if isinstance(event.before, Kernel) else 0
                if _approximates(event):
                    steps[count] = event.entry
            self._groups[group] = _Compiled(group, numbers, steps)
        self._nodes[node] = self._groups[group]
        self._origins.append(node)
        self._events.clear()

    def _approximately_copied(self) -> Iterator[int]:
        """The positions of such outputs."""
        if self._plan is None:
            return
        own = set(all_nodes(self._case.graph))
        writers = {slot: one.origin for one in self._plan.launches for slot in one.written}
        for position, (slot, _) in enumerate(self._plan.outputs):
            if (origin := writers.get(slot)) is not None:
                node = self._origins[origin]
                if node not in own and self._nodes[node].approximate_steps:
                    yield position

    def _check_node(self, node: Node, operands: Sequence[Array], sizes: Sizes) -> list[Array]:
        """The node's results as the device gives them. Wrong ones raise `_FaultError`."""
        if not (compiled := self._nodes.get(node)):
            return [*map(np.asarray, node.evaluate(operands, sizes))]
        alone = self._alone(node, compiled.group, operands, sizes)
        exact, baseline = alone.unfused(), None
        cost = sum(
            self._interpreting_cost(self._kernels[k], sizes) for k in compiled.kernel_numbers
        )
        is_small = cost <= _MOST_INTERPRETED

        def require_agreement(results: list[Array]) -> None:
            if how := mismatch(exact, results, self._tolerance, baseline=baseline, integers=True):
                raise _FaultError(Fault(None, f"in one of the groups, {how}"))

        for count, entry in sorted(compiled.approximate_steps.items()):
            who = title("pass" if count else "scheduler", entry)
            if count:
                before = self._run(compiled, alone, count - 1, interpret=is_small)
                require_agreement(before)
            else:
                before = exact.expected
            baseline = self._run(compiled, alone, count, interpret=is_small)
            error, how = added_error(exact, before, baseline, self._tolerance)
            if how:
                doubt = ". Its kernels are too large to interpret, so the backend is not ruled out"
                raise _FaultError(too_inexact(who, how if is_small else how + doubt))
            self._record(Approximation(entry.name, who, error, not is_small))
        results = self._run(compiled, alone, len(self._passes), interpret=False)
        require_agreement(results)
        return results

    def _record(self, new: Approximation) -> None:
        old = self._measured.get(new.step, new)
        self._measured[new.step] = attrs.evolve(
            new,
            error=max(old.error, new.error),
            includes_backend=old.includes_backend or new.includes_backend,
        )

    def _alone(self, node: Node, group: Group, operands: Sequence[Array], sizes: Sizes) -> Case:
        """The group as a program. Weights become arguments, so that equal groups share a build."""
        if not isinstance(node, Fused | Control):
            given = dict(zip(node.inputs, operands, strict=True))
            node = Fused(group.graph, body_of(node).inputs)
            operands = [given[value] for value in node.inputs]
        inputs = tuple(Input(value.type).output() for value in node.inputs)
        used = in_order(node.needs if isinstance(node, Control) else sizes_of(node))
        graph = Graph(inputs, node.with_inputs(inputs).outputs, used)
        arrays = tuple(np.asarray(array, order="C") for array in operands)
        return Case(graph, arrays, tuple(sizes[size] for size in used))

    def _run(self, compiled: _Compiled, alone: Case, count: int, *, interpret: bool) -> list[Array]:
        """The group's results after the first `count` kernel passes."""
        device = select_device("treadle/reference:kernels") if interpret else self._compiler.device
        if (count, device.name) not in compiled.builds:
            passes = self._passes[:count]
            if count < len(self._passes):
                passes += required_passes()
            compiler = with_passes(self._compiler, passes).but(device=device)
            compiled.builds[count, device.name] = compiler.compile(alone.request())
        return compiled.builds[count, device.name](alone.arrays, alone.sizes)

    def _interpreting_cost(self, kernel: Kernel, sizes: Sizes) -> int:
        # Groups that differ only in their sizes share a kernel, which has those of the first.
        known = collections.defaultdict(lambda: max(sizes.values(), default=1), sizes)

        def statements_run(block: Sequence[object]) -> int:
            count = len(block)
            for statement in block:
                inner = statements_run(children(statement, FIELDS[type(statement)].blocks))
                if isinstance(statement, For):
                    inner *= evaluate_index(statement.var.extent, known)
                count += inner
            return count

        extents = (var.extent for var in kernel.groups + kernel.threads)
        threads = math.prod(evaluate_index(extent, known) for extent in extents)
        return int(statements_run(kernel.body) * (threads + _THREADS_PER_START))


def _approximates(event: Event) -> bool:
    return is_approximate(event.entry) and event.is_change
