"""Turn `x @ q, x @ k, x @ v` into slices of one product, `x @ concatenate([q, k, v], 1)`."""

import attrs

from treadle import ops
from treadle.ir import Graph, Node, Value, fixed_values
from treadle.pipeline import Context, GraphPass, hook

TREADLE_API = 1


@attrs.frozen
class MergeMatmuls(GraphPass):
    """Merge matrix products that share their left operand."""

    name = "merge-matmuls"
    before = ("treadle/fuse",)

    max_columns: int = attrs.field(default=4096, validator=attrs.validators.gt(0))
    """The most columns that a merged product may have."""
    arguments: bool = False
    """Whether to join arguments too. Weights are joined once, but these in every call."""

    def run(self, graph: Graph, context: Context) -> Graph:
        families = self._families(graph)
        new: dict[Value, Value] = {}
        for node in graph.nodes:
            if node.output() in new:
                continue
            inputs = [new.get(value, value) for value in node.inputs]
            if len(family := families.get(node, [])) > 1:
                products = _merged(inputs[0], [new.get(m.right, m.right) for m in family])
                new.update(zip((m.output() for m in family), products, strict=True))
            else:
                new.update(zip(node.outputs, node.with_inputs(inputs).outputs, strict=True))
        return attrs.evolve(graph, outputs=tuple(new.get(v, v) for v in graph.outputs))

    def _families(self, graph: Graph) -> dict[Node, list[ops.MatMul]]:
        """For each product that may be merged, those that it goes with."""
        # No such right operand can depend on a sibling, so all are ready when the first runs.
        fixed = fixed_values(graph)
        ready = fixed | set(graph.inputs) if self.arguments else fixed
        families: dict[Node, list[ops.MatMul]] = {}
        latest: dict[Value, list[ops.MatMul]] = {}
        for node in graph.nodes:
            match node:
                case ops.MatMul(left, Value(shape=(_, int(columns))) as right) if (
                    right in ready and left not in fixed
                ):
                    family = latest.get(left, [])
                    if columns + sum(m.right.shape[1] for m in family) > self.max_columns:
                        family = []
                    family.append(node)
                    latest[left] = families[node] = family
        return families


def _merged(left: Value, rights: list[Value]) -> list[Value]:
    whole = ops.matmul(left, ops.concatenate(rights, 1))
    products, start = [], 0
    for right in rights:
        products.append(ops.slice_axis(whole, -1, start, start + right.shape[1]))
        start += right.shape[1]
    return products


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [MergeMatmuls]
