"""Recognise a variance that is spelled as a mean, a difference and a sum of squares."""

from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import Constant, Graph, Index, Map, Node, Op, Reduce, Value, View, axes_of, product
from treadle.pipeline import GraphPass


@attrs.frozen
class RaiseVariance(GraphPass):
    """Take a spelled-out variance in the same pass as its mean, if its rows leave the cache."""

    name: ClassVar[str] = "raise-variance"
    before: ClassVar[tuple[str, ...]] = ("treadle/merge-reductions", "treadle/fuse")

    def rewrite(self, node: Node) -> Value | None:
        match node:
            case Reduce(ops.Fold(Op.ADD), [Value(node=Map(Op.MUL, [a, b]))], axes) if a is b:
                match a.node:
                    case Map(Op.SUB, [x, mean]) if x.dtype.kind == "f":
                        return _sum_of_squares(x, mean, axes)
        return None


def _sum_of_squares(x: Value, mean: Value, axes: tuple[int, ...]) -> Value | None:
    count = product(x.shape[axis] for axis in axes)
    if not isinstance(count, int) or not count or not _is_mean(mean, x, axes, count):
        return None
    variance = ops.variance(x, axes)
    # `ops.variance` alone knows which rows leave the cache, so see what it built.
    in_one_pass = sum(isinstance(node, Reduce) for node in Graph((x,), (variance,)).nodes) == 1
    return ops.elementwise(Op.MUL, variance, count) if in_one_pass else None


def _is_mean(value: Value, x: Value, axes: tuple[int, ...], count: int) -> bool:
    """Whether each element of the value is the mean of the row of `x` that it stands in."""
    place: tuple[Index, ...] = tuple(var + 0 for var in axes_of(x.shape))
    row = tuple(index for axis, index in enumerate(place) if axis not in axes)
    divided = False
    while True:
        match node := value.node:
            case View(source) if not node.mask:
                value, (place, _) = source, node.locate(place)
            case Map(Op.DIV, [total, divisor]) if not divided and _is_all(divisor, count):
                value, divided = total, True
            case Map(Op.MUL, [total, factor]) if not divided and _is_all(factor, 1 / count):
                value, divided = total, True
            case Reduce(ops.Fold(Op.ADD), [operand], summed):
                return divided and operand is x and summed == axes and place == row
            case _:
                return False


def _is_all(value: Value, number: float) -> bool:
    node = Constant.behind(value)
    return node is not None and bool((node.array == node.array.dtype.type(number)).all())
