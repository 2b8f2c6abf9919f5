"""Keep the channels last from one convolution to the next, or from an input that has them so.

A value in a region is stored with its channel axis moved to the end, and its readers get a view
that moves it back. The next op of the region undoes that view, so only at an edge is one left:

    relu(conv(x))  ->  back(relu(conv_last(forth(x))))
"""

from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import (
    Check,
    Gather,
    Graph,
    Map,
    Node,
    Reduce,
    Scan,
    Scatter,
    Value,
    View,
    fixed_values,
    flatten,
    specialise,
    stride,
    variables,
)
from treadle.pipeline import Context, GraphPass
from treadle.plugins.layout._fold_views import FoldViews
from treadle.schedule import Group

_CONVOLUTIONS = (ops.Convolution, ops.TransposedConvolution)
_WIDE = 8  # features, which fill a vector


@attrs.frozen
class ChannelsLast(GraphPass):
    """Store convolutions, and the ops around them, with their channels last."""

    name: ClassVar[str] = "channels-last"
    before: ClassVar[tuple[str, ...]] = ("treadle/fuse",)

    def run(self, graph: Graph, context: Context) -> Graph:
        images = _images_with_channels_last(graph)
        if not images and not any(map(_is_channels_first, graph.nodes)):
            return graph
        graph = FoldViews().run(graph, context)
        starts, originals, region = _starts(graph, context), iter(graph.nodes), _Region(images)
        return graph.rewrite(lambda node: region.rewrite(node, next(originals) in starts))


def _images_with_channels_last(graph: Graph) -> set[Value]:
    """The inputs of 2-D or 3-D images that the graph reads with their last axis moved second."""
    images = {value for value in graph.inputs if len(value.shape) in (4, 5)}
    if not images or not any(isinstance(node, Reduce | Gather | Scatter) for node in graph.nodes):
        return set()
    found = set()
    for view in graph.nodes:
        if isinstance(view, View) and view.source in images and view.source.shape[-1] != 1:
            moved = _from_end(view.source, 1).node
            if isinstance(moved, View) and (view.axes, view.indices) == (moved.axes, moved.indices):
                found.add(view.source)
    return found - fixed_values(graph) if found else found


def _is_channels_first(node: Node) -> bool:
    return isinstance(node, _CONVOLUTIONS) and not node.channels_last


def _starts(graph: Graph, context: Context) -> set[Node]:
    """The convolutions that start a region, and the maps that lead up to them.

    Moving the channels there and back takes two transposes. A network repays them, and a single
    layer does not, if it has a direct kernel and its source does not have its channels last.
    """
    layers = [node for node in graph.nodes if isinstance(node, ops.Convolution)]
    is_network = sum(not node.is_depthwise and _is_wide(node) for node in layers) > 1

    def gains(node: Node) -> bool:
        if _has_channels_last(node.inputs[0]):
            return True
        if not isinstance(node, ops.Convolution):
            return False
        scheduler = None if is_network else context.scheduler_for(Group(Graph.of(node)))
        return scheduler is None or scheduler.name != "direct-convolution"

    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in found or (_is_channels_first(node) and gains(node)):
            sources = node.inputs if node in found else node.inputs[:1]
            found.add(node)
            found.update(value.node for value in sources if isinstance(value.node, Map))
    return found


def _is_wide(node: ops.Convolution) -> bool:
    return specialise(node.weights.shape[0]) >= _WIDE


def _has_channels_last(value: Value) -> bool:
    """Whether it comes, through maps, from a view of an array whose last axis is the channels."""
    while isinstance(value.node, Map):
        whole = (v for v in value.node.inputs if not getattr(v.node, "broadcast_axes", ()))
        value = next(whole, value.node.inputs[0])
    view = value.node
    if not isinstance(view, View) or value.shape[1] == 1:
        return False
    return stride(flatten(view.indices, view.source.shape), view.axes[1]) == 1


def _to_end(value: Value, axis: int) -> Value:
    order = [k for k in range(len(value.shape)) if k != axis]
    moved = ops.transpose(value, [*order, axis])
    return FoldViews().rewrite(moved.node) or moved


def _from_end(value: Value, axis: int) -> Value:
    order = list(range(len(value.shape) - 1))
    return ops.transpose(value, [*order[:axis], len(order), *order[axis:]])


class _Region:
    def __init__(self, stored: set[Value]) -> None:
        self._stored = stored

    def rewrite(self, node: Node, starts: bool) -> Sequence[Value] | Value | None:
        if isinstance(node, View):
            return FoldViews().rewrite(node)
        axis = 1 if starts else self._channel_axis(node)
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
        for value in node.inputs[:1] if isinstance(node, (Gather, *_CONVOLUTIONS)) else node.inputs:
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
        case ops.Convolution() | ops.TransposedConvolution() if not node.channels_last:
            if axis != 1:
                return None
            return attrs.evolve(node, source=_to_end(node.source, 1), channels_last=True).outputs, 1
        case Gather(table, positions, along) if along != axis:
            gathered = Gather(_to_end(table, axis), positions, shifted(along), place=node.place)
            return gathered.outputs, axis + len(positions.shape) - 1 if along < axis else axis
        case Scatter() if node.axis != axis and node.indices.shape == node.updates.shape:
            base, indices, updates = (_to_end(value, axis) for value in node.inputs)
            along = shifted(node.axis)
            return Scatter(base, indices, updates, along, node.op, place=node.place).outputs, axis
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
