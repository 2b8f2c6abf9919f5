"""Build nodes so that equal ones are shared and views are composed, which matching relies on."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from treadle import ops
from treadle.ir import (
    MAX_DIVISIONS,
    Check,
    Constant,
    DType,
    Gather,
    Index,
    Input,
    Iota,
    Map,
    Mask,
    Node,
    Op,
    Shape,
    Size,
    Update,
    Value,
    Var,
    View,
    axes_of,
    count_divisions,
    simplify_mask,
    substitute,
)
from treadle.plugins.loops._dependence._solver import Facts, follows

Places = Mapping[Var | Size, Index]


class StaysError(Exception):
    """The loop stays a loop. The message says why."""


def moved(indices: Sequence[Index], places: Places) -> tuple[Index, ...]:
    """The indices, with others in place of some variables and sizes."""
    return tuple(substitute(index, places) for index in indices)  # type: ignore[arg-type]


def fresh_inputs(values: Sequence[Value], fixed: Collection[Value] = ()) -> tuple[Value, ...]:
    return tuple(Input(value.type, value in fixed).output() for value in values)


def unproved_bounds(indices: Sequence[Index], shape: Shape, facts: Facts) -> Mask:
    """What must still hold for the indices to be in range."""
    pairs = zip(indices, shape, strict=True)
    bounds = (bound for index, extent in pairs for bound in (index, extent - 1 - index))
    return tuple(bound for bound in bounds if not follows(bound, facts))


def identity_of(op: Op, dtype: DType) -> Value:
    """The scalar that `op` leaves any other unchanged with."""
    if op in (Op.MIN, Op.MAX):
        if dtype.kind == "f":
            return ops.constant(math.inf if op is Op.MIN else -math.inf, dtype)
        return ops.constant(ops.finite_range(dtype)[op is Op.MIN], dtype)
    if op is Op.AND:
        return ops.constant(np.invert(dtype.numpy.type(0)))
    return ops.constant(op is Op.MUL, dtype)


class Builder:
    def __init__(self) -> None:
        self._made: dict[object, Node] = {}

    def shared(self, node: Node) -> tuple[Value, ...]:
        if isinstance(node, View | Iota | Constant | Map | Gather | Check):
            key = (type(node), node.inputs, *node.attributes.values())
            node = self._made.setdefault(key, node)
        return node.outputs

    def view(self, source: Value, shape: Shape, indices: Sequence[Index], mask: Mask = ()) -> Value:
        """The indices and the mask are in terms of `axes_of(shape)`."""
        axes, indices, mask = axes_of(shape), moved(indices, {}), simplify_mask(mask)
        inner = source.node
        if isinstance(inner, View):
            located, inside = inner.locate(indices)
            if count_divisions(located + inside) <= MAX_DIVISIONS:
                return self.view(inner.source, shape, located, mask + inside)
        if isinstance(inner, Iota) and not mask:
            places: Places = dict(zip(inner.axes, indices, strict=True))
            return self.iota(shape, *moved([inner.index], places))
        if isinstance(inner, Update) and (axes, indices, mask) == (inner.axes, inner.indices, ()):
            return inner.value
        node = View(source, axes, indices, mask)
        return source if source.shape == shape and node.is_reshape else self.shared(node)[0]

    def iota(self, shape: Shape, index: Index) -> Value:
        return self.shared(Iota(axes_of(shape), index))[0]

    def spread(self, scalar: Value, shape: Shape) -> Value:
        return self.view(scalar, shape, ())

    def map(self, op: Op, *operands: Value) -> Value:
        """Scalars are broadcast."""
        shape = max((value.shape for value in operands), key=len)
        spread = (value if value.shape else self.spread(value, shape) for value in operands)
        return self.shared(Map(op, tuple(spread)))[0]

    def where(self, shape: Shape, mask: Mask, inside: Value, outside: Value) -> Value:
        """One value where a mask on the axes holds, and another elsewhere."""
        if not (mask := simplify_mask(mask)):
            return inside
        return self.map(Op.SELECT, self.view(ops.constant(True), shape, (), mask), inside, outside)

    def update(self, base: Value, value: Value, indices: Sequence[Index]) -> Value:
        """An update of every element, with the axes in any order, needs no base."""
        axes, indices = axes_of(value.shape), moved(indices, {})
        pairs = zip(indices, axes_of(base.shape), strict=True)
        located = {index: whole for index, whole in pairs if whole.extent != 1}
        long = [axis for axis in axes if axis.extent != 1]
        is_whole = len(long) == sum(extent != 1 for extent in base.shape) and all(
            axis in located and located[axis].extent == axis.extent for axis in long
        )
        if not is_whole:
            return Update(base, value, axes, indices).output()
        return self.view(value, base.shape, [located.get(axis, 0) for axis in axes])
