"""Keep the channels last from one convolution to the next.

A value in a region is stored with its channel axis moved to the end, and its readers get a view
that moves it back. The next op of the region undoes that view, so only at an edge is one left:

    relu(conv(x))  ->  back(relu(conv_last(forth(x))))
"""

from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import Check, Gather, Graph, Map, Node, Reduce, Scan, Value, View, stride, variables
from treadle.pipeline import Context, GraphPass
from treadle.plugins.layout._fold_views import FoldViews


@attrs.frozen
class ChannelsLast(GraphPass):
    """Store convolutions, and the ops around them, with their channels last."""

    name: ClassVar[str] = "channels-last"
    before: ClassVar[tuple[str, ...]] = ("treadle/fuse",)

    def run(self, graph: Graph, context: Context) -> Graph:
        if not any(map(_is_channels_first, graph.nodes)):
            return graph
        graph = FoldViews().run(graph, context)
        feeding, originals, region = _feeding(graph), iter(graph.nodes), _Region()
        return graph.rewrite(lambda node: region.rewrite(node, next(originals) in feeding))


def _is_channels_first(node: Node) -> bool:
    return isinstance(node, ops.Convolution) and not node.channels_last


def _feeding(graph: Graph) -> set[Node]:
    """The maps that lead up to a convolution, with no other op between."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in found or _is_channels_first(node):
            sources = node.inputs if node in found else node.inputs[:1]
            found.update(value.node for value in sources if isinstance(value.node, Map))
    return found


def _to_end(value: Value, axis: int) -> Value:
    order = [k for k in range(len(value.shape)) if k != axis]
    moved = ops.transpose(value, [*order, axis])
    return FoldViews().rewrite(moved.node) or moved


def _from_end(value: Value, axis: int) -> Value:
    order = list(range(len(value.shape) - 1))
    return ops.transpose(value, [*order[:axis], len(order), *order[axis:]])


class _Region:
    def __init__(self) -> None:
        self._stored: set[Value] = set()

    def rewrite(self, node: Node, feeds_convolution: bool) -> Sequence[Value] | Value | None:
        if isinstance(node, View):
            return FoldViews().rewrite(node)
        axis = 1 if _is_channels_first(node) or feeds_convolution else self._channel_axis(node)
        if axis is None or (moved := _moved(node, axis)) is None:
            return None
        outputs, place = moved
        self._stored.update(outputs)
        return outputs if place is None else [_from_end(value, place) for value in outputs]

    def _channel_axis(self, node: Node) -> int | None:
        """The axis along which the node's operands run through the channels of the region.

        A map's operands are already broadcast to its rank, so all of them count axes alike. One
        that is repeated along some axis is cheap to read in any order, and has no say.
        """
        for value in node.inputs[:1] if isinstance(node, Gather) else node.inputs:
            if value in self._stored and value.shape:
                return len(value.shape) - 1
            view = value.node
            if not isinstance(view, View) or view.source not in self._stored or not view.indices:
                continue
            if view.broadcast_axes:
                continue
            *others, last = view.indices
            elsewhere = {var for index in others for var in variables(index)}
            own = [k for k, axis in enumerate(view.axes) if axis in variables(last) - elsewhere]
            if own:
                return max(own, key=lambda k: (stride(last, view.axes[k]) == 1, k))
        return None


def _moved(node: Node, axis: int) -> tuple[Sequence[Value], int | None] | None:
    """The node's outputs with this axis of its operands last, and where that axis belongs."""

    def shifted(other: int) -> int:
        if other == axis:
            return len(node.inputs[0].shape) - 1
        return other - 1 if other > axis else other

    match node:
        case ops.Convolution() if _is_channels_first(node):
            return attrs.evolve(node, source=_to_end(node.source, 1), channels_last=True).outputs, 1
        case Gather(table, positions, along) if along != axis:
            gathered = Gather(_to_end(table, axis), positions, shifted(along), place=node.place)
            return gathered.outputs, axis + len(positions.shape) - 1 if along < axis else axis
        case Check():
            return node.with_inputs([_to_end(value, axis) for value in node.inputs]).outputs, axis
        case Map() | Scan() | Reduce():
            operands = tuple(_to_end(value, axis) for value in node.operands)
        case _:
            return None
    if isinstance(node, Map):
        return attrs.evolve(node, operands=operands).outputs, axis
    if isinstance(node, Scan):
        return Scan(node.reducer, operands, shifted(node.axis)).outputs, axis
    axes = tuple(map(shifted, node.axes))
    if list(axes) != sorted(axes) and not isinstance(node.reducer, ops.Fold | ops.Welford):
        return None  # the reducer may count positions
    place = None if axis in node.axes else axis - sum(other < axis for other in node.axes)
    return Reduce(node.reducer, operands, tuple(sorted(axes))).outputs, place
