"""Check a plugin's ops one by one, so that no built-in step is blamed for them."""

import attrs

from treadle import InputError, IRError
from treadle.diagnosis._case import Case
from treadle.diagnosis._rounding import mismatch
from treadle.ir import Array, Composite, Graph, Node
from treadle.pipeline import digest
from treadle.pipeline._registry import foreign_op
from treadle.pipeline._runner import blaming


def check_foreign_ops(case: Case, tolerance: float) -> None:
    """Raise an error that names the first op that fails, or disagrees with its decomposition."""

    def step(node: Node, operands: list[Array]) -> list[Array]:
        if not (entry := foreign_op(node)):
            return case.apply(node, operands)
        given = dict(zip(node.inputs, operands, strict=True))
        graph = Graph(tuple(given), node.outputs, case.graph.sizes)
        alone = Case(graph, tuple(given.values()), case.sizes)
        with blaming("op", entry, InputError):  # it may refuse the data
            digest(graph)
            results = alone.expected
            if isinstance(node, Composite) and type(node).decompose is not Composite.decompose:
                parts = attrs.evolve(graph, outputs=tuple(node.decompose()))
                if how := mismatch(alone, alone.evaluate(parts), tolerance):
                    raise IRError(f"'decompose' disagrees with 'evaluate': {how}")
        return results

    if any(map(foreign_op, case.graph.nodes)):
        case.walk(step)
