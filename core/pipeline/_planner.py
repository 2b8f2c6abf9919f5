"""From a graph to kernels and the plan that launches them."""

import contextlib
from collections.abc import Callable, Sequence

import attrs

from treadle.ir import (
    Buffer,
    Composite,
    Constant,
    Fused,
    Graph,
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
    return node.body if isinstance(node, Fused) else _alone(node)


def _alone(node: Node) -> Graph:
    return Graph(tuple(dict.fromkeys(node.inputs)), node.outputs)


def decompose_unaccepted(graph: Graph, context: Context) -> Graph:
    """Replace each composite op that no scheduler accepts by its definition."""

    def decompose(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Composite) or isinstance(node, Fused):
            return None
        alone = _alone(node)
        if context.scheduler_for(Group(alone)):
            return None
        entry = foreign_op(node)
        with blaming("op", entry) if entry else contextlib.nullcontext():
            parts = tuple(node.decompose())
        return Graph(alone.inputs, parts).rewrite(decompose).outputs

    return graph.rewrite(decompose)


def plan_graph(
    graph: Graph, runner: Runner, report: Callable[[int, int], None]
) -> tuple[Plan, list[Kernel]]:
    """The plan and its distinct kernels. `report` hears how many nodes are done, out of all."""
    graph = decompose_unaccepted(graph, runner.context)
    fixed = fixed_values(graph)
    planner = _Planner(runner, graph)
    for value in graph.inputs:
        planner.place(value, Lifetime.WEIGHT if value in fixed else Lifetime.INPUT)
    inputs = tuple(planner.homes[value] for value in graph.inputs)
    for done, node in enumerate(graph.nodes):
        report(done, len(graph.nodes))
        if isinstance(node, Constant):
            planner.place(node.output(), Lifetime.CONSTANT, node.data)
        elif isinstance(node, View) and node.is_reshape:
            planner.homes[node.output()] = planner.homes[node.source]
        else:
            fused = node if isinstance(node, Fused) else Fused.cut(_alone(node), fixed)
            planner.homes.update(zip(node.outputs, planner.launch(fused, node), strict=True))
    outputs = tuple((planner.deliver(value), value.type) for value in graph.outputs)
    plan = Plan(
        graph.sizes, tuple(planner.slots), inputs, outputs, (*planner.prepare,), (*planner.run,)
    )
    failures = tuple(map(failures_of, planner.kernels))
    bounds = [kernel_bound(kernel) for kernel in planner.kernels]
    for bound in bounds:
        require_64_bits(bound)
    plan = attrs.evolve(runner.run_plan(plan), failures=failures, bound=joint_bound(bounds))
    return plan, planner.kernels


@attrs.define
class _Planner:
    runner: Runner
    graph: Graph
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
        self.kernels += [kernel] * (number == len(self.kernels))
        changed = written_buffers(kernel.body)
        written = tuple(k for k, buffer in enumerate(kernel.parameters) if buffer in changed)
        return Launch(number, (), written, kernel.group_count, kernel_sizes(kernel))

    def launch(self, fused: Fused, node: Node | None = None, every_call: bool = False) -> list[int]:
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
            if once and recipe in self.prepared:  # layers that share a weight share its packing
                homes.update(zip(kernel.parameters, self.prepared[recipe], strict=True))
                continue
            lifetime = Lifetime.PREPARED if once else Lifetime.SCRATCH
            slots = tuple(home(buffer, lifetime) for buffer in kernel.parameters)
            if once:
                self.prepared[recipe] = slots
            written = tuple(slots[k] for k in launch.written)
            (self.prepare if once else self.run).append(
                attrs.evolve(launch, slots=slots, written=written)
            )
        return [home(group.results[value], Lifetime.SCRATCH) for value in group.graph.outputs]

    def deliver(self, value: Value) -> int:
        """The slot in which the caller gets a value. No other output or argument shares it."""
        slot = self.homes[value]
        if self.slots[slot].lifetime is not Lifetime.SCRATCH:
            source = Input(value.type).output()
            (slot,) = self.launch(Fused(Graph((source,), (source,)), (value,)), every_call=True)
        self.slots[slot] = attrs.evolve(self.slots[slot], lifetime=Lifetime.OUTPUT)
        return slot
