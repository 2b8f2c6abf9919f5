"""The `decompose` and `fuse` passes."""

from typing import ClassVar

import attrs

from treadle.ir import Fused, Graph, Node, Value
from treadle.pipeline import Context, GraphPass, decompose_unaccepted
from treadle.plugins.fuse._blocks import compute_in_blocks
from treadle.plugins.fuse._clusters import Clustering
from treadle.plugins.fuse._early_reads import copy_early_reads
from treadle.plugins.fuse._joins import join_on_host
from treadle.plugins.fuse._outer import copy_outer_ops, transpose_outer_operands
from treadle.plugins.fuse._parallel_packing import pack_by_searching
from treadle.plugins.fuse._squares import reduce_rows_first


@attrs.frozen
class Decompose(GraphPass):
    """Replace each composite op that no scheduler takes whole by its definition."""

    name: ClassVar[str] = "decompose"

    max_parts: int = attrs.field(default=32, validator=attrs.validators.gt(0))
    """Under CPU schedules, NumPy joins any more arguments, or slices of them, than this."""

    def run(self, graph: Graph, context: Context) -> Graph:
        graph = pack_by_searching(graph, context)
        return decompose_unaccepted(join_on_host(graph, context, self.max_parts), context)


@attrs.frozen
class Fuse(GraphPass):
    """Merge nodes into groups, as far as some scheduler accepts them."""

    name: ClassVar[str] = "fuse"

    max_inputs: int = attrs.field(default=32, validator=attrs.validators.gt(0))
    """The most arrays that a group may read. OpenCL promises room for 128 pointers in all."""
    max_ops: int = attrs.field(default=64, validator=attrs.validators.gt(0))
    """The most ops in a group, views aside. It keeps compile time linear in the graph."""
    max_square: int = attrs.field(default=1 << 24, validator=attrs.validators.gt(0))
    """The most bytes to store of a value that is far larger than its operands, and is only reduced.
    A larger one is computed a block of rows at a time."""

    def run(self, graph: Graph, context: Context) -> Graph:
        graph = reduce_rows_first(decompose_unaccepted(graph, context), self.max_square)
        graph = copy_early_reads(transpose_outer_operands(copy_outer_ops(graph)))
        clustering = Clustering(graph, context, self.max_inputs, self.max_ops)
        steps = list(clustering.steps())
        stored = [value for _, subgraph in steps if subgraph for value in subgraph.outputs]
        blocked = compute_in_blocks(graph, stored, context.traits, self.max_square)
        if blocked is not graph:
            graph, clustering = blocked, Clustering(blocked, context, self.max_inputs, self.max_ops)
            steps = list(clustering.steps())
        new: dict[Value, Value] = {}
        made: dict[Node, Node] = {}
        for last, subgraph in steps:
            node = Fused.cut(subgraph, clustering.fixed) if subgraph else last
            made[last] = node.with_inputs([new.get(value, value) for value in node.inputs])
            new.update(zip((subgraph or last).outputs, made[last].outputs, strict=True))
        for producer, consumer, obstacle in clustering.boundaries() if context.takes_notes else ():
            context.note(obstacle.reason, made[producer], made[consumer], details=obstacle.refusals)
        return attrs.evolve(graph, outputs=tuple(new.get(v, v) for v in graph.outputs))
