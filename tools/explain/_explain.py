"""Turn the recording of a compile into its report."""

import collections
from collections.abc import Sequence

import attrs

from treadle.explain._passes import format_note, report_passes
from treadle.explain._plan import report_steps
from treadle.explain._record import Recording, record
from treadle.explain._report import (
    Boundary,
    GroupReport,
    HostCallReport,
    KernelReport,
    Op,
    Report,
    StepReport,
)
from treadle.explain._sources import Sources
from treadle.ir import (
    Barrier,
    Constant,
    Fused,
    HostCall,
    Input,
    Iota,
    Kernel,
    Lifetime,
    Map,
    Node,
    Reduce,
    Scan,
    Value,
    View,
    fixed_values,
    format_graph,
    format_index,
    format_kernel,
    statements,
)
from treadle.pipeline._planning._planner import body_of
from treadle.runtime._compiling._compiler import Compiler, Request
from treadle.runtime._running._timing import Timing
from treadle.schedule import Group, Schedule, Step
from treadle.schedule._whole import Scheduled

_FREE = View | Iota | Constant


def explain(name: str, compiler: Compiler, request: Request, repeats: int) -> Report:
    """Compile the request and time it over `repeats` calls. With none, nothing is built."""
    found = record(compiler, request, repeats)
    if found.program:
        nodes = [*found.launched()]
    else:
        nodes = [node for node in found.graph.nodes if not isinstance(node, _FREE)]
    kernels, host_calls = _kernels(found, nodes), _host_calls(found, nodes)
    groups = _groups(found, nodes, kernels)
    for call in host_calls:
        own = groups[call.group]
        groups[call.group] = attrs.evolve(own, on_load=call.on_load, seconds=call.seconds)
    boundaries, drawn = _attach_notes(found, nodes, groups)
    timing, device = found.timing, compiler.device
    if isinstance(timing, Timing):
        how = f"Times are medians of {timing.repeats} calls, with a wait after each launch."
        if device.emulated:
            how += " They are the emulator's, and say nothing of hardware."
    else:
        how = f"Not timed: {timing}"
    return Report(
        program=name,
        device=f"{device.name} ({device.description})",
        ops=sum(len(group.ops) for group in groups),
        cache=found.cache,
        phases=found.phases,
        call_seconds=timing.call if isinstance(timing, Timing) else None,
        timing=how,
        groups=groups,
        boundaries=boundaries,
        passes=report_passes(found, compiler.runner.pipeline, drawn),
        kernels=kernels,
        host_calls=host_calls,
        plan=_steps(found),
    )


def _steps(found: Recording) -> list[StepReport]:
    times = found.timing.launches if isinstance(found.timing, Timing) else None
    return report_steps(found.program.plan, times) if found.program else []


def _op(node: Node) -> Op:
    name = node.op.text if isinstance(node, Map) else node.name
    if isinstance(node, Reduce | Scan):
        name += f" {node.reducer}"
    if isinstance(node, HostCall):
        name = f"host call {node.title}"
    return Op(name, ", ".join(map(str, node.types)))


def _groups(
    found: Recording, nodes: Sequence[Node], kernels: Sequence[KernelReport]
) -> list[GroupReport]:
    graph, numbers = found.graph, {node: k for k, node in enumerate(nodes)}
    positions, fixed = {value: k for k, value in enumerate(graph.inputs)}, fixed_values(graph)
    schedulers = {e.before: e.entry.name for e in found.events if isinstance(e.before, Group)}

    sources_of, times = Sources(graph, numbers).of, found.times_by_node()
    in_a_call = {launch.origin for launch in found.program.plan.launches} if found.program else ()
    running = {node for origin, node in enumerate(found.origins) if origin in in_a_call}

    def described(value: Value) -> str:
        label = value.node.label if isinstance(value.node, Input) else ""
        return f"{label or f'input {positions[value]}'}: {value.type}"

    outputs = collections.defaultdict(list)
    for position, value in enumerate(graph.outputs):
        for source in sources_of(value):
            outputs[source.node].append(position)
    reports = []
    for number, node in enumerate(nodes):
        body = body_of(node)
        sources = sources_of(*node.inputs)
        group, own = found.placed.get(node, (None, []))
        reports.append(
            GroupReport(
                number=number,
                ops=[_op(inner) for inner in body.nodes if not isinstance(inner, _FREE)],
                arguments=[described(v) for v in sources if v in positions and v not in fixed],
                weights=[described(v) for v in sources if v in positions and v in fixed],
                reads=sorted({numbers[v.node] for v in sources if v.node in numbers}),
                outputs=outputs[node],
                on_load=node not in running and any(kernels[k].launches_on_load for k in own),
                ir=format_graph(body),
                scheduler=schedulers.get(group) if group else None,
                kernels=own,
                seconds=sum(one.seconds for one in times[node]) if node in times else None,
                notes=[],
            )
        )
    return reports


def _attach_notes(
    found: Recording, nodes: Sequence[Node], groups: Sequence[GroupReport]
) -> tuple[list[Boundary], set[int]]:
    """Put notes on their groups and edges. Also gives the `id` of each note that found a place."""

    def identity(node: Node) -> object:
        return node.body if isinstance(node, Fused) else node  # a body outlives new operands

    numbers = {identity(node): k for k, node in enumerate(nodes)}
    boundaries, drawn = [], set()
    for note in (note for event in found.events for note in event.notes):
        about = [numbers.get(identity(node), -1) for node in note.nodes]
        if about and -1 not in about:
            drawn.add(id(note))
            if len(about) == 2 and about[0] in groups[about[1]].reads:
                boundaries.append(Boundary(about[0], about[1], note.text, list(note.details)))
            else:
                for number in about:
                    groups[number].notes.append(format_note(note))
    return boundaries, drawn


def _step(step: Step) -> str:
    fields = attrs.asdict(step, recurse=False)
    stage = fields.pop("stage")
    shown = (f"{k}={getattr(v, 'name', v)!r}" for k, v in fields.items() if v is not None)
    return f"{step._kind}({', '.join([repr(stage), *shown])})"


def _barriers(kernel: Kernel) -> list[str]:
    return [
        "; ".join(f"{hazard.value} on {b.label or 'a buffer'}" for b, hazard in barrier.reasons)
        or "no reason given"
        for barrier in statements(kernel.body)
        if isinstance(barrier, Barrier)
    ]


def _schedule(found: Recording, node: Node, group: Group) -> tuple[str, Schedule | None]:
    if isinstance(node, Scheduled):
        return "the function's own schedule", Schedule(group).apply(*node.steps)
    event = next(event for event in found.events if event.before is group)
    return event.entry.name, event.candidate if isinstance(event.candidate, Schedule) else None


def _host_calls(found: Recording, nodes: Sequence[Node]) -> list[HostCallReport]:
    if not found.program:
        return []
    plan, seconds = found.program.plan, _seconds(found)
    calls = [(k, node) for k, node in enumerate(nodes) if isinstance(node, HostCall)]
    in_a_call = {launch.kernel for launch in plan.launches}
    copies = any(slot.lifetime is Lifetime.HOST for slot in plan.slots)
    return [
        HostCallReport(
            group=group,
            name=node.title,
            operands=[str(value.type) for value in node.inputs],
            results=[str(type_) for type_ in node.types],
            on_load=number not in in_a_call,
            copies=copies,
            seconds=seconds.get(number),
        )
        # The planner numbers host calls in the order in which it meets them.
        for number, (group, node) in zip(plan.host_calls, calls, strict=True)
    ]


def _seconds(found: Recording) -> dict[int, float]:
    """The time of each kernel and host call, by its number, for all its launches in a call."""
    seconds: dict[int, float] = {}
    if found.program and isinstance(found.timing, Timing):
        for launch, lap in zip(found.program.plan.launches, found.timing.launches, strict=True):
            seconds[launch.kernel] = seconds.get(launch.kernel, 0) + lap.seconds
    return seconds


def _kernels(found: Recording, nodes: Sequence[Node]) -> list[KernelReport]:
    if not found.program:
        return []
    plan, numbers = found.program.plan, {node: k for k, node in enumerate(nodes)}
    users: dict[int, dict[Node, Group]] = collections.defaultdict(dict)
    for node, (group, own) in found.placed.items():
        for number in own:
            users[number][node] = group
    seconds = _seconds(found)
    tuned = {event.before: event.tuned for event in found.events if event.tuned}
    runs, loads = (
        collections.Counter(c.kernel for c in part) for part in (plan.launches, plan.prepare)
    )
    if isinstance(found.timing, Timing) and not plan.is_straight:
        runs.clear()
        for launch, lap in zip(plan.launches, found.timing.launches, strict=True):
            runs[launch.kernel] += lap.count
    reports = []
    for number, (kernel, code) in enumerate(zip(found.kernels, found.program.kernels, strict=True)):
        scheduler, schedule = _schedule(found, *next(iter(users[number].items())))
        reports.append(
            KernelReport(
                number=number,
                name=code.source.name,
                label=kernel.label,
                scheduler=scheduler,
                tuned=next(filter(None, map(tuned.get, users[number].values())), None),
                steps=[_step(step) for step in schedule.steps] if schedule else None,
                loops=str(schedule) if schedule else "",
                grid=f"grid {format_index(kernel.group_count)}, threads {kernel.thread_count}",
                barriers=_barriers(kernel),
                groups=[numbers[node] for node in users[number] if node in numbers],
                launches=runs[number],
                launches_on_load=loads[number],
                seconds=seconds.get(number),
                ir=format_kernel(kernel),
                source=code.source.text,
            )
        )
    return reports
