"""A graph with a value for each input, and the parts that can be cut out of it."""

import functools
import time
from collections.abc import Callable, Collection, Sequence

import attrs
import numpy as np

from treadle.ir import Array, Fused, Graph, Input, Node, Value, fixed_values
from treadle.pipeline._weight_reader import WeightReader
from treadle.runtime._compiling._compiler import Request
from treadle.runtime._running._weights import Weights


@attrs.frozen(eq=False)
class Case:
    """`arrays` go with the graph's inputs, weights included, and `sizes` with its sizes."""

    graph: Graph
    arrays: tuple[Array, ...]
    sizes: tuple[int, ...] = ()

    @classmethod
    def of(cls, request: Request) -> "Case":
        return cls(request.graph, tuple(request.inputs()), request.sizes)

    def request(self) -> Request:
        fixed = fixed_values(Graph(self.graph.inputs, ()))
        weights = {
            k: (str(k), self.arrays[k]) for k, v in enumerate(self.graph.inputs) if v in fixed
        }
        arguments = [array for k, array in enumerate(self.arrays) if k not in weights]
        return Request(self.graph, Weights(weights), arguments, self.sizes)

    @functools.cached_property
    def weights(self) -> WeightReader:
        """For the graph passes that read their values."""
        return WeightReader(dict(enumerate(self.arrays)))

    def evaluate(self, graph: Graph) -> list[Array]:
        """The outputs of a graph with the same inputs, according to NumPy."""
        results = graph.evaluate(self.arrays, dict(zip(graph.sizes, self.sizes, strict=True)))
        return [np.asarray(result, order="C") for result in results]

    def apply(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        sizes = dict(zip(self.graph.sizes, self.sizes, strict=True))
        return [np.asarray(result) for result in node.evaluate(operands, sizes)]

    def walk(self, step: Callable[[Node, list[Array]], list[Array]]) -> list[Array]:
        """The outputs, where `step` gives each node's results from its operands."""
        return self.graph._walk(self.arrays, step)

    @functools.cached_property
    def reference(self) -> tuple[list[Array], float]:
        """The outputs according to NumPy, and the seconds that they took."""
        start = time.monotonic()
        return self.evaluate(self.graph), time.monotonic() - start

    def adopt_reference(self, reference: tuple[list[Array], float]) -> None:
        """Keep what another process has worked out, so that later ones need not do so again."""
        object.__setattr__(self, "reference", reference)

    @property
    def expected(self) -> list[Array]:
        return self.reference[0]

    @property
    def reference_seconds(self) -> float:
        return self.reference[1]

    def unfused(self) -> "Case":
        """The same program, with the ops of each group in the group's place."""
        graph = self.graph.rewrite(lambda n: n.decompose() if isinstance(n, Fused) else None)
        return attrs.evolve(self, graph=graph)

    def part(self, nodes: Collection[Node], outputs: Sequence[Value] | None = None) -> "Case":
        """These nodes alone. What they read from the others comes in with the value that it had."""
        graph, kept = self.graph, set(nodes)
        if outputs is None:
            read = {v for node in graph.nodes if node not in kept for v in node.inputs}
            read.update(graph.outputs)
            outputs = [v for n in graph.nodes if n in kept for v in n.outputs if v in read]
        edge = {v: None for node in nodes for v in node.inputs if v.node not in kept}
        reached = Graph(tuple(edge), tuple(outputs)).nodes
        sources = tuple(dict.fromkeys(v for node in reached for v in node.inputs if v in edge))
        fixed = fixed_values(graph)
        inputs = [
            v if isinstance(v.node, Input) else Input(v.type, v in fixed).output() for v in sources
        ]
        cut = Graph(sources, tuple(outputs), graph.sizes).rewrite(lambda _: None, inputs)
        return Case(cut, tuple(self.evaluate(attrs.evolve(graph, outputs=sources))), self.sizes)
