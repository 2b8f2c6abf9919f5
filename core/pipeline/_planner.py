"""From a graph to kernels and the plan that launches them."""

import contextlib
from collections.abc import Callable, Sequence

import attrs

from treadle._errors import PipelineError
from treadle.ir import (
    Buffer,
    Composite,
    Constant,
    Fused,
    Graph,
    HostCall,
    Input,
    Kernel,
    Launch,
    Lifetime,
    Node,
    Plan,
    Slot,
    Value,
    View,
    fixed_values,
    kernel_sizes,
    written_buffers,
)
from treadle.ir._graphs._host_call import holds_host_call
from treadle.ir._indices._overflow import joint_bound, kernel_bound, require_64_bits
from treadle.ir._kernels._walk import failures_of
from treadle.pipeline._extensions import Context
from treadle.pipeline._registry import digest, foreign_op
from treadle.pipeline._runner import Runner, blaming
from treadle.schedule import Group, Step
from treadle.schedule._whole import Scheduled

_FIXED = (Lifetime.WEIGHT, Lifetime.CONSTANT, Lifetime.PREPARED)


def body_of(node: Node) -> Graph:
    """What is scheduled for a node: a group's body, or else the node by itself."""
    return node.body if isinstance(node, Fused) else Graph.of(node)


def decompose_unaccepted(graph: Graph, context: Context) -> Graph:
    """Replace each composite op that no scheduler accepts by its definition.

    A group that holds a host call is opened too, since no kernel can contain one.
    """

    def decompose(node: Node) -> Sequence[Value] | None:
        if isinstance(node, Fused) and holds_host_call(node):
            return node.body.rewrite(decompose, node.operands).outputs
        if not isinstance(node, Composite) or isinstance(node, Fused):
            return None
        alone = Graph.of(node)
        if context.scheduler_for(Group(alone)):
            return None
        entry = foreign_op(node)
        with blaming("op", entry) if entry else contextlib.nullcontext():
            parts = tuple(node.decompose())
        return Graph(alone.inputs, parts).rewrite(decompose).outputs

    return graph.rewrite(decompose)


def plan_graph(
    graph: Graph, runner: Runner, report: Callable[[int, int], None], *, on_arrays: bool = True
) -> tuple[Plan, list[Kernel]]:
    """The plan and its distinct kernels. `report` hears how many nodes are done, out of all.

    `on_arrays` says that the device's memory is NumPy arrays, which host calls can use in place.
    """
    graph = decompose_unaccepted(graph, runner.context)
    fixed = fixed_values(graph)
    planner = _Planner(runner, graph, on_arrays)
    for value in graph.inputs:
        planner.place(value, Lifetime.WEIGHT if value in fixed else Lifetime.INPUT)
    inputs = tuple(planner.homes[value] for value in graph.inputs)
    for done, node in enumerate(graph.nodes):
        report(done, len(graph.nodes))
        if isinstance(node, Constant):
            planner.place(node.output(), Lifetime.CONSTANT, node.data)
        elif isinstance(node, View) and node.is_reshape:
            planner.homes[node.output()] = planner.homes[node.source]
        elif isinstance(node, HostCall):
            planner.call_host(node, may_run_once=node.output() in fixed)
        else:
            fused = node if isinstance(node, Fused) else Fused.cut(Graph.of(node), fixed)
            planner.homes.update(zip(node.outputs, planner.launch(fused, node), strict=True))
    outputs = tuple((planner.deliver(value), value.type) for value in graph.outputs)
    prepare, run = planner.numbered(planner.prepare), planner.numbered(planner.run)
    host_calls = dict(enumerate(planner.host_calls, len(planner.kernels)))
    plan = Plan(
        graph.sizes, tuple(planner.slots), inputs, outputs, prepare, run, host_calls=host_calls
    )
    failures = tuple(map(failures_of, planner.kernels))
    bounds = [kernel_bound(kernel) for kernel in planner.kernels]
    for bound in bounds:
        require_64_bits(bound)
    # A plan pass may build its result without these fields.
    plan = attrs.evolve(
        runner.run_plan(plan), failures=failures, bound=joint_bound(bounds), host_calls=host_calls
    )
    if not on_arrays:
        _require_host_slots(plan)
    return plan, planner.kernels


def _require_host_slots(plan: Plan) -> None:
    """A host call cannot reach a device's own memory, where a plan pass may have moved a slot."""
    for launches, in_prepare in ((plan.prepare, True), (plan.run, False)):
        for launch in launches:
            if node := plan.host_call(launch):
                copied = launch.slots[: len(node.inputs)] if in_prepare else launch.slots
                if any(plan.slots[slot].lifetime is not Lifetime.HOST for slot in copied):
                    raise PipelineError(
                        f"a plan pass has moved the memory of the host call {node.title}. Remove"
                        " that pass, or make it skip the launches that Plan.host_call knows."
                    )


@attrs.define
class _Planner:
    runner: Runner
    graph: Graph
    on_arrays: bool
    host_calls: list[Graph] = attrs.Factory(list)
    slots: list[Slot] = attrs.Factory(list)
    homes: dict[Value, int] = attrs.Factory(dict)
    prepare: list[Launch] = attrs.Factory(list)
    run: list[Launch] = attrs.Factory(list)
    prepared: dict[tuple[int, tuple[int | None, ...]], tuple[int, ...]] = attrs.Factory(dict)
    kernels: list[Kernel] = attrs.Factory(list)
    numbers: dict[str, int] = attrs.Factory(dict)
    scheduled: dict[str, tuple[Group, list[tuple[Kernel, Launch]]]] = attrs.Factory(dict)

    def place(self, value: Value, lifetime: Lifetime, data: bytes = b"") -> None:
        self.homes[value] = len(self.slots)
        self.slots.append(Slot(lifetime, value.type.size * value.dtype.itemsize, data))

    def schedule(
        self, body: Graph, steps: Sequence[Step] | None
    ) -> tuple[Group, list[tuple[Kernel, Launch]]]:
        """The kernels of a group, with launches that lack only their slots. Equal groups share."""
        key = digest((self.graph.sizes, body, steps))
        if key not in self.scheduled:
            group, kernels = Group(body, fixed_values(body)), []
            if any(value.type.size != 0 for value in body.outputs):
                kernels = self.runner.run_group(group, len(self.kernels), steps)
            self.scheduled[key] = group, [(kernel, self.template(kernel)) for kernel in kernels]
        return self.scheduled[key]

    def template(self, kernel: Kernel) -> Launch:
        number = self.numbers.setdefault(digest(kernel), len(self.kernels))
        if number == len(self.kernels):
            self.kernels.append(kernel)
        changed = written_buffers(kernel.body)
        written = tuple(k for k, buffer in enumerate(kernel.parameters) if buffer in changed)
        return Launch(number, (), written, kernel.group_count, kernel_sizes(kernel))

    def launch(
        self,
        fused: Fused,
        node: Node | None = None,
        *,
        every_call: bool = False,
        share: bool = True,
    ) -> list[int]:
        """Add a group's launches, and give the slots of its results.

        Launches on weights alone go to `prepare`. With `share`, equal ones there run only once.
        """
        group, kernels = self.schedule(
            fused.body, fused.steps if isinstance(fused, Scheduled) else None
        )
        self.runner.placed(node or fused, group, [launch.kernel for _, launch in kernels])
        pairs = zip(group.graph.inputs, fused.operands, strict=True)
        homes = {group.sources[inner]: self.homes[outer] for inner, outer in pairs}

        def home(buffer: Buffer, lifetime: Lifetime) -> int:
            if buffer not in homes:
                homes[buffer] = len(self.slots)
                self.slots.append(Slot(lifetime, buffer.size * buffer.dtype.itemsize))
            return homes[buffer]

        writes = [kernel.parameters[k] for kernel, launch in kernels for k in launch.written]
        for kernel, launch in kernels:
            once = (
                not (every_call or launch.sizes)
                and all(isinstance(buffer.size, int) for buffer in kernel.parameters)
                and all(writes.count(kernel.parameters[k]) == 1 for k in launch.written)
                and all(
                    self.slots[homes[b]].lifetime in _FIXED for b in kernel.parameters if b in homes
                )
            )
            recipe = launch.kernel, tuple(map(homes.get, kernel.parameters))
            if once and share and recipe in self.prepared:  # as when layers share a weight
                homes.update(zip(kernel.parameters, self.prepared[recipe], strict=True))
                continue
            lifetime = Lifetime.PREPARED if once else Lifetime.SCRATCH
            slots = tuple(home(buffer, lifetime) for buffer in kernel.parameters)
            if once and share:
                self.prepared[recipe] = slots
            written = tuple(slots[k] for k in launch.written)
            (self.prepare if once else self.run).append(
                attrs.evolve(launch, slots=slots, written=written)
            )
        return [home(group.results[value], Lifetime.SCRATCH) for value in group.graph.outputs]

    def copy(self, value: Value, *, every_call: bool) -> int:
        """A new slot with the same contents."""
        source = Input(value.type).output()
        identity = Fused(Graph((source,), (source,)), (value,))
        (slot,) = self.launch(identity, every_call=every_call, share=False)
        return slot

    def call_host(self, node: HostCall, *, may_run_once: bool) -> None:
        """Add a host call's launch. Until `numbered`, host calls count down from -1."""
        operands = [self.homes[value] for value in node.inputs]
        once = may_run_once and all(self.slots[slot].lifetime in _FIXED for slot in operands)
        if not self.on_arrays:
            operands = [self.copy(value, every_call=not once) for value in node.inputs]
            filled = [self.slots[slot] for slot in operands if self.slots[slot].nbytes != 0]
            once = once and all(slot.lifetime in _FIXED for slot in filled)
            for slot in operands:
                self.slots[slot] = attrs.evolve(self.slots[slot], lifetime=Lifetime.HOST)
        temporary = Lifetime.SCRATCH if self.on_arrays else Lifetime.HOST
        for value in node.outputs:
            self.place(value, Lifetime.PREPARED if once else temporary)
        results = tuple(self.homes[value] for value in node.outputs)
        inputs = tuple(Input(value.type).output() for value in node.inputs)
        self.host_calls.append(Graph(inputs, node.with_inputs(inputs).outputs))
        sizes = () if once else self.graph.sizes
        launch = Launch(-len(self.host_calls), (*operands, *results), results, 1, sizes)
        (self.prepare if once else self.run).append(launch)

    def numbered(self, launches: Sequence[Launch]) -> tuple[Launch, ...]:
        """The launches with the final numbers of host calls, once all the kernels are known."""
        last = len(self.kernels) - 1
        return tuple(
            launch if launch.kernel >= 0 else attrs.evolve(launch, kernel=last - launch.kernel)
            for launch in launches
        )

    def deliver(self, value: Value) -> int:
        """The slot in which the caller gets a value. No other output or argument shares it."""
        slot = self.homes[value]
        if self.slots[slot].lifetime is not Lifetime.SCRATCH:
            slot = self.copy(value, every_call=True)
        self.slots[slot] = attrs.evolve(self.slots[slot], lifetime=Lifetime.OUTPUT)
        return slot
