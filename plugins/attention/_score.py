"""Gather the maps between a product and its softmax into the score of an attention op."""

from typing import Self

import attrs

from treadle import ops
from treadle.ir import (
    Graph,
    Index,
    Input,
    Iota,
    Map,
    Op,
    TensorType,
    Value,
    View,
    axes_of,
    flatten,
    substitute,
    variables,
)

_MOST_MAPS = 16  # between the product and the softmax, and again in each mask that is taken in
_Element = tuple[Value, tuple[Index, ...]]


@attrs.frozen
class Score:
    products: Value
    extras: tuple[Value, ...]
    graph: Graph

    @classmethod
    def find(cls, scores: Value) -> Self | None:
        """The score that gives this value, if a matrix product leads to it in place."""
        axes = tuple(var + 0 for var in axes_of(scores.shape))
        root, own = _behind_views((scores, axes)), flatten(axes, scores.shape)
        for value, indices in _cone(root):
            if (
                isinstance(value.node, ops.MatMul)
                and value.shape[-2:] == scores.shape[-2:]
                and value.type.size == scores.type.size
                and flatten(indices, value.shape) == own
            ):
                builder = _Builder(scores, (value, indices))
                result = builder.build(root)
                graph = Graph((builder.made[value, indices], *builder.extras.values()), (result,))
                return cls(value, tuple(builder.extras), graph)
        return None


def _behind_views(element: _Element) -> _Element:
    value, indices = element
    while isinstance(node := value.node, View) and not node.mask:
        value, indices = node.source, node.locate(indices)[0]
    return value, indices


def _operands(element: _Element) -> list[_Element]:
    value, indices = element
    is_map = isinstance(value.node, Map)
    return [_behind_views((operand, indices)) for operand in value.node.inputs if is_map]


def _cone(root: _Element) -> list[_Element]:
    """What an element is computed from by maps, nearest first, as far as the limit allows."""
    found, maps = [root], 0
    for element in found:
        maps += isinstance(element[0].node, Map)
        if maps <= _MOST_MAPS:
            found += [
                operand for operand in dict.fromkeys(_operands(element)) if operand not in found
            ]
    return found


class _Builder:
    def __init__(self, scores: Value, products: _Element) -> None:
        self._shape, self._axes, self._products = scores.shape, axes_of(scores.shape), products
        self.extras: dict[Value, Value] = {}
        self.made = {products: Input(TensorType(products[0].dtype, self._shape)).output()}

    def build(self, element: _Element) -> Value:
        if element not in self.made:
            node = element[0].node
            if not isinstance(node, Map) or not self._belongs(element):
                self.made[element] = self._extra(View(element[0], self._axes, element[1]).output())
            elif (condition := self._index_test(element)) is not None:
                self.made[element] = self._extra(condition)
            else:
                self.made[element] = node.with_inputs(
                    [*map(self.build, _operands(element))]
                ).output()
        return self.made[element]

    def _extra(self, value: Value) -> Value:
        return self.extras.setdefault(value, Input(value.type).output())

    def _is_table(self, element: _Element) -> bool:
        """Whether it differs from query to query and from key to key."""
        used = {var for index in element[1] for var in variables(index)}
        return used.issuperset(self._axes[-2:])

    def _belongs(self, element: _Element) -> bool:
        """Whether a map is better computed for each score than stored.

        That holds for one as large as the scores, and for a table that is made from vectors and
        positions, as a causal mask is: storing it would take memory quadratic in the length.
        """
        cone = _cone(element)
        if self._products in cone:
            return True
        if sum(isinstance(value.node, Map) for value, _ in cone) > _MOST_MAPS:
            return False
        if element[0].type.size == TensorType(element[0].dtype, self._shape).size:
            return True
        return self._is_table(element) and not any(
            self._is_table(part) and not _is_free(part[0]) for part in cone
        )

    def _index_test(self, element: _Element) -> Value | None:
        """A comparison of positions as a mask, which takes no 64-bit vectors to work out."""
        node, positions = element[0].node, []
        for value, indices in _operands(element):
            if isinstance(iota := value.node, Iota):
                positions.append(substitute(iota.index, dict(zip(iota.axes, indices, strict=True))))
        if not isinstance(node, Map) or node.op not in (Op.LT, Op.LE) or len(positions) != 2:
            return None
        margin = positions[1] - positions[0] - (node.op is Op.LT)
        return ops.view(ops.constant(True), self._shape, lambda _: (), lambda _: (margin,))


def _is_free(value: Value) -> bool:
    """Whether the value needs no table in memory."""
    if not isinstance(value.node, View):
        return isinstance(value.node, Map | Iota)
    return value.node.source.type.size == 1
