"""The flow of values through a loop's body, with the walls of its inner regions taken away."""

from collections.abc import Iterable, Sequence

import attrs

from treadle.ir import (
    Cond,
    Constant,
    Fused,
    Gather,
    Graph,
    Iota,
    Loop,
    Map,
    Node,
    Op,
    Stage,
    Value,
    View,
    nested_nodes,
)
from treadle.plugins.loops._dependence._solver import Facts

_REPEATED = View | Iota | Constant | Map | Gather


@attrs.define(eq=False)
class Flow:
    """A value, with what it is made from and what uses it.

    The result of a `Cond` has the operands of a select. What an inner `Loop` carries has two: its
    first value and its next one. An input of the body, and each of the trip's results, has no node.
    """

    node: Node | None
    operands: list["Flow"]
    facts: Facts = ()
    """What holds wherever it is computed: the ranges of inner counters, and requirements."""
    users: list["Flow"] = attrs.Factory(list)

    def __attrs_post_init__(self) -> None:
        for operand in self.operands:
            operand.users.append(self)

    @property
    def is_select(self) -> bool:
        node = self.node
        return isinstance(node, Cond) or (isinstance(node, Map) and node.op is Op.SELECT)

    @property
    def alternatives(self) -> list["Flow"]:
        """The values of which it is one, if it only chooses."""
        if self.is_select:
            return self.operands[1:]
        return self.operands if isinstance(self.node, Loop) else []

    def equals(self, other: "Flow", depth: int = 4) -> bool:
        """Whether the two are sure to be one value. Each body has its own copy of a view."""
        a, b = self.node, other.node
        if self is other or not depth or not isinstance(a, _REPEATED) or type(b) is not type(a):
            return self is other
        assert b is not None
        pairs = zip(self.operands, other.operands, strict=False)
        return a.attributes == b.attributes and all(x.equals(y, depth - 1) for x, y in pairs)


def trace(graph: Graph, inputs: Sequence[Flow], facts: Facts = ()) -> list[Flow]:
    """The flows of a graph's outputs, given those of its inputs."""
    flows: dict[Value, Flow] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        made = _trace_node(node, [flows[value] for value in node.inputs], facts)
        flows.update(zip(node.outputs, made, strict=True))
    return [flows[value] for value in graph.outputs]


def _trace_node(node: Node, operands: list[Flow], facts: Facts) -> list[Flow]:
    match node:
        case Fused():
            return trace(node.body, operands, facts)
        case Stage():
            return trace(node.body, operands, (*facts, *(r.index for r in node.requirements)))
        case Cond():
            flag, *arguments = operands
            pairs = zip(*(trace(body, arguments, facts) for body in node.bodies), strict=True)
            if any(isinstance(n, Stage) for body in node.bodies for n in nested_nodes(body)):
                Flow(None, [flag])  # it may decide whether a requirement is tested
            return [a if a is b else Flow(node, [flag, a, b], facts) for a, b in pairs]
        case Loop():
            return _trace_loop(node, operands, facts)
    return [Flow(node, operands, facts) for _ in node.types]


def _trace_loop(loop: Loop, operands: list[Flow], facts: Facts) -> list[Flow]:
    count = len(loop.types)
    carried = [Flow(loop, [first], facts) for first in operands[:count]]
    if loop.trips is not None:
        facts = (*facts, loop.trips - 1 - loop.counter)
    following = trace(loop.body, [*carried, *operands[count:]], facts)
    for flow, result in zip(carried, following, strict=True):
        flow.operands.append(result)
        result.users.append(flow)
    if loop.tested:
        Flow(None, [carried[0]])  # the test is a use
    return carried


def downstream(sources: Iterable[Flow]) -> set[Flow]:
    """The sources, and all that is computed from them."""
    found, pending = set[Flow](), list(sources)
    while pending:
        if (flow := pending.pop()) not in found:
            found.add(flow)
            pending += flow.users
    return found
