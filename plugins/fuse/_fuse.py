"""The `decompose` and `fuse` passes."""

from typing import ClassVar

import attrs

from treadle.ir import Fused, Graph, Node, Value
from treadle.pipeline import Context, GraphPass, decompose_unaccepted
from treadle.plugins.fuse._clusters import Clustering
from treadle.plugins.fuse._early_reads import copy_early_reads
from treadle.plugins.fuse._joins import join_on_host
from treadle.plugins.fuse._outer import copy_outer_ops


@attrs.frozen
class Decompose(GraphPass):
    """Replace each composite op that no scheduler takes whole by its definition."""

    name: ClassVar[str] = "decompose"

    max_parts: int = attrs.field(default=32, validator=attrs.validators.gt(0))
    """Under CPU schedules, NumPy joins any more arguments, or slices of them, than this."""

    def run(self, graph: Graph, context: Context) -> Graph:
        return decompose_unaccepted(join_on_host(graph, context, self.max_parts), context)


@attrs.frozen
class Fuse(GraphPass):
    """Merge nodes into groups, as far as some scheduler accepts them."""

    name: ClassVar[str] = "fuse"

    max_inputs: int = attrs.field(default=32, validator=attrs.validators.gt(0))
    """The most arrays that a group may read. OpenCL promises room for 128 pointers in all."""
    max_ops: int = attrs.field(default=64, validator=attrs.validators.gt(0))
    """The most ops in a group, views aside. It keeps compile time linear in the graph."""

    def run(self, graph: Graph, context: Context) -> Graph:
        graph = copy_early_reads(copy_outer_ops(decompose_unaccepted(graph, context)))
        clustering = Clustering(graph, context, self.max_inputs, self.max_ops)
        new: dict[Value, Value] = {}
        made: dict[Node, Node] = {}
        for last, subgraph in clustering.steps():
            node = Fused.cut(subgraph, clustering.fixed) if subgraph else last
            made[last] = node.with_inputs([new.get(value, value) for value in node.inputs])
            new.update(zip((subgraph or last).outputs, made[last].outputs, strict=True))
        for producer, consumer, obstacle in clustering.boundaries() if context.takes_notes else ():
            context.note(obstacle.reason, made[producer], made[consumer], details=obstacle.refusals)
        return attrs.evolve(graph, outputs=tuple(new.get(v, v) for v in graph.outputs))
