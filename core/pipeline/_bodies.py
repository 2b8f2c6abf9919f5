"""Run a graph pass on a graph, and on the body of each loop, branch and stage inside it."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from treadle._errors import IRError
from treadle.ir import Array, Control, Graph, Input, Node, Value, fixed_values
from treadle.pipeline._extensions import Context, GraphPass

_Read: TypeAlias = Callable[[Graph, Value], Array | None]


def run_on_all_bodies(item: GraphPass, graph: Graph, context: Context, read: _Read) -> Graph:
    """The outer graph goes first, so that the pass also reaches the regions that it has made."""
    after = item.run(graph, attrs.evolve(context, read=functools.partial(read, graph)))
    if not isinstance(after, Graph) or _interface(after) != _interface(graph):
        raise IRError("it must return a graph with the same input and output types")
    has_bodies = any(isinstance(node, Control) and node.bodies for node in after.nodes)
    if item.enters_bodies or not has_bodies:
        return after

    def enter(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Control):
            return None
        read_inside = functools.partial(_read_inside, functools.partial(read, after), node)
        bodies = [run_on_all_bodies(item, body, context, read_inside) for body in node.bodies]
        return None if tuple(bodies) == node.bodies else node.with_bodies(bodies).outputs

    return after.rewrite(enter)


def _read_inside(
    read_outside: Callable[[Value], Array | None], region: Control, body: Graph, value: Value
) -> Array | None:
    """A body's fixed inputs are weights only if the region's operands are."""
    cone = Graph(body.inputs, (value,))
    if not any(isinstance(node, Input) for node in cone.nodes):  # or the reader will refuse it
        if value not in fixed_values(cone):
            return None
        used = {value, *(operand for node in cone.nodes for operand in node.inputs)}
        pairs = {
            inner: outer
            for inner, outer in zip(body.inputs, region.arguments, strict=True)
            if inner in used
        }
        (value,) = Graph(tuple(pairs), (value,)).rewrite(lambda _: None, [*pairs.values()]).outputs
    return read_outside(value)


def _interface(graph: Graph) -> object:
    return [v.type for v in graph.inputs], [v.type for v in graph.outputs], graph.sizes
