"""Open the fusion groups of a body, and choose which of its values are stored."""

import collections
from collections.abc import Sequence

from treadle.ir import Check, Composite, Control, Fused, Gather, Graph, Iota, Map, Node, Value, View
from treadle.ops import Fourier
from treadle.pipeline import readers_first

INLINED = Map | View | Iota | Gather | Check


def is_scalar(value: Value) -> bool:
    """An empty value counts too, since it needs no memory either."""
    return value.type.size in (0, 1)


def steps_of(body: Graph) -> tuple[list[Node], tuple[Value, ...]]:
    """The nodes whose results get a home, in order, and the body's outputs in terms of them.

    Every other node is computed inside the steps that read it. That is so for a view, and for an
    op of which just one step reads each element once.
    """
    nodes, outputs = _opened(body)
    wanted = {*outputs, *(v for node in nodes if isinstance(node, Control) for v in node.inputs)}
    readers = collections.defaultdict[Value, set[Node]](set)
    repeated: set[Value] = set()
    steps = []
    for node in reversed(nodes):
        value = node.output()
        is_read_once = len(readers[value]) <= 1 and value not in repeated
        is_cheap = isinstance(node, View | Iota) or (isinstance(node, INLINED) and is_read_once)
        if is_cheap and value not in wanted and not is_scalar(value):
            users = readers[value]
            if value in repeated or (isinstance(node, View) and node.broadcast_axes):
                repeated.update(node.inputs)
        else:
            users = {node}
            steps.append(node)
        for operand in node.inputs:
            readers[operand] |= users
    return steps[::-1], outputs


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
