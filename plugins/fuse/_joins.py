"""Make a large concatenation from updates of one buffer, which the parts' producers write directly.

Its definition tests each element against every part. That fuses with a reader, so it is kept unless
the result goes to memory anyway: as an output, or because there are too many parts for one kernel.
"""

from collections.abc import Sequence

from treadle import ops
from treadle.ir import Graph, Index, Node, Value, product
from treadle.pipeline import Context
from treadle.schedule import Group

_FUSED_PARTS = 16
_LEAST_PART = 4096  # elements, to repay a kernel of its own
_LEAST_RUN = 64  # neighbouring elements of a part, so that a cache line is written once


def join_by_updates(graph: Graph, context: Context) -> Graph:
    chosen = {
        node
        for node in graph.nodes
        if isinstance(node, ops.Concat)
        and (len(node.parts) > _FUSED_PARTS or node.output() in graph.outputs)
        and _has_large_parts(node)
        and not context.scheduler_for(Group(Graph.of(node)))
    }
    # Between convolutions, `channels-last` can move the axes of a select, but not of an update.
    if not chosen or any(isinstance(node, ops.Convolution) for node in graph.nodes):
        return graph
    originals = iter(graph.nodes)

    def rewrite(node: Node) -> Value | None:
        if next(originals) not in chosen or not isinstance(node, ops.Concat):
            return None
        joined = _updates(node)
        return joined if context.scheduler_for(Group(Graph.of(joined.node))) else None

    return graph.rewrite(rewrite)


def _has_large_parts(node: ops.Concat) -> bool:
    """With two parts, the tests cost less than clearing the buffer."""

    def is_at_least(extent: Index, least: int) -> bool:
        return isinstance(extent, int) and extent >= least

    return len(node.parts) > 2 and all(
        is_at_least(part.type.size, _LEAST_PART)
        and is_at_least(product(part.shape[node.axis :]), _LEAST_RUN)
        for part in node.parts
    )


def _updates(node: ops.Concat) -> Value:
    (type_,), axis = node.types, node.axis
    joined = ops.broadcast_to(ops.constant(0, type_.dtype), type_.shape)
    start: Index = 0

    def locate(at: Sequence[Index]) -> Sequence[Index]:
        return (*at[:axis], at[axis] + start, *at[axis + 1 :])

    for part in node.parts:
        joined = ops.update(joined, part, locate)
        start += part.shape[axis]
    return joined
