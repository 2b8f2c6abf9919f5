"""Fold constants, apply identities that change no bit, and merge equal nodes.

Dead code needs no rule: a graph is only what its outputs reach.
"""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import (
    Check,
    Constant,
    Control,
    DType,
    Graph,
    Map,
    Node,
    Op,
    Value,
    View,
    fixed_values,
)
from treadle.pipeline import Context, GraphPass, digest


@attrs.frozen
class Simplify(GraphPass):
    """Fold constants, merge common subexpressions and drop dead code."""

    name: ClassVar[str] = "simplify"

    max_folded: int = 1024
    """The most elements that a folded constant may have. Larger ones are computed on load."""

    def run(self, graph: Graph, context: Context) -> Graph:
        seen: dict[object, Node] = {}
        first_regions: dict[object, Node] = {}

        def merge(node: Node) -> Sequence[Value]:
            # Hashing a region takes all its bodies, so that waits until another may be its twin.
            if isinstance(node, Control):
                first = first_regions.setdefault((type(node), node.inputs), node)
                if first is node:
                    return node.outputs
                merge_by_key(first)
            return merge_by_key(node)

        def merge_by_key(node: Node) -> Sequence[Value]:
            if isinstance(node, Map | View | Constant):
                attributes: object = tuple(node.attributes.values())
            else:  # the attributes may hold floats, for which == is not enough
                attributes = digest((graph.sizes, node.attributes))
            # The hash names no size, and two regions may bind different ones.
            key = type(node), node.inputs, attributes, isinstance(node, Control) and node.binds
            return seen.setdefault(key, node).outputs

        checked: set[Value] = set()  # the results of checks, and all that is made from them

        def simplify(node: Node) -> Value | Sequence[Value] | None:
            if not isinstance(node, Check) and checked.isdisjoint(node.inputs):
                return self._fold(node) or _identity(node)
            if isinstance(node, Check) and _always_holds(node.condition):
                return node.value
            simpler = None if _may_drop_operand(node) else _identity(node)
            checked.update([simpler] if simpler else node.outputs)
            return simpler

        return graph.rewrite(simplify).rewrite(merge)

    def _fold(self, node: Node) -> Sequence[Value] | None:
        if isinstance(node, Map) and None not in (scalars := [_splat(v) for v in node.inputs]):
            (result,) = node.evaluate([scalar.array for scalar in scalars if scalar], {})
            return [ops.broadcast_to(ops.constant(result), node.types[0].shape)]
        if isinstance(node, View) or not node.inputs:
            return None  # a view costs nothing, and a folded broadcast would cost memory
        sources = [v.node.source if isinstance(v.node, View) else v for v in node.inputs]
        constants = {v: v.node.array for v in sources if isinstance(v.node, Constant)}
        if len(constants) != len(set(sources)):
            return None
        cone = Graph(tuple(constants), node.outputs)
        sizes = [type_.size for part in cone.nodes for type_ in part.types]
        if any(not isinstance(size, int) or size > self.max_folded for size in sizes):
            return None
        if node.outputs[0] not in fixed_values(Graph((), node.outputs)):
            return None  # an index in it uses a size
        return [ops.constant(array) for array in cone.evaluate(list(constants.values()), {})]


def _splat(value: Value) -> Constant | None:
    """The one scalar that fills the value, if there is one."""
    if (node := Constant.behind(value)) and node.array.size == 1:
        return attrs.evolve(node, type=attrs.evolve(node.type, shape=()))
    return None


def _always_holds(condition: Value) -> bool:
    node = Constant.behind(condition)
    return node is not None and bool(node.array.all())


def _may_drop_operand(node: Node) -> bool:
    """Whether `_identity` might leave an operand uncomputed, and any check in it with it."""
    match node:
        case Map(Op.POW, [_, exponent]):
            return (splat := _splat(exponent)) is not None and splat.array.item() == 0
    return isinstance(node, Map) and node.op is Op.SELECT


def _has_exact_reciprocal(number: float, dtype: DType) -> bool:
    limit = 2.0**15 if dtype is DType.FLOAT16 else 1e30
    return abs(math.frexp(number)[0]) == 0.5 and 1 / limit < abs(number) < limit


def _small_power(x: Value, exponent: float) -> Value:
    """At most four roundings. Each step moves towards the result, so none overflows before it."""
    factors = [x] * int(abs(exponent))
    if exponent % 1:
        # pow takes -inf and -0.0 as their sizes here, and adding zero clears the sign of a zero.
        lowest = ops.elementwise(Op.EQ, x, -math.inf)
        x = ops.elementwise(Op.SELECT, lowest, math.inf, ops.elementwise(Op.ADD, x, 0))
        factors = [ops.elementwise(Op.SQRT, x), *[x] * len(factors)]
    if exponent < 0:
        factors.insert(0, ops.constant(1, x.dtype))
    step = functools.partial(ops.elementwise, Op.DIV if exponent < 0 else Op.MUL)
    return functools.reduce(step, factors)


def _identity(node: Node) -> Value | None:
    if not isinstance(node, Map):
        return None
    numbers = [splat.array.item() if (splat := _splat(v)) else None for v in node.operands]
    x, dtype = node.operands[0], node.types[0].dtype
    exact = dtype.kind != "f"
    match node.op, numbers:
        case ((Op.MUL | Op.DIV | Op.POW), [_, 1]):
            return x
        case Op.MUL, [1, _]:
            return node.operands[1]
        # -0.0 + 0.0 is 0.0, so among floats only x + -0.0 and x - 0.0 are x.
        case Op.ADD, [_, 0 as zero] if exact or math.copysign(1, zero) < 0:
            return x
        case Op.SUB, [_, 0 as zero] if exact or math.copysign(1, zero) > 0:
            return x
        case Op.POW, [_, 0]:
            return ops.broadcast_to(ops.constant(1, dtype), x.shape)
        case Op.POW, [_, 2 | 3 as exponent]:
            # Within 1 ulp, closer than pow need be.
            return ops.cast(ops.integer_power(ops.cast(x, dtype.accumulator), int(exponent)), dtype)
        case Op.POW, [_, (-3 | -2.5 | -2 | -1.5 | -1 | -0.5 | 0.5 | 1.5 | 2.5) as exponent] if (
            not exact
        ):
            return ops.cast(_small_power(ops.cast(x, dtype.accumulator), exponent), dtype)
        case Op.DIV, [_, float(divisor)] if _has_exact_reciprocal(divisor, dtype):
            return ops.elementwise(Op.MUL, x, 1 / divisor)
        case Op.SELECT, [bool(condition), _, _]:
            return node.operands[1 if condition else 2]
    return None
