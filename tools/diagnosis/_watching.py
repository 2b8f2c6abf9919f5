"""Evaluate a graph on the reference, and hear of each node, in loops, branches and stages too."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs

from treadle.ir import Array, Control, Graph, Node, Size

Watch: TypeAlias = Callable[[Node, Sequence[Array], Mapping[Size, int]], None]
"""Hears of a node, with its operands and the known sizes, each time before the node runs."""


@attrs.frozen(eq=False)
class _Watched(Graph):
    watch: Watch = attrs.field(kw_only=True)
    _regions: dict[Control, Control] = attrs.field(init=False, factory=dict)

    def evaluate(self, inputs: Sequence[Array], sizes: Mapping[Size, int]) -> list[Array]:
        return self._walk(inputs, functools.partial(self._step, sizes))

    def _step(self, sizes: Mapping[Size, int], node: Node, arrays: list[Array]) -> Sequence[Array]:
        self.watch(node, arrays, sizes)
        if isinstance(node, Control):
            if node not in self._regions:
                self._regions[node] = node.with_bodies(
                    [watched(b, self.watch) for b in node.bodies]
                )
            node = self._regions[node]
        return node.evaluate(arrays, sizes)


def watched(graph: Graph, watch: Watch) -> Graph:
    """The same graph, but its `evaluate` calls `watch`. That may raise, to stop it."""
    return _Watched(graph.inputs, graph.outputs, graph.sizes, watch=watch)
