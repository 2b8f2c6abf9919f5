"""Under GPU schedules, let each result of `x[mask]` look for its element.

The definition of `Compress` is a scatter, whose updates must apply in order and so take one thread.
"""

from collections.abc import Sequence

from treadle import ops
from treadle.ir import DeviceClass, DType, Gather, Graph, Node, Op, Value
from treadle.pipeline import Context


def pack_by_searching(graph: Graph, context: Context) -> Graph:
    return graph.rewrite(_searched) if context.traits.device_class is DeviceClass.GPU else graph


def _searched(node: Node) -> Sequence[Value] | None:
    """Result `k` is the first element at which the running count of the mask exceeds `k`."""
    if not isinstance(node, ops.Compress):
        return None
    shape, axis, length = node.source.shape, node.axis, node.mask.type.size
    ones = ops.cast(ops.reshape(node.mask, [length]), DType.INT64)
    running = ops.scan(ops.Fold(Op.ADD), ones, 0)
    places = ops.BinarySearch(running, ops.arange(node.count), True).output()
    is_right = ops.equal(ops.reduce(ops.Fold(Op.ADD), ones, [0]), ops.size_value(node.count))
    merged = ops.reshape(
        node.source, (*shape[:axis], length, *shape[axis + len(node.mask.shape) :])
    )
    # If the count is too great, a search ends past the last element. The check must report that.
    roomy = ops.pad(merged, [(0, int(k == axis)) for k in range(len(merged.shape))])
    return [ops.check(Gather(roomy, places, axis).output(), is_right, node.failure.message)]
