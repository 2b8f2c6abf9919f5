"""Attention: a softmax over scores, between two matrix products."""

from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle._errors import InputError, IRError
from treadle.ir import Composite, Graph, Index, Map, Op, TensorType, Value, is_equal, specialise
from treadle.ops._composites import MatMul, Softmax
from treadle.ops._elementwise import cast, elementwise
from treadle.ops._views import reshape, transpose, view


@attrs.frozen
class Attention(Composite):
    """`softmax(score(queries @ keys, *extras)) @ values`. All operands have the same batch axes.

    `score` holds only maps, such as a scale, a bias or a mask. Shared heads are a view.
    """

    name: ClassVar[str] = "attention"

    queries: Value
    keys: Value
    """One column for each key."""
    values: Value
    extras: tuple[Value, ...]
    score: Graph
    zero_nan: bool = False
    """Whether a row of weights that is NaN, as when all its keys are masked, counts as zeros."""

    def infer(self) -> tuple[TensorType, ...]:
        products = MatMul(self.queries, self.keys).output()
        (scores,) = self.score.outputs
        if (
            [value.type for value in self.score.inputs]
            != [v.type for v in (products, *self.extras)]
            or not all(isinstance(node, Map) for node in self.score.nodes)
            or scores.shape != products.shape
            or scores.dtype.accumulator is not products.dtype.accumulator
        ):
            raise IRError(f"the score of attention must map {products.type} and its extras")
        if len({value.shape[:-2] for value in self.inputs}) != 1 or products.dtype.kind != "f":
            raise IRError("the operands of attention must be floats with the same batch axes")
        return MatMul(products, self.values).types

    def decompose(self) -> Sequence[Value]:
        products = MatMul(self.queries, self.keys).output()
        (scores,) = self.score.rewrite(lambda _: None, [products, *self.extras]).outputs
        weights = Softmax(scores, (len(scores.shape) - 1,)).output()
        if self.zero_nan:
            weights = elementwise(Op.SELECT, elementwise(Op.NE, weights, weights), 0, weights)
        return MatMul(cast(weights, self.values.dtype), self.values).outputs


def split_heads(source: Value, heads: int) -> Value:
    """`[batch, length, heads * width]` as `[batch, heads, length, width]`."""
    batch, length, width = source.shape
    return transpose(reshape(source, [batch, length, heads, width // heads]), [0, 2, 1, 3])


def merge_heads(source: Value) -> Value:
    """The inverse of `split_heads`."""
    batch, heads, length, width = source.shape
    return reshape(transpose(source, [0, 2, 1, 3]), [batch, length, heads * width])


def repeat_heads(source: Value, heads: Index) -> Value:
    """Keys or values, with each head repeated for those of the query heads that use it."""
    batch, own, *rest = source.shape
    if not is_equal(heads % own, 0):
        raise InputError("the number of query heads must be a multiple of that of key heads")
    repeats = specialise(heads // own)
    return view(source, [batch, heads, *rest], lambda at: (at[0], at[1] // repeats, *at[2:]))
