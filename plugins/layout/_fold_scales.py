"""Move a constant scale of a convolution's features, such as a batch norm's, into its weights."""

import collections
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import (
    Graph,
    Input,
    Map,
    Node,
    Op,
    Shape,
    Value,
    View,
    axes_of,
    fixed_values,
    substitute,
    variables,
)
from treadle.pipeline import Context, GraphPass

_FARTHEST = 2.0**32  # from 1, of a scale that leaves any plausible weight a normal number


@attrs.frozen
class _Affine:
    """`convolution + shift`, where the shift has one element for each feature."""

    convolution: ops.Convolution
    shift: Value | None = None


@attrs.frozen
class FoldScales(GraphPass):
    """Turn `(conv(x, w) + b) * s + t` into `conv(x, w * s) + (b * s + t)`, computed on load.

    That rounds the weights again, so a sum that cancelled exactly may no longer be zero.
    """

    name: ClassVar[str] = "fold-scales"
    approximate: ClassVar[bool] = True
    before: ClassVar[tuple[str, ...]] = ("treadle/fuse",)

    def run(self, graph: Graph, context: Context) -> Graph:
        if not any(isinstance(node, ops.Convolution) for node in graph.nodes):
            return graph
        reads = collections.Counter([*graph.outputs, *(v for n in graph.nodes for v in n.inputs)])
        fixed, originals, known = fixed_values(graph), iter(graph.nodes), dict[Value, _Affine]()

        def rewrite(node: Node) -> Value | None:
            old, affine = next(originals), None
            if isinstance(node, ops.Convolution) and old.inputs[1] in fixed:
                # A narrow type would round the scaled weights, or overflow.
                if (dtype := node.weights.dtype).kind == "f" and dtype is dtype.accumulator:
                    known[old.output()] = _Affine(node)
            elif isinstance(node, Map) and node.op in (Op.ADD, Op.SUB, Op.MUL):
                side = 1 if node.op is not Op.SUB and old.inputs[1] in known else 0
                source, other = old.inputs[side], old.inputs[1 - side]
                if source in known and reads[source] == 1:
                    affine = _compose(known[source], node.op, other, node.inputs[1 - side], fixed)
            if affine is None:
                return None
            known[old.output()] = affine
            if affine.shift is None:
                return affine.convolution.output()
            spread = _along(affine.shift, _feature_axis(affine.convolution), node.types[0].shape)
            return ops.elementwise(Op.ADD, affine.convolution.output(), spread)

        return graph.rewrite(rewrite)


def _feature_axis(node: ops.Convolution) -> int:
    return len(node.source.shape) - 1 if node.channels_last else 1


def _along(vector: Value, axis: int, shape: Shape) -> Value:
    return ops.view(vector, shape, lambda out: [out[axis]])


def _is_moderate(scale: Value) -> bool:
    """Whether it is known to be near enough to 1 to move into a sum, as 0 and infinity are not.

    A program is compiled without the values of its weights, so of those nothing is known.
    """
    cone = Graph((), (scale,))
    if any(isinstance(node, Input) for node in cone.nodes):
        return False
    sizes = abs(cone.evaluate([], {})[0])
    return bool(((sizes >= 1 / _FARTHEST) & (sizes <= _FARTHEST)).all())


def _compose(
    affine: _Affine, op: Op, old: Value, new: Value, fixed: frozenset[Value]
) -> _Affine | None:
    """The affine form after one more op, if its other operand is fixed and goes by feature."""
    node, axis = affine.convolution, _feature_axis(affine.convolution)
    match old.node, new.node:
        case View(original), View(source, axes, indices, ()) if original in fixed:
            if not all(variables(index) <= {axes[axis]} for index in indices):
                return None
        case _:
            return None
    features = axes_of([axes[axis].extent])
    located = tuple(substitute(index, {axes[axis]: features[0]}) for index in indices)
    vector = View(source, features, located).output()
    if op is Op.MUL and not _is_moderate(original):
        return None
    shift = affine.shift
    if shift is not None:
        shift = ops.elementwise(op, shift, vector)
    elif op is not Op.MUL:
        shift = vector if op is Op.ADD else ops.elementwise(Op.NEG, vector)
    if op is Op.MUL:
        weights = ops.elementwise(Op.MUL, node.weights, _along(vector, 0, node.weights.shape))
        node = attrs.evolve(node, weights=weights)
    return _Affine(node, shift)
