"""A graph with a value for each input, and the parts that can be cut out of it."""

import functools
import time
from collections.abc import Collection, Container, Sequence

import attrs
import numpy as np

from treadle import IRError
from treadle.diagnosis._budget import Budget
from treadle.diagnosis._regions import (
    Sizes,
    Step,
    all_nodes,
    bodies_of,
    rewrite_all,
    spied,
    stepped,
)
from treadle.ir import (
    Array,
    Control,
    Fused,
    Graph,
    Input,
    Node,
    Size,
    Value,
    fixed_values,
    sizes_in,
    without_complex,
)
from treadle.ir._graphs._control import in_order
from treadle.ir._graphs._without_complex import as_complex
from treadle.ir._verify import verify_graph
from treadle.pipeline._weight_reader import WeightReader
from treadle.runtime._compiling._compiler import Request
from treadle.runtime._memory._interleaved import interleaved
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

    def without_complex(self) -> "Case":
        """The case as passes get it, with the parts of each complex array along a last axis."""
        arrays = tuple(np.asarray(interleaved(array)) for array in self.arrays)
        return Case(without_complex(self.graph), arrays, self.sizes)

    def results(self, outputs: Sequence[Array]) -> list[Array]:
        """Its outputs, given those of `without_complex()`."""
        return [
            as_complex(np.ascontiguousarray(array)) if value.dtype.kind == "c" else array
            for value, array in zip(self.graph.outputs, outputs, strict=True)
        ]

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

    @functools.cached_property
    def ops(self) -> int:
        return sum(1 for _ in all_nodes(self.graph))

    @property
    def _known(self) -> dict[Size, int]:
        return dict(zip(self.graph.sizes, self.sizes, strict=True))

    def evaluate(self, graph: Graph, budget: Budget | None = None) -> list[Array]:
        """The outputs of a graph with the same inputs, according to NumPy.

        A loop may take any time, so the budget can cut a graph with regions off.
        """
        sizes = dict(zip(graph.sizes, self.sizes, strict=True))
        if budget and any(map(bodies_of, graph.nodes)):
            graph = stepped(graph, watch=lambda *_: budget.check())
        return [np.asarray(result, order="C") for result in graph.evaluate(self.arrays, sizes)]

    def walk(self, step: Step, shut: Container[Node] = ()) -> list[Array]:
        """The outputs, where `step` computes each node, and each region in `shut` as a whole."""
        return stepped(self.graph, step, shut=shut).evaluate(self.arrays, self._known)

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
        graph = rewrite_all(self.graph, lambda n: n.decompose() if isinstance(n, Fused) else None)
        return attrs.evolve(self, graph=graph)

    def part(
        self, nodes: Collection[Node], outputs: Sequence[Value] | None, budget: Budget
    ) -> "Case | None":
        """These nodes alone. What they read from the others comes in with the value that it had.

        So does a run-time size. There is no such part if it would also bind that size itself.
        """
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
        used = frozenset[Size]().union(*(sizes_in(e) for v in sources for e in v.shape))
        found = [v for node in graph.nodes if isinstance(node, Control) for v in node.outputs]
        witnesses = {e: v for v in found for e in v.shape if e in used and e not in graph.sizes}
        bound = in_order(used.intersection(witnesses))
        cut = Graph(sources, tuple(outputs), graph.sizes + bound).rewrite(lambda _: None, inputs)
        try:
            verify_graph(cut)
        except IRError:
            return None
        wanted = (*sources, *(witnesses[size] for size in bound))
        arrays = self.evaluate(attrs.evolve(graph, outputs=wanted), budget)
        pairs = zip(bound, arrays[len(sources) :], strict=True)
        lengths = (array.shape[witnesses[size].shape.index(size)] for size, array in pairs)
        return Case(cut, tuple(arrays[: len(sources)]), (*self.sizes, *lengths))

    def inside(self, region: Control, budget: Budget) -> list["Case"]:
        """The body of one of the graph's regions as a case, for a few of the times that it runs.

        Of a loop's trips, those are 0, 1, 2, 4, 8 and so on, and the last.
        """
        operands = self.evaluate(attrs.evolve(self.graph, outputs=region.inputs), budget)
        runs: list[Case] = []
        count = 0

        def hear(body: Graph, inputs: Sequence[Array], sizes: Sizes) -> None:
            nonlocal count
            if (count - 1).bit_count() > 1:  # the trip before this one is kept only as the last
                runs.pop()
            arrays = tuple(np.asarray(array, order="C") for array in inputs)
            runs.append(Case(body, arrays, tuple(sizes[size] for size in body.sizes)))
            count += 1

        spied(region, hear, lambda *_: budget.check()).evaluate(operands, self._known)
        return [*runs[:2], *reversed(runs[2:])]
