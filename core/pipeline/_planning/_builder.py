"""Collect the slots, kernels and steps of a plan, and decide when each launch runs.

A launch runs as seldom as it can: once for a set of weights if it reads only those, once for a loop
if no trip changes what it reads, and otherwise where it stands.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from treadle.ir import (
    Allocate,
    Buffer,
    Fused,
    Graph,
    HostCall,
    Index,
    Input,
    Kernel,
    Launch,
    Lifetime,
    Node,
    PlanStep,
    Size,
    Slot,
    TensorType,
    Value,
    fixed_values,
    kernel_sizes,
    move_slots,
    sizes_in,
    takes_error_word,
    walk_steps,
    written_buffers,
)
from treadle.ir._graphs._staging import used_sizes
from treadle.pipeline._registry import digest
from treadle.pipeline._runner import Runner
from treadle.schedule import Group, Step
from treadle.schedule._whole import Scheduled

_FIXED = (Lifetime.WEIGHT, Lifetime.CONSTANT, Lifetime.PREPARED)


@attrs.define
class Invariants:
    """What no trip of a loop changes, and the steps that need nothing else."""

    sizes: frozenset[Size]
    slots: set[int]
    steps: list[PlanStep] = attrs.Factory(list)


@attrs.frozen
class Place:
    """Where the next steps go."""

    steps: list[PlanStep] = attrs.Factory(list)
    is_conditional: bool = False
    """Whether a call may never get here."""
    invariants: Invariants | None = None
    """Those of the loop in each of whose trips these steps run."""


class _Scheduled(NamedTuple):
    group: Group
    kernels: list[tuple[Kernel, Launch]]
    """Each with a launch that lacks only its slots."""
    inherited: Mapping[Value, Value]


def nbytes_of(type_: TensorType) -> Index:
    return type_.size * type_.dtype.itemsize


@attrs.define
class PlanBuilder:
    """`on_arrays` says that the device's memory is NumPy arrays, which the host can read."""

    runner: Runner
    on_arrays: bool
    on_kernel: Callable[[Kernel], None]
    sizes: tuple[Size, ...] = ()
    """Those of the graph or the body that is being planned."""
    slots: list[Slot] = attrs.Factory(list)
    prepare: list[Launch] = attrs.Factory(list)
    place: Place = attrs.Factory(Place)
    kernels: list[Kernel] = attrs.Factory(list)
    host_calls: list[Graph] = attrs.Factory(list)
    reads_left: collections.Counter[int] = attrs.Factory(collections.Counter)
    """For each slot, the reads of its contents that are still to come, with the current node's."""
    swapped: set[int] = attrs.Factory(set)
    lent: Collection[int] = ()
    """The slots of arguments that the current node may overwrite, since the caller asks for it."""
    _prepared: dict[tuple[int, tuple[int | None, ...]], tuple[int, ...]] = attrs.Factory(dict)
    _placed: int = 0
    _numbers: dict[str, int] = attrs.Factory(dict)
    _scheduled: dict[tuple[str, tuple[Size, ...]], _Scheduled] = attrs.Factory(dict)

    @contextlib.contextmanager
    def inside(self, invariants: Invariants | None = None) -> Iterator[list[PlanStep]]:
        """Collect the steps of a branch or, with `invariants`, of a loop's body."""
        outer, self.place = self.place, Place([], True, invariants)
        yield self.place.steps
        self.place = outer

    def emit(self, *steps: PlanStep) -> None:
        self.place.steps.extend(steps)

    def new_slot(self, lifetime: Lifetime, nbytes: Index, data: bytes = b"") -> int:
        self.slots.append(Slot(lifetime, nbytes, data))
        return len(self.slots) - 1

    def allocate(self, nbytes: Index, steps: list[PlanStep] | None = None) -> int:
        """A new scratch slot, which gets its memory here, or at the end of `steps`."""
        slot = self.new_slot(Lifetime.SCRATCH, nbytes)
        (self.place.steps if steps is None else steps).append(Allocate(slot, nbytes))
        return slot

    def _set_lifetime(self, slot: int, lifetime: Lifetime) -> None:
        self.slots[slot] = attrs.evolve(self.slots[slot], lifetime=lifetime)

    def _schedule(self, body: Graph, steps: Sequence[Step] | None) -> _Scheduled:
        """Equal groups share their kernels, in whichever bodies they stand."""
        sizes = used_sizes(body)  # the hash names none, so the key has them too
        key = digest((sizes, body, steps)), sizes
        if key not in self._scheduled:
            group, kernels = Group(body, fixed_values(body)), list[Kernel]()
            inherited: Mapping[Value, Value] = {}
            if any(value.type.size != 0 for value in body.outputs):
                kernels, inherited = self.runner.run_group(group, len(self.kernels), steps)
            launches = [(kernel, self._template(kernel)) for kernel in kernels]
            self._scheduled[key] = _Scheduled(group, launches, inherited)
        return self._scheduled[key]

    def _template(self, kernel: Kernel) -> Launch:
        number = self._numbers.setdefault(digest(kernel), len(self.kernels))
        if number == len(self.kernels):
            self.kernels.append(kernel)
            self.on_kernel(kernel)
        changed = written_buffers(kernel.body)
        written = tuple(k for k, buffer in enumerate(kernel.parameters) if buffer in changed)
        return Launch(number, (), written, kernel.group_count, kernel_sizes(kernel))

    def launch(
        self,
        fused: Fused,
        operands: Sequence[int],
        node: Node | None = None,
        *,
        here: bool = False,
        share: bool = True,
        into: int | None = None,
    ) -> list[int]:
        """Add a group's launches, and give the slots of its results.

        With `here`, none moves to `prepare` or out of a loop. With `share`, equal launches in
        `prepare` run only once. `into` is a slot for the first result.
        """
        steps = fused.steps if isinstance(fused, Scheduled) else None
        group, kernels, inherited = self._schedule(fused.body, steps)
        self.runner.placed(node or fused, group, [launch.kernel for _, launch in kernels])
        kernels = [(kernel, attrs.evolve(one, origin=self._placed)) for kernel, one in kernels]
        self._placed += 1
        given = dict(zip(group.graph.inputs, operands, strict=True))
        homes = {group.sources[value]: slot for value, slot in given.items()}
        if into is not None:
            homes[group.results[group.graph.outputs[0]]] = into
        for result, source in inherited.items():
            homes[group.results[result]] = self.take(given[source], source.type)
        writes = [kernel.parameters[k] for kernel, launch in kernels for k in launch.written]
        for kernel, launch in kernels:
            own = [kernel.parameters[k] for k in launch.written]
            may_move = not here and all(writes.count(b) == 1 and b not in homes for b in own)
            if may_move and self._is_fixed(kernel, launch, homes):
                self._add_prepared(kernel, launch, homes, share=share)
            else:
                self._add_launch(kernel, launch, homes, may_move=may_move)
        for value, buffer in group.results.items():
            if buffer not in homes:  # it is empty
                homes[buffer] = self.allocate(nbytes_of(value.type))
        return [homes[group.results[value]] for value in group.graph.outputs]

    def _is_fixed(self, kernel: Kernel, launch: Launch, homes: Mapping[Buffer, int]) -> bool:
        """A kernel that could fail must not run ahead of a test that may skip it."""
        return (
            not launch.sizes
            and all(isinstance(buffer.size, int) for buffer in kernel.parameters)
            and all(
                self.slots[homes[b]].lifetime in _FIXED for b in kernel.parameters if b in homes
            )
            and not (self.place.is_conditional and takes_error_word(kernel))
        )

    def _add_prepared(
        self, kernel: Kernel, launch: Launch, homes: dict[Buffer, int], *, share: bool
    ) -> None:
        recipe = launch.kernel, tuple(map(homes.get, kernel.parameters))
        if share and recipe in self._prepared:  # as when layers share a weight
            homes.update(zip(kernel.parameters, self._prepared[recipe], strict=True))
            return
        for buffer in kernel.parameters:
            if buffer not in homes:
                homes[buffer] = self.new_slot(
                    Lifetime.PREPARED, buffer.size * buffer.dtype.itemsize
                )
        self.prepare.append(_with_slots(launch, [homes[buffer] for buffer in kernel.parameters]))
        if share:
            self._prepared[recipe] = self.prepare[-1].slots

    def _add_launch(
        self, kernel: Kernel, launch: Launch, homes: dict[Buffer, int], *, may_move: bool
    ) -> None:
        loop = self.place.invariants if may_move else None
        if loop and not self._is_invariant(loop, kernel, launch, homes):
            loop = None
        steps = loop.steps if loop else self.place.steps
        for buffer in kernel.parameters:
            if buffer not in homes:
                slot = homes[buffer] = self.allocate(buffer.size * buffer.dtype.itemsize, steps)
                if loop:
                    loop.slots.add(slot)
                    self.reads_left[slot] += 1  # the next trip's, so that no update takes it
        steps.append(_with_slots(launch, [homes[buffer] for buffer in kernel.parameters]))

    def _is_invariant(
        self, loop: Invariants, kernel: Kernel, launch: Launch, homes: Mapping[Buffer, int]
    ) -> bool:
        used = {*launch.sizes}.union(*(sizes_in(buffer.size) for buffer in kernel.parameters))
        slots = (homes[buffer] for buffer in kernel.parameters if buffer in homes)
        return used <= loop.sizes and all(
            slot in loop.slots or self.slots[slot].lifetime in _FIXED for slot in slots
        )

    def copy(
        self, slot: int, type_: TensorType, *, here: bool = True, into: int | None = None
    ) -> int:
        """A slot with the same contents: `into`, or else a new one."""
        source = Input(type_).output()
        identity = Fused(Graph((source,), (source,)), (source,))
        (copied,) = self.launch(identity, [slot], here=here, share=False, into=into)
        return copied

    def take(self, slot: int, type_: TensorType) -> int:
        """A slot with these contents that may be overwritten: this one, if it is read no more."""
        is_ours = self.slots[slot].lifetime is Lifetime.SCRATCH or slot in self.lent
        if is_ours and self.reads_left[slot] == 1:
            return slot
        return self.copy(slot, type_)

    def on_host(self, slot: int, type_: TensorType, *, here: bool = True) -> int:
        """A slot with these contents that the host can read."""
        if self.on_arrays:
            return slot
        copied = self.copy(slot, type_, here=here)
        self._set_lifetime(copied, Lifetime.HOST)
        return copied

    def call_host(self, node: HostCall, operands: Sequence[int], *, is_fixed: bool) -> list[int]:
        """Add a host call's launch. Until all kernels are known, host calls count down from -1."""
        once = is_fixed and not self.place.is_conditional
        once = once and all(self.slots[slot].lifetime in _FIXED for slot in operands)
        pairs = zip(operands, node.inputs, strict=True)
        operands = [self.on_host(slot, value.type, here=not once) for slot, value in pairs]
        if once and not self.on_arrays:  # a pipeline's copy may have had to stay in the call
            prepared = {slot for launch in self.prepare for slot in launch.written}
            once = all(slot in prepared or self.slots[slot].nbytes == 0 for slot in operands)
        if once or not self.on_arrays:
            lifetime = Lifetime.PREPARED if once else Lifetime.HOST
            results = [self.new_slot(lifetime, nbytes_of(type_)) for type_ in node.types]
        else:
            results = [self.allocate(nbytes_of(type_)) for type_ in node.types]
        inputs = tuple(Input(value.type).output() for value in node.inputs)
        self.host_calls.append(Graph(inputs, node.with_inputs(inputs).outputs))
        sizes = () if once else self.sizes
        launch = Launch(-len(self.host_calls), (*operands, *results), tuple(results), 1, sizes)
        if once:
            self.prepare.append(launch)
        else:
            self.emit(launch)
        return results

    def take_back(self, lent: Mapping[int, TensorType]) -> dict[int, int]:
        """Let the steps so far work on a copy of each argument that could not be lent after all.

        A swap would leave the caller's memory in the arena, and a host function may keep a view of
        what it is given. This gives the slot of each copy.
        """
        launches = [step for step in walk_steps(self.place.steps) if isinstance(step, Launch)]
        written = {slot for launch in launches for slot in launch.written}
        shown = {slot for launch in launches if launch.kernel < 0 for slot in launch.slots}
        unfit = [slot for slot in lent if slot in self.swapped or slot in written & shown]
        if not unfit:
            return {}
        steps, self.place = self.place.steps, Place()
        copies = {slot: self.copy(slot, lent[slot]) for slot in unfit}
        self.swapped |= {copy for slot, copy in copies.items() if slot in self.swapped}
        self.emit(*move_slots(steps, copies))
        return copies

    def deliver(self, slot: int, type_: TensorType) -> int:
        """The slot in which the caller gets a value. No other output or argument shares it."""
        if self.slots[slot].lifetime is not Lifetime.SCRATCH or slot in self.swapped:
            slot = self.copy(slot, type_)
        self._set_lifetime(slot, Lifetime.OUTPUT)
        return slot

    def write_back(self, results: Sequence[tuple[int, TensorType]], targets: Sequence[int]) -> None:
        """Bring each result to the slot of an argument, unless its updates have left it there."""
        moves = [
            (self.copy(slot, type_) if slot in targets else slot, type_, target)
            for (slot, type_), target in zip(results, targets, strict=True)
            if slot != target
        ]
        for slot, type_, target in moves:
            self.copy(slot, type_, into=target)


def _with_slots(launch: Launch, slots: Sequence[int]) -> Launch:
    written = tuple(slots[position] for position in launch.written)
    return attrs.evolve(launch, slots=tuple(slots), written=written)
