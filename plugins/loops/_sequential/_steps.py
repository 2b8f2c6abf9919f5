"""Open the fusion groups of a body, and choose which of its values are stored."""

import collections
from collections.abc import Sequence

from treadle.ir import (
    Check,
    Composite,
    Control,
    Fused,
    Gather,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Value,
    View,
)
from treadle.ops import Fourier
from treadle.pipeline import overwritten, readers_first

INLINED = Map | View | Iota | Gather | Check


def is_scalar(value: Value) -> bool:
    """An empty value counts too, since it needs no memory either."""
    return value.type.size in (0, 1)


def is_part(node: Node) -> bool:
    """Whether it is a view, or a row that one integer from the data picks."""
    return isinstance(node, View) or (isinstance(node, Gather) and node.indices.type.size == 1)


def steps_of(body: Graph) -> tuple[list[Node], tuple[Value, ...]]:
    """The nodes whose results get a home, in order, and the body's outputs in terms of them.

    Every other node is computed inside the steps that read it. That is so for a part of an array,
    and for an op of which just one step reads each element once.
    """
    nodes, outputs = _opened(body)
    wanted = {*outputs, *(v for node in nodes if isinstance(node, Control) for v in node.inputs)}
    readers = collections.defaultdict[Value, set[Node]](set)
    repeated: set[Value] = set()
    steps = []
    for node in reversed(nodes):
        value = node.output()
        is_read_once = len(readers[value]) <= 1 and value not in repeated
        is_cheap = is_part(node) or isinstance(node, Iota)
        is_cheap = is_cheap or (isinstance(node, INLINED) and is_read_once)
        if is_cheap and value not in wanted and not is_scalar(value):
            users = readers[value]
            if value in repeated or (isinstance(node, View) and node.broadcast_axes):
                repeated.update(node.inputs)
        else:
            users = {node}
            steps.append(node)
        for operand in node.inputs:
            readers[operand] |= users
    return _readers_before_writers(steps[::-1]), outputs


def _readers_before_writers(steps: Sequence[Node]) -> list[Node]:
    """Move each step that reads an array ahead of the step that overwrites it, if it can go there.

    `readers_first` has done so for direct readers. These read through ops that they inline.
    """
    written = {step: {*map(_whole, found)} for step in steps if (found := overwritten(step))}
    if not written:
        return [*steps]
    stored = set(steps)
    reads = {step: _stored_operands(step, stored) for step in steps}
    order: dict[Node, None] = {}
    for position, step in enumerate(steps):
        if step in written:
            rest = [other for other in steps[position + 1 :] if other not in order]
            held = {step}
            for other in rest:
                if other in written or any(value.node in held for value in reads[other]):
                    held.add(other)
            moved: set[Node] = set()
            for other in reversed(rest):
                is_reader = not written[step].isdisjoint(map(_whole, reads[other]))
                if other in moved or (is_reader and other not in held):
                    moved.update([other, *(value.node for value in reads[other])])
            order.update(dict.fromkeys(other for other in rest if other in moved))
        order[step] = None
    return [*order]


def _whole(value: Value) -> Value:
    while isinstance(value.node, View) and value.node.is_reshape:
        value = value.node.source
    return value


def _stored_operands(step: Node, stored: set[Node]) -> set[Value]:
    found, seen, pending = set[Value](), set[Value](), [*step.inputs]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if value.node in stored or isinstance(value.node, Input):
                found.add(value)
            else:
                pending += value.node.inputs
    return found


def _primitives(node: Node) -> Sequence[Value] | None:
    """The definition of a group, or of an op such as a product.

    A user's schedule stays whole, and so does a Fourier transform, whose definition is quadratic.
    """
    has_own_schedule = isinstance(node, Fused) and type(node) is not Fused
    if not isinstance(node, Composite) or has_own_schedule or isinstance(node, Fourier):
        return None
    inputs = tuple(dict.fromkeys(node.inputs))
    return Graph(inputs, tuple(node.decompose())).rewrite(_primitives).outputs


def _opened(body: Graph) -> tuple[list[Node], tuple[Value, ...]]:
    new = {value: value for value in body.inputs}
    nodes: list[Node] = []
    for old in readers_first(body):
        node = old.with_inputs([new[value] for value in old.inputs])
        outputs = tuple(_primitives(node) or node.outputs)
        nodes += Graph(node.inputs, outputs).nodes
        new.update(zip(old.outputs, outputs, strict=True))
    return nodes, tuple(new[value] for value in body.outputs)
