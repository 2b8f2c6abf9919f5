"""Plan a whole graph, run the plan passes, and add what no pass may change."""

import itertools
from collections.abc import Callable, Sequence

import attrs

from treadle._errors import PipelineError
from treadle.ir import (
    Allocate,
    Branch,
    Fused,
    Graph,
    Index,
    Input,
    Kernel,
    Launch,
    Lifetime,
    Node,
    Plan,
    PlanStep,
    Repeat,
    Requirement,
    Swap,
    kernel_sizes,
    map_steps,
    substitute,
)
from treadle.ir._indices._overflow import joint_bound, kernel_bound, require_64_bits
from treadle.ir._kernels._walk import failures_of
from treadle.ir._plan import TOO_LARGE
from treadle.pipeline._planning._builder import PlanBuilder, nbytes_of
from treadle.pipeline._planning._lowering import Lowering
from treadle.pipeline._runner import Runner


def body_of(node: Node) -> Graph:
    """What is scheduled for a node: a group's body, or else the node by itself."""
    return node.body if isinstance(node, Fused) else Graph.of(node)


def plan_graph(
    graph: Graph,
    runner: Runner,
    report: Callable[[int, int], None],
    *,
    on_arrays: bool = True,
    overwritten: Sequence[int] = (),
    on_kernel: Callable[[Kernel], None] = lambda _: None,
) -> tuple[Plan, list[Kernel]]:
    """The plan and its distinct kernels. `report` hears how many nodes are done, out of all.

    `on_arrays` says that the device's memory is NumPy arrays, which host calls can use in place.
    The graph's last outputs go to the inputs at the positions in `overwritten`, and are none of
    the plan's outputs. `on_kernel` hears of each distinct kernel as soon as it is finished.
    """
    builder = PlanBuilder(runner, on_arrays, on_kernel, graph.sizes)
    inputs = []
    for value in graph.inputs:
        is_weight = isinstance(value.node, Input) and value.node.fixed
        lifetime = Lifetime.WEIGHT if is_weight else Lifetime.INPUT
        inputs.append(builder.new_slot(lifetime, nbytes_of(value.type)))
    homes = Lowering(builder, report).graph(graph, inputs, overwritten)
    copies = builder.take_back({inputs[k]: graph.inputs[k].type for k in overwritten})
    homes = [copies.get(slot, slot) for slot in homes]
    results = [(slot, value.type) for slot, value in zip(homes, graph.outputs, strict=True)]
    returned = len(results) - len(overwritten)
    outputs = tuple((builder.deliver(slot, type_), type_) for slot, type_ in results[:returned])
    builder.write_back(results[returned:], [inputs[position] for position in overwritten])
    kernels = builder.kernels

    def numbered(launch: Launch) -> Launch:
        """Host calls get their final numbers, which come after those of the kernels."""
        last = len(kernels) - 1
        return launch if launch.kernel >= 0 else attrs.evolve(launch, kernel=last - launch.kernel)

    run = map_steps(builder.place.steps, lambda s: [numbered(s) if isinstance(s, Launch) else s])
    if all(isinstance(step, Launch | Allocate) for step in run):
        run = tuple(step for step in run if isinstance(step, Launch))
    prepare = tuple(map(numbered, builder.prepare))
    host_calls = dict(enumerate(builder.host_calls, len(kernels)))
    slots = tuple(builder.slots)
    plan = Plan(graph.sizes, slots, tuple(inputs), outputs, prepare, run, host_calls=host_calls)
    bound_of = _bounds(kernels)
    # A plan pass may build its result without these fields.
    failures = tuple(map(failures_of, kernels))
    plan = attrs.evolve(runner.run_plan(plan), failures=failures, host_calls=host_calls)
    if plan.is_straight:
        plan = attrs.evolve(plan, bound=joint_bound(map(bound_of, plan.launches)))
    else:
        plan = attrs.evolve(plan, run=_with_overflow_tests(plan.run, bound_of))
    if not on_arrays:
        _require_host_slots(plan)
    return plan, kernels


def _bounds(kernels: Sequence[Kernel]) -> Callable[[Launch], Index]:
    """A function that bounds the numbers in a launch's index arithmetic."""
    bounds = [(kernel_sizes(kernel), kernel_bound(kernel)) for kernel in kernels]
    for _, bound in bounds:
        require_64_bits(bound)

    def bound_of(launch: Launch) -> Index:
        if launch.kernel >= len(kernels):  # a host call
            return 0
        # Kernels that differ only in which sizes they use share a number.
        own, bound = bounds[launch.kernel]
        return (
            bound
            if own == launch.sizes
            else substitute(bound, dict(zip(own, launch.sizes, strict=True)))
        )

    return bound_of


def _with_overflow_tests(
    steps: Sequence[PlanStep], bound_of: Callable[[Launch], Index]
) -> tuple[PlanStep, ...]:
    """Before each stretch in which no size changes, a test that its indices fit 64 bits."""

    def tested(block: Sequence[PlanStep]) -> tuple[PlanStep, ...]:
        result: list[PlanStep] = []
        for _, stretch in itertools.groupby(
            block, lambda s: isinstance(s, Launch | Allocate | Swap)
        ):
            part = list(stretch)
            launches = (s for s in part if isinstance(s, Launch))
            if not isinstance(bound := joint_bound(map(bound_of, launches)), int):
                result.append(Requirement(2**63 - 1 - bound, TOO_LARGE))
            result += part
        return tuple(result)

    def inside(step: PlanStep) -> list[PlanStep]:
        if isinstance(step, Branch):
            return [Branch(step.flag, tested(step.then), tested(step.otherwise))]
        if isinstance(step, Repeat):
            return [attrs.evolve(step, first=tested(step.first), body=tested(step.body))]
        return [step]

    return tested(map_steps(steps, inside))


def _require_host_slots(plan: Plan) -> None:
    """A host call cannot reach a device's own memory, where a plan pass may have moved a slot."""
    for launches, in_prepare in ((plan.prepare, True), (plan.launches, False)):
        for launch in launches:
            if node := plan.host_call(launch):
                copied = launch.slots[: len(node.inputs)] if in_prepare else launch.slots
                if any(plan.slots[slot].lifetime is not Lifetime.HOST for slot in copied):
                    raise PipelineError(
                        f"a plan pass has moved the memory of the host call {node.title}. Remove"
                        " that pass, or make it skip the launches that Plan.host_call knows."
                    )
