"""Gather the maps between a product and its softmax into the score of an attention op."""

from typing import Self

import attrs

from treadle import ops
from treadle.ir import (
    Constant,
    Graph,
    Input,
    Iota,
    Map,
    Op,
    TensorType,
    Value,
    View,
    at_most,
    axes_of,
    below,
    flatten,
    substitute,
    variables,
)
from treadle.schedule import Element

_MOST_MAPS = 16  # between the product and the softmax, and again in each mask that is taken in


@attrs.frozen
class Score:
    products: Value
    extras: tuple[Value, ...]
    graph: Graph

    @classmethod
    def find(cls, scores: Value) -> Self | None:
        """The score that gives this value, if a matrix product leads to it in place."""
        axes = tuple(var + 0 for var in axes_of(scores.shape))
        root, own = Element(scores, axes).skip_views(), flatten(axes, scores.shape)
        for element in _cone(root):
            value = element.value
            if (
                isinstance(value.node, ops.MatMul)
                and value.shape[-2:] == scores.shape[-2:]
                and value.type.size == scores.type.size
                and flatten(element.indices, value.shape) == own
            ):
                builder = _Builder(scores, element)
                result = builder.build(root)
                graph = Graph((builder.made[element], *builder.extras.values()), (result,))
                return cls(value, tuple(builder.extras), graph)
        return None


def _operands(element: Element) -> list[Element]:
    node = element.value.node
    operands = node.operands if isinstance(node, Map) else ()
    return [Element(operand, element.indices).skip_views() for operand in operands]


def _cone(root: Element) -> list[Element]:
    """What an element is computed from by maps, nearest first, as far as the limit allows."""
    found, maps = [root], 0
    for element in found:
        if isinstance(element.value.node, Map):
            maps += 1
        if maps <= _MOST_MAPS:
            found += [new for new in dict.fromkeys(_operands(element)) if new not in found]
    return found


class _Builder:
    def __init__(self, scores: Value, products: Element) -> None:
        self._shape, self._axes, self._products = scores.shape, axes_of(scores.shape), products
        self.extras: dict[Value, Value] = {}
        self.made = {products: Input(TensorType(products.value.dtype, self._shape)).output()}

    def build(self, element: Element) -> Value:
        if element not in self.made:
            node = element.value.node
            if not isinstance(node, Map) or not self._is_inlined(element):
                made = self._extra(View(element.value, self._axes, element.indices).output())
            elif (condition := self._index_test(element)) is not None:
                made = self._extra(condition)
            else:
                made = node.with_inputs([*map(self.build, _operands(element))]).output()
            self.made[element] = made
        return self.made[element]

    def _extra(self, value: Value) -> Value:
        return self.extras.setdefault(value, Input(value.type).output())

    def _is_table(self, element: Element) -> bool:
        """Whether it differs from query to query and from key to key."""
        used = {var for index in element.indices for var in variables(index)}
        return used.issuperset(self._axes[-2:])

    def _is_inlined(self, element: Element) -> bool:
        """Whether a map is better computed for each score than stored.

        That holds for one as large as the scores, and for a table that is made from vectors and
        positions, as a causal mask is: storing it would take memory quadratic in the length.
        """
        cone = _cone(element)
        if self._products in cone:
            return True
        if sum(isinstance(part.value.node, Map) for part in cone) > _MOST_MAPS:
            return False
        if element.value.type.size == TensorType(element.value.dtype, self._shape).size:
            return True
        return self._is_table(element) and not any(
            self._is_table(part) and not _is_free(part.value) for part in cone
        )

    def _index_test(self, element: Element) -> Value | None:
        """A comparison of positions as a mask, which takes no 64-bit vectors to work out."""
        node, positions = element.value.node, []
        for value, indices, _ in _operands(element):
            if isinstance(iota := value.node, Iota):
                positions.append(substitute(iota.index, dict(zip(iota.axes, indices, strict=True))))
            elif isinstance(number := value.node, Constant) and _is_small_integer(number):
                positions.append(int(number.array.item()))
        if not isinstance(node, Map) or node.op not in (Op.LT, Op.LE) or len(positions) != 2:
            return None
        holds = below(*positions) if node.op is Op.LT else at_most(*positions)
        return ops.view(ops.constant(True), self._shape, lambda _: (), lambda _: holds)


def _is_small_integer(constant: Constant) -> bool:
    array = constant.array
    return array.size == 1 and array.dtype.kind == "i" and abs(array.item()) < 1 << 31


def _is_free(value: Value) -> bool:
    """Whether the value needs no table in memory."""
    if not isinstance(value.node, View):
        return isinstance(value.node, Map | Iota)
    return value.node.source.type.size == 1
