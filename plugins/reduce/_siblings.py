"""Join reductions that read the same elements, so that they take one pass."""

import itertools
from typing import ClassVar

import attrs

from treadle.ir import Graph, Map, Node, Opaque, Reduce, Value, View, fixed_values
from treadle.ops import Together
from treadle.pipeline import Context, GraphPass

_REACH = 32  # how many values before a reduction are searched for one that a sibling reads


@attrs.frozen
class MergeReductions(GraphPass):
    """Give reductions of one input over the same axes one loop nest."""

    name: ClassVar[str] = "merge-reductions"
    before: ClassVar[tuple[str, ...]] = ("treadle/fuse",)

    max_siblings: int = attrs.field(default=8, validator=attrs.validators.gt(0))
    """The most reductions in one nest. Each keeps its state in registers."""

    def run(self, graph: Graph, context: Context) -> Graph:
        # Reductions with equally many before them cannot depend on one another.
        depths: dict[Node, int] = {}
        for node in graph.nodes:
            before = max((depths.get(value.node, 0) for value in node.inputs), default=0)
            depths[node] = before + 1 if isinstance(node, Reduce | Opaque) else before
        families = self._families(graph, depths)
        new: dict[Value, Value] = {}
        # At each depth the reductions come first, since the other nodes there may read them.
        order = sorted(graph.nodes, key=lambda n: (depths[n], not isinstance(n, Reduce | Opaque)))
        for node in order:
            if node.output() in new:
                continue
            if len(family := families.get(node, [])) > 1:
                operands = [new.get(value, value) for member in family for value in member.operands]
                dtypes = tuple(tuple(v.dtype for v in member.operands) for member in family)
                reducer = Together(tuple(member.reducer for member in family), dtypes)
                outputs = Reduce(reducer, tuple(operands), family[0].axes).outputs
                new.update(zip((v for m in family for v in m.outputs), outputs, strict=True))
            else:
                rebuilt = node.with_inputs([new.get(value, value) for value in node.inputs])
                new.update(zip(node.outputs, rebuilt.outputs, strict=True))
        return attrs.evolve(graph, outputs=tuple(new.get(v, v) for v in graph.outputs))

    def _families(self, graph: Graph, depths: dict[Node, int]) -> dict[Node, list[Reduce]]:
        fixed, families = fixed_values(graph), dict[Node, list[Reduce]]()
        by_read: dict[object, list[Reduce]] = {}
        for node in graph.nodes:
            if isinstance(node, Reduce):
                keys = [(v, node.axes, depths[node], node.output() in fixed) for v in _reads(node)]
                known = (by_read[key] for key in keys if key in by_read)
                families[node] = next((f for f in known if len(f) < self.max_siblings), [])
                families[node].append(node)
                by_read.update(dict.fromkeys(keys, families[node]))
        return families


def _reads(node: Reduce) -> list[Value]:
    """The whole arrays that go into a reduction element by element."""
    found = list(dict.fromkeys(node.operands))
    for value in itertools.islice(found, _REACH):
        if isinstance(value.node, Map):
            found += [operand for operand in value.node.operands if operand not in found]
    return [v for v in found if not (isinstance(v.node, View) and v.node.broadcast_axes)]
