"""Find the distinct groups of a program, and what each costs in a call."""

import collections
import functools
from collections.abc import Callable

import attrs

from treadle import BackendError
from treadle.explain._record import record
from treadle.ir import Array, Constant, Fused, Graph, Iota, Map, Node, View, format_graph
from treadle.pipeline import digest
from treadle.pipeline._planning._planner import body_of
from treadle.pipeline._winners import Winner, device_title, group_hash, signature
from treadle.runtime._compiling._compiler import Compiler, Request
from treadle.runtime._compiling._keys import Key
from treadle.runtime._compiling._tuning_file import hardware
from treadle.runtime._running._timing import Timing
from treadle.schedule import Group
from treadle.tuning._jobs import Task
from treadle.tuning._turns import turn

_CALLS = 5


@attrs.frozen
class Target:
    """A group to tune. `seconds` is for all its `count` uses in a call, with the first guess."""

    ops: str
    count: int
    seconds: float
    task: Task
    untuned: Winner
    """The record which says that its first guess stands."""
    context: str
    """All that a trial's outcome depends on, beside its candidate."""
    arrays: Callable[[], list[Array]]
    """Its inputs in the program's own run."""


def find_targets(compiler: Compiler, request: Request) -> list[Target]:
    """The costliest first. It leaves out those that run only on load, or have their own steps."""
    with turn(compiler.device):
        found = record(compiler, request, _CALLS)
    if not (isinstance(found.timing, Timing) and found.program):
        raise BackendError(f"there is nothing to tune: {found.timing}")
    laps = collections.defaultdict(list)
    for launch, lap in zip(found.program.plan.launches, found.timing.launches, strict=True):
        laps[launch.kernel].append(lap)
    users: dict[Group, list[Node]] = collections.defaultdict(list)
    for node, (group, _) in found.placed.items():
        users[group].append(node)

    def arrays(node: Node) -> list[Array]:
        operands = node.operands if isinstance(node, Fused) else body_of(node).inputs
        return request.evaluate(attrs.evolve(found.graph, outputs=operands))

    device, targets = device_title(hardware(compiler.device), compiler.runner.traits), []
    for event in (event for event in found.events if isinstance(event.before, Group)):
        body, nodes = event.before.graph, users[event.before]
        means = [sum(laps[k]) / len(laps[k]) for k in found.placed[nodes[0]][1] if laps[k]]
        if not any(means) or event.before.fixed.issuperset(body.outputs):
            continue
        graph = attrs.evolve(body, sizes=found.graph.sizes)
        task, first = Task(format_graph(graph), request.sizes), event.entry.qualified
        code = key.text if isinstance(key := compiler.key(graph), Key) else group_hash(body)
        targets.append(
            Target(
                ops=_ops(body),
                count=len(nodes),
                seconds=len(nodes) * sum(means),
                task=task,
                untuned=Winner(
                    device, group_hash(body), signature(body), first, None, 1, task.graph
                ),
                context=digest((code, device, first, request.sizes, compiler.threads))[:32],
                arrays=functools.partial(arrays, nodes[0]),
            )
        )
    return sorted(targets, key=lambda target: -target.seconds)


def _ops(graph: Graph) -> str:
    nodes = [node for node in graph.nodes if not isinstance(node, View | Iota | Constant)]
    names = (n.op.text if isinstance(n, Map) else n.name for n in nodes)
    whole = (node.name for node in nodes if not isinstance(node, Map))
    return " ".join(dict.fromkeys([*whole, *names])) or "copy"
