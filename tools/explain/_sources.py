"""Find which launches and inputs a value comes from, across loops, branches and stages."""

from collections.abc import Container

from treadle.ir import BindSize, Control, Graph, HostCall, Node, Value, View
from treadle.pipeline._planning._regions import walk_planned


class Sources:
    """Follows a value through reshapes and regions, to the launches and inputs that it is from.

    A loop's carried value counts as its first one, so that every edge points forward.
    """

    def __init__(self, graph: Graph, launched: Container[Node]) -> None:
        self._launched = launched
        self._outer = {
            inner: outer
            for node, _ in walk_planned(graph, launched)
            if isinstance(node, Control)
            for body in node.bodies
            for inner, outer in zip(body.inputs, node.arguments, strict=True)
        }

    def of(self, *values: Value) -> list[Value]:
        found: dict[Value, bool] = {}
        pending = [*reversed(values)]
        while pending:
            if (value := pending.pop()) not in found:
                earlier = self._behind(value)
                found[value] = not earlier
                pending += reversed(earlier)
        return [value for value, is_source in found.items() if is_source]

    def _behind(self, value: Value) -> list[Value]:
        node = value.node
        if value in self._outer:
            return [self._outer[value]]
        if node in self._launched or isinstance(node, HostCall):
            return []
        if isinstance(node, View | BindSize):
            return [*node.inputs]
        bodies = node.bodies if isinstance(node, Control) else ()
        return [body.outputs[value.index] for body in bodies]
