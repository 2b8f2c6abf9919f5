"""Cut an ATen graph into compiled parts, and make the graph that calls them.

Views are never a part's inputs or outputs. A part gets and gives their bases, laid out as torch
traced them, and torch takes its own views of those. So results alias as they do in eager mode.
"""

import collections
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node

from treadle.plugins.torch._describe import (
    is_integer,
    named,
    op_name,
    port,
    step,
    tensors_of,
    traced,
)
from treadle.plugins.torch._mutations import can_stand_in, can_write_in_place, mutates, readers
from treadle.plugins.torch._part import VERDICT, Part
from treadle.plugins.torch._roles import Role, Roles, keeps_order
from treadle.plugins.torch._steps import ASSERTION, has_assertion

# A turn, and the device of the part in it or None for torch, which goes first.
Place: TypeAlias = tuple[int, torch.device | None]
Loader: TypeAlias = Callable[[Part, Sequence[Any], Sequence[Any], torch.device], Callable[..., Any]]


def _device(node: Node, read: set[Node], places: dict[Node, Place]) -> torch.device:
    """That of its results. One that gives only numbers runs with the last node that it reads."""
    if results := tensors_of(node):
        return results[0].device
    for source in sorted(read, reverse=True):
        if device := places.get(source, (0, None))[1]:
            return device
    return next((x.device for n in sorted(read) for x in tensors_of(n)), torch.device("cpu"))


def _place_of_write(node: Node, roles: Roles, places: dict[Node, Place]) -> Place | None:
    """The part that has the contents of a `copy_`, unless something later reads the old ones."""
    if not can_write_in_place(node):
        return None
    argument, contents = node.all_input_nodes
    made = [places[n] for n in roles.behind([contents]) if roles[n] is Role.COMPILED]
    if len(made) != 1:
        return None
    for reader in readers(argument):
        if reader is node or reader.op == "output" or roles[reader] is Role.FREE:
            continue
        if reader not in places or places[reader][0] > made[0][0]:
            return None
        if places[reader][0] == made[0][0] and places[reader][1] not in (None, made[0][1]):
            return None
    return made[0]


def _places(roles: Roles) -> dict[Node, Place]:
    """Each node's earliest turn, which gives the fewest parts."""
    places: dict[Node, Place] = {}
    last_effect = last_write = 0
    for node, role in roles.items():
        if role is Role.FREE:
            continue
        read = roles.behind(node.all_input_nodes)
        sources = [places[n] for n in read if n in places]
        if role is Role.COMPILED and node.target is operator.getitem:
            places[node] = places[node.all_input_nodes[0]]
            continue
        if place := _place_of_write(node, roles, places):
            places[node] = place
            continue
        if mutates(node):  # after all that comes before it, and before all that follows
            last_write = max(turn + (owner is not None) for turn, owner in places.values())
        device = _device(node, read, places) if role is Role.COMPILED else None
        earliest = (turn if owner in (None, device) else turn + 1 for turn, owner in sources)
        turn = max([last_write, *earliest])
        if role is Role.TORCH and keeps_order(node):
            turn = last_effect = max(turn, last_effect)
        elif op_name(node) == ASSERTION:
            last_effect = max(turn + 1, last_effect)
        places[node] = turn, device
    return places


class _Caller:
    """Builds the graph that torch runs."""

    def __init__(self, roles: Roles, load: Loader) -> None:
        self.graph, self._roles, self._load = torch.fx.Graph(), roles, load
        self._made: dict[Node, Node] = {}
        self._position = {node: k for k, node in enumerate(roles)}

    def _ordered(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._position.__getitem__)

    def copy(self, node: Node) -> None:
        for needed in self._ordered({node, *self._roles.behind(node.all_input_nodes)}):
            if needed not in self._made:
                self._made[needed] = self.graph.node_copy(needed, self._made.__getitem__)

    def call(self, members: list[Node], outputs: list[Node], device: torch.device) -> None:
        read = self._roles.behind(source for n in members for source in n.all_input_nodes)
        inside = {*members, *(node for node in read if self._roles[node] is Role.FREE)}
        integers = [node for node in self._ordered(read - inside) if is_integer(traced(node))]
        inputs = self._ordered(read - inside - set(integers))
        steps = {node.name: step(node) for node in self._ordered(inside)}
        verdict = [VERDICT] if has_assertion(steps.values()) else []
        writes = {node: node.all_input_nodes for node in members if mutates(node)}
        for node, (argument, contents) in writes.items():
            self._made[node] = self._made[argument]
            if contents in outputs and can_stand_in(argument, contents):
                self._made[contents] = self._made[argument]
        outputs = [node for node in outputs if node not in self._made]
        if not (outputs or writes or verdict):
            return
        part = Part(
            tuple(map(port, inputs)),
            {node.name: str(named(traced(node))) for node in integers},
            steps,
            (*map(port, [*outputs, *writes]), *verdict),
            {node.name: argument.name for node, (argument, _) in writes.items()},
        )
        carried = [node for node in integers if node.name in part.carried]
        run = self._load(part, [*map(traced, inputs)], [*map(traced, outputs)], device)
        results = self.graph.call_function(run, tuple(self._made[n] for n in inputs + carried))
        for position, node in enumerate(outputs):
            self._made[node] = self.graph.call_function(operator.getitem, (results, position))


def partition(module: GraphModule, roles: Roles, load: Loader) -> GraphModule:
    """A module that does the same, with a call of what `load` gives for each compiled part."""
    places, caller = _places(roles), _Caller(roles, load)
    *nodes, last = places
    shared = {
        source
        for node, place in places.items()
        for source in roles.behind(node.all_input_nodes)
        if places.get(source) != place
    }
    turns: dict[Place, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        turns[places[node]].append(node)
    for turn, device in sorted(turns, key=lambda place: (place[0], place[1] is not None)):
        members = turns[turn, device]
        if device is None:
            for node in members:
                caller.copy(node)
        else:
            caller.call(members, [node for node in members if node in shared], device)
    caller.copy(last)
    return GraphModule(module, caller.graph)
