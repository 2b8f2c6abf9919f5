"""Check a plugin's ops one by one, so that no built-in step is blamed for them."""

import collections
from collections.abc import Sequence

import attrs
import numpy as np

from treadle import InputError, IRError
from treadle.diagnosis._case import Case
from treadle.diagnosis._regions import Sizes, all_nodes
from treadle.diagnosis._rounding import mismatch
from treadle.ir import Array, Composite, Graph, Node
from treadle.pipeline import digest
from treadle.pipeline._registry import foreign_op
from treadle.pipeline._runner import blaming

_RUNS_CHECKED = 3  # of an op in a loop


def check_foreign_ops(case: Case, tolerance: float) -> None:
    """Raise an error that names the first op that fails, or disagrees with its decomposition."""

    runs = collections.Counter[Node]()

    def step(node: Node, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        if not (entry := foreign_op(node)):
            return node.evaluate(operands, sizes)
        runs[node] += 1
        if runs[node] > _RUNS_CHECKED:
            with blaming("op", entry, InputError):
                return node.evaluate(operands, sizes)
        given = dict(zip(node.inputs, map(np.asarray, operands), strict=True))
        graph = Graph(tuple(given), node.outputs, tuple(sizes))
        alone = Case(graph, tuple(given.values()), tuple(sizes.values()))
        with blaming("op", entry, InputError):  # it may refuse the data
            digest(graph)
            results = alone.expected
            if isinstance(node, Composite) and type(node).decompose is not Composite.decompose:
                parts = attrs.evolve(graph, outputs=tuple(node.decompose()))
                if how := mismatch(alone, alone.evaluate(parts), tolerance):
                    raise IRError(f"'decompose' disagrees with 'evaluate': {how}")
        return results

    if any(map(foreign_op, all_nodes(case.graph))):
        case.walk(step)
