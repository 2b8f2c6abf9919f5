"""Find the distinct groups of a program, and what each costs in a call."""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from treadle import BackendError
from treadle.diagnosis._regions import stepped
from treadle.explain._record import record
from treadle.ir import (
    Array,
    Constant,
    Fused,
    Graph,
    Iota,
    Map,
    Node,
    Size,
    Value,
    View,
    format_graph,
)
from treadle.ir._graphs._control import in_order
from treadle.ir._graphs._primitives import sizes_of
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
    arrays: Callable[[], list[Array] | None]
    """Its inputs in the program's own run."""


def find_targets(compiler: Compiler, request: Request) -> list[Target]:
    """The costliest first. It leaves out those that run only on load, or have their own steps."""
    with turn(compiler.device):
        found = record(compiler, request, _CALLS)
    if not (isinstance(found.timing, Timing) and found.program):
        raise BackendError(f"there is nothing to tune: {found.timing}")
    times, launched = found.times_by_node(), found.launched()
    users: dict[Group, list[Node]] = collections.defaultdict(list)
    for node, (group, _) in found.placed.items():
        if any(launch.count for launch in times.get(node, ())):
            users[group].append(node)

    def runs(node: Node) -> int:
        return max(launch.count for launch in times[node])

    device, targets = device_title(hardware(compiler.device), compiler.runner.traits), []
    for event in (event for event in found.events if isinstance(event.before, Group)):
        body, nodes = event.before.graph, users[event.before]
        if not nodes:
            continue
        # In a loop, a group's sizes may change. It is tuned for those of the middle trip.
        node = max(nodes, key=runs)
        samples = max(times[node], key=lambda launch: launch.count).sizes
        known = samples[len(samples) // 2]
        sizes = launched[node].sizes if node in launched else in_order(set(known))
        graph, values = attrs.evolve(body, sizes=sizes), tuple(known[size] for size in sizes)
        task, first = Task(format_graph(graph), values), event.entry.qualified
        code = key.text if isinstance(key := compiler.key(graph), Key) else group_hash(body)
        targets.append(
            Target(
                ops=_ops(body),
                count=sum(map(runs, nodes)),
                seconds=sum(launch.seconds for one in nodes for launch in times[one]),
                task=task,
                untuned=Winner(
                    device, group_hash(body), signature(body), first, None, 1, task.graph
                ),
                context=digest((code, device, first, values, compiler.threads))[:32],
                arrays=functools.partial(_operands, found.graph, request, node, known),
            )
        )
    return sorted(targets, key=lambda target: -target.seconds)


class _ReachedError(Exception):
    """It ends an evaluation that has come far enough."""


def _operands(
    graph: Graph, request: Request, node: Node, known: Mapping[Size, int]
) -> list[Array] | None:
    """What a node reads in the program's own run, the first time that it has these sizes."""
    found: dict[Value, Array] = {}

    def watch(reached: Node, arrays: Sequence[Array], sizes: Mapping[Size, int]) -> None:
        if reached is node and all(known[size] == sizes[size] for size in sizes_of(node)):
            found.update(zip(node.inputs, arrays, strict=True))
            raise _ReachedError

    with contextlib.suppress(_ReachedError):
        request.evaluate(stepped(graph, watch=watch))
    operands = node.operands if isinstance(node, Fused) else body_of(node).inputs
    return [np.array(found[value], order="C") for value in operands] if found else None


def _ops(graph: Graph) -> str:
    nodes = [node for node in graph.nodes if not isinstance(node, View | Iota | Constant)]
    names = (n.op.text if isinstance(n, Map) else n.name for n in nodes)
    whole = (node.name for node in nodes if not isinstance(node, Map))
    return " ".join(dict.fromkeys([*whole, *names])) or "copy"
